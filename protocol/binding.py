"""The grammar of `--binding`, which is Grid Engine's: `[set|env|pe] STRATEGY`."""

import re
from collections import Counter
from functools import lru_cache
from typing import Literal, get_args

from msgspec import Struct

from .errors import UsageError

BindingType = Literal["set", "env", "pe"]
Strategy = Literal["linear", "striding", "explicit"]
Core = tuple[int, int]  # logical socket, logical core of that socket

NUMBER_MAX = 2**31 - 1
TEXT_CHARS = 64 << 10

_TYPES: dict[str, BindingType] = {name: name for name in get_args(BindingType)}
_FORMS = {
    "linear": "linear[:N[:SOCKET,CORE]]",
    "striding": "striding:N:STEP[:SOCKET,CORE]",
    "explicit": "explicit:SOCKET,CORE[:SOCKET,CORE...]",
}


class Binding(Struct, frozen=True):
    type: BindingType
    strategy: Strategy
    amount: int | None  # cores; None is `slots`: as many as the job asks CPUs
    step: int = 1
    start: Core | None = None  # None: wherever it fits
    cores: tuple[Core, ...] = ()  # explicit only, as written

    def __str__(self) -> str:
        fields: list[str] = [self.strategy]
        if self.strategy != "explicit":
            fields.append(str(self.amount or "slots"))
        if self.strategy == "striding":
            fields.append(str(self.step))
        fields += [f"{socket},{core}" for socket, core in ([self.start] if self.start else self.cores)]
        return f"{self.type} {':'.join(fields)}"


@lru_cache(maxsize=256)
def parse(text: str) -> Binding:
    if len(text) > TEXT_CHARS:
        raise UsageError(f"the binding is too long: {len(text)} characters, and the limit is {TEXT_CHARS}")
    try:
        return _binding(text.split())
    except ValueError as error:
        shown = text if len(text) <= 80 else text[:77] + "..."
        raise UsageError(f"bad binding {shown!r}: {error}") from None


def _binding(words: list[str]) -> Binding:
    if any(word != word.lower() for word in words):
        raise ValueError("write it in lower case")
    if len(words) > 2:
        raise ValueError("expected '[set|env|pe] STRATEGY', with no space inside the strategy")
    if len(words) == 2 and words[0] not in _TYPES:
        raise ValueError("the type before the strategy must be set, env or pe")
    kind = _TYPES[words[0]] if len(words) == 2 else "set"
    match words[-1].split(":") if words else []:
        case ["linear"] | ["linear", ""]:
            return Binding(kind, "linear", None)
        case ["linear", amount, *start] if len(start) <= 1:
            count = None if amount == "slots" else _number(amount, "the number of cores", 1)
            return Binding(kind, "linear", count, start=_core(start[0]) if start else None)
        case ["striding", amount, step, *start] if len(start) <= 1:
            count, stride = _number(amount, "the number of cores", 1), _number(step, "the step", 1)
            return Binding(kind, "striding", count, stride, _core(start[0]) if start else None)
        case ["explicit", *pairs] if pairs:
            cores = tuple(map(_core, pairs))
            (socket, core), times = Counter(cores).most_common(1)[0]
            if times > 1:
                raise ValueError(f"core {socket},{core} is named more than once")
            return Binding(kind, "explicit", len(cores), cores=cores)
        case [strategy, *_] if strategy in _FORMS:
            raise ValueError(f"expected {_FORMS[strategy]}")
        case [alone] if alone in _TYPES and len(words) == 1:
            raise ValueError(f"put the type and the strategy in one argument, as in '{alone} linear:2'")
        case _:
            raise ValueError(f"the strategy must be one of {', '.join(_FORMS.values())}")


def _number(text: str, what: str, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,20}", text) or not least <= int(text) <= NUMBER_MAX:
        raise ValueError(f"{what} must be a whole number from {least} to {NUMBER_MAX}")
    return int(text)


def _core(text: str) -> Core:
    match text.split(","):
        case [socket, core]:
            return _number(socket, "a socket", 0), _number(core, "a core", 0)
        case _:
            raise ValueError("a core is written SOCKET,CORE, as in 0,3")
