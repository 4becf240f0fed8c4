"""CPU levels: archspec's names, and the partial order between them."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple, cast

from .errors import UsageError
from .units import quote


class Level(NamedTuple):
    name: str
    vendor: str  # "generic" for a baseline that vendors share
    family: str  # the machine type, such as x86_64
    flags: frozenset[str]
    ancestors: frozenset[str]
    generation: int  # POWER only
    part: str  # Arm only


@cache
def levels() -> dict[str, Level]:
    from archspec.cpu import TARGETS, Microarchitecture  # costs 10 ms, and most jobs name no level

    targets: list[Microarchitecture] = list(TARGETS.values())  # pyright: ignore
    return {
        target.name: Level(
            target.name,
            target.vendor,
            target.family.name,
            frozenset(target.features),
            frozenset(ancestor.name for ancestor in target.ancestors),
            target.generation,
            target.cpu_part,
        )
        for target in targets
    }


def canonical(text: str, what: str = "--cpu-level") -> str:
    """archspec's name for a level, whatever the case and with `-` for `_`."""
    name = text.strip().lower().replace("-", "_")
    if name in levels():
        return name
    from difflib import get_close_matches

    nearest = get_close_matches(name[:40], levels(), cutoff=0.5)
    advice = (
        f"the nearest names are {', '.join(nearest)}"
        if nearest
        else "use one of archspec's names, such as x86_64_v3, haswell, zen3 or neoverse_n1"
    )
    raise UsageError(f"{what}: there is no CPU level {quote(text)}; {advice}")


def admits(required: str, level: str) -> bool:
    """Whether a node of `level` runs what was built for `required`. Both are canonical names."""
    return level == required or (level in levels() and required in levels()[level].ancestors)


def missing_flags(required: str, flags: Iterable[str]) -> tuple[str, ...]:
    known = levels().get(required)
    return tuple(sorted(known.flags.difference(flags))) if known else ()


def refusal(required: str, level: str, flags: Iterable[str]) -> str:
    """Why a node that `admits` turned down cannot run the job."""
    text = f"its CPU level is {level}, not {required} or later"
    wanted, actual = levels().get(required), levels().get(level)
    if wanted is None or actual is None:
        return text
    if wanted.family != actual.family:
        return f"{text} (it is {actual.family}, not {wanted.family})"
    if missing := missing_flags(required, flags):
        text += f"; it lacks {', '.join(missing)}"
    if wanted.vendor not in ("generic", actual.vendor) and (not missing or actual.vendor != "generic"):
        shared = [levels()[name] for name in wanted.ancestors if levels()[name].vendor == "generic"]
        baseline = max(shared, key=lambda each: (len(each.ancestors), each.name)).name
        text += f" ({required} means {wanted.vendor} CPUs only; {baseline} admits every vendor)"
    return text


def arm_vendor(implementer: str) -> str | None:
    """The vendor behind a `CPU implementer` code such as 0x41."""
    from archspec.cpu.schema import TARGETS_JSON

    return cast(dict[str, str], TARGETS_JSON["conversions"]["arm_vendors"]).get(implementer)
