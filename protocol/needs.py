"""Turns the job options that concern hosts into `Needs`. Labels and resources read the same on a node."""

import math
import re
from collections.abc import Iterable

from . import binding, cpu_level
from .errors import UsageError
from .job import ALL_CPUS, Needs
from .local import Amount, JobOptions
from .units import CPU_ID_MAX, parse_count, parse_duration, parse_number, parse_size, quote

NAME_CHARS = 255
HOSTS_MAX = 10_000
PAIRS_MAX = 256
GPUS_MAX = 1024
WEIGHT_MAX = 2**63 - 1

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_DEFAULT = Needs()


def to_needs(options: JobOptions) -> Needs:
    o = options
    millicpus = _DEFAULT.millicpus if o.cpus is None else _millicpus(o.cpus)
    prefer = _preferences(o.prefer) if o.prefer else ()
    wait = _DEFAULT.prefer_wait if o.prefer_wait is None else parse_duration(o.prefer_wait, "--prefer-wait")
    return Needs(
        millicpus=millicpus,
        memory=0 if o.memory is None else parse_memory(o.memory),
        gpus=0 if o.gpus is None else parse_count(o.gpus, "--gpus", highest=GPUS_MAX),
        resources=parse_resources(o.resource) if o.resource else (),
        binding=None if o.binding is None else _binding(o.binding, millicpus, o.unpinned),
        cpu_level=None if o.cpu_level is None else cpu_level.canonical(o.cpu_level),
        labels=parse_labels(o.require, "--require") if o.require else (),
        hosts=_hosts(o.node) if o.node else (),
        prefer=prefer,
        prefer_wait=wait if prefer else _DEFAULT.prefer_wait,
    )


def plain_text(text: str, what: str, chars: int = NAME_CHARS) -> str:
    """Text that fits on one line of a table."""
    if not 0 < len(text) <= chars:
        raise UsageError(f"{what}: {quote(text)} must have from 1 to {chars} characters")
    if _CONTROL.search(text):
        raise UsageError(f"{what}: {quote(text)} holds a control character; use plain text")
    return text


def without_controls(text: str) -> str:
    return _CONTROL.sub("?", text)


def parse_memory(value: Amount) -> int:
    if size := parse_size(value, "--memory"):
        return size
    raise UsageError("--memory: 0 leaves a task no room; give a size such as 4G, or leave the option out")


def parse_labels(texts: Iterable[str], what: str) -> tuple[tuple[str, str], ...]:
    return _pairs(texts, what, "KEY=VALUE")


def parse_resources(texts: Iterable[str]) -> tuple[tuple[str, int], ...]:
    """Those with a count of 0 are left out."""
    pairs = _pairs(texts, "--resource", "NAME=COUNT")
    counts = ((name, parse_count(count, f"--resource {name}")) for name, count in pairs)
    return tuple((name, count) for name, count in counts if count)


def _pairs(texts: Iterable[str], what: str, form: str) -> tuple[tuple[str, str], ...]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, _, value = (part.strip() for part in text.partition("="))
        if not key or not value:
            raise UsageError(f"{what}: {quote(text)} is incomplete; write {form}")
        if pairs.setdefault(plain_text(key, what), plain_text(value, what)) != value:
            raise UsageError(
                f"{what}: {key} is given as both {quote(pairs[key])} and {quote(value)}; keep one"
            )
        if len(pairs) > PAIRS_MAX:
            raise UsageError(f"{what}: at most {PAIRS_MAX} may be given")
    return tuple(sorted(pairs.items()))


def _millicpus(value: Amount) -> int:
    if isinstance(value, str) and value.strip().lower() == "all":
        return ALL_CPUS
    cpus = parse_number(value) or 0.0
    if 0.001 <= cpus < 1:
        return math.ceil(round(cpus * 1000, 6))
    if 1 <= cpus <= CPU_ID_MAX + 1 and cpus.is_integer():
        return int(cpus) * 1000
    raise UsageError(
        f"--cpus: {quote(value)} is not a whole number from 1 to {CPU_ID_MAX + 1}, 'all', "
        "or a share of one CPU from 0.001 to 0.999"
    )


def _binding(text: str, millicpus: int, unpinned: bool) -> str:
    parsed = binding.parse(text)
    if millicpus < 1000:
        raise UsageError("--binding takes whole cores; give --cpus a whole number, or leave it out")
    if unpinned and parsed.type == "set":
        raise UsageError("--binding pins the task and --unpinned does not; use the type 'env', or drop one")
    return str(parsed)


def _host(text: str, what: str) -> str:
    if "," in text:
        raise UsageError(f"{what}: {quote(text)} is not one node's name; repeat the option for each node")
    return plain_text(text.strip().casefold(), what)


def _hosts(texts: list[str]) -> tuple[str, ...]:
    if len(texts) > HOSTS_MAX:
        raise UsageError(f"--node: at most {HOSTS_MAX:,} may be given; label the nodes and use --require")
    return tuple(sorted({_host(text, "--node") for text in texts}))


def _preferences(texts: list[str]) -> tuple[tuple[str, int], ...]:
    """The weights of a host that is named twice add up, as the sizes of two inputs stored there do."""
    if len(texts) > HOSTS_MAX:
        raise UsageError(f"--prefer: at most {HOSTS_MAX:,} may be given; keep the heaviest")
    weights: dict[str, int] = {}
    for text in texts:
        name, equals, weight = text.partition("=")
        host = _host(name, "--prefer")
        added = parse_count(weight, f"--prefer {host}", 1, WEIGHT_MAX) if equals else 1
        weights[host] = min(weights.get(host, 0) + added, WEIGHT_MAX)
    return tuple(sorted(weights.items(), key=lambda pair: (-pair[1], pair[0])))
