"""Tasks fall into a few rough kinds, each one bit. A single AND then rules out most of a queue for a room."""

from functools import lru_cache
from itertools import product

_SIZES = 8  # a share of a CPU, then 1, 2 to 3, 4 to 7 and so on


def kind_of(size: int, bound: bool, gpus: bool, resources: bool, gang: bool) -> int:
    """`size` is in whole cores if the task is bound, and else in whole CPUs."""
    family = bound | gpus << 1 | resources << 2 | gang << 3
    return 1 << family * _SIZES + min(size.bit_length(), _SIZES - 1)


@lru_cache(4096)
def kinds_within(cpus: int, cores: int, gpus: bool, resources: bool, gangs: bool) -> int:
    """The kinds of which some task fits a room that has these."""
    kinds = 0
    for bound, *family in product((False, True), (False, gpus), (False, resources), (False, gangs)):
        kinds |= 2 * kind_of(cores if bound else cpus, bound, *family) - kind_of(0, bound, *family)
    return kinds


class Tally:
    """Which kinds there are among some lines."""

    __slots__ = ("_counts", "kinds")

    def __init__(self) -> None:
        self.kinds = 0
        self._counts: dict[int, int] = {}

    def count(self, kind: int) -> None:
        self._counts[kind] = self._counts.get(kind, 0) + 1
        self.kinds |= kind

    def discount(self, kind: int) -> None:
        self._counts[kind] = left = self._counts[kind] - 1
        if not left:
            self.kinds ^= kind
