"""Finds a user's first waiting line that fits a gap, without looking at those that cannot.

It is a tree. A branch that outgrows a short list splits by the next requirement. Each branch knows the best
rank and the least that anything beneath it asks, and keeps its children in order of rank, so that a search
skips whole branches that are too large or too late.
"""

from bisect import insort
from collections.abc import Callable, Hashable
from math import frexp, inf
from operator import attrgetter
from typing import Protocol

from msgspec import Struct

from .hostsets import Trait
from .kinds import Tally
from .line import LAST, Line
from .shape import Shape

STALE = -LAST
_LIST_LENGTH = 24
RANK = attrgetter("rank")


class Gap(Protocol):
    """The numbers and `admits` only save time: they let through all that `takes` does."""

    millicpus: int
    memory: int
    seconds: float
    kinds: int

    def admits(self, shape: Shape, memory: int) -> bool: ...

    def takes(self, line: Line) -> bool: ...


class Entry(Struct, eq=False):
    """A line, or a branch."""

    rank: int
    millicpus: int
    memory: int
    seconds: float
    kinds: int
    children: list["Entry"]
    line: Line | None = None
    serial: int = 0
    parent: "Entry | None" = None
    key: Hashable = None
    shape: Shape | None = None  # to be tested before descending; everything beneath has it
    branches: dict[Hashable, "Entry"] | None = None  # the children by key, once it has split
    slack: bool = False  # a removal may have left the numbers lower than they need be


_CHILDLESS: list[Entry] = []


def _leading(amount: float, bits: int) -> Hashable:
    """The order of magnitude and the leading binary digits, so that neighbours stay together."""
    fraction, exponent = frexp(amount)
    return (exponent, int(fraction * (1 << bits))) if amount < inf else None


_SPLITS: tuple[Callable[[Line], Hashable], ...] = (
    lambda line: line.shape.least_millicpus,
    lambda line: line.shape.terms,
    lambda line: line.memory.bit_length(),
    lambda line: _leading(line.seconds, 0),
    lambda line: _leading(line.memory, 5),
    lambda line: _leading(line.seconds, 5),
    lambda line: _leading(line.memory, 9),
)
_BY_SHAPE = 1


class Sieve(Tally):
    __slots__ = ("_added", "anchor", "cutoff", "newcomer", "reserved", "root")

    def __init__(self, anchor: Trait | None) -> None:
        super().__init__()
        self.anchor = anchor
        self.reserved: list[Line] = []
        # What `Reservations` has worked out about the first lines. A change among those makes it stale.
        self.cutoff = STALE
        self.newcomer = LAST  # the first rank under the cutoff that has no reservation
        self.root = Entry(LAST, LAST, LAST, inf, 0, [])
        self._added = 0

    def add(self, line: Line) -> Entry:
        self._added += 1
        shape = line.shape
        self.count(shape.kind)
        if line.rank < self.cutoff:
            self.cutoff = STALE
        asks = shape.least_millicpus, line.memory, line.seconds, shape.kind
        entry = Entry(line.rank, *asks, _CHILDLESS, line, self._added)
        _insert(self.root, 0, entry, line)
        return entry

    def remove(self, entry: Entry) -> None:
        self.discount(entry.kinds)
        if entry.rank < self.cutoff:
            self.cutoff = STALE
        branch = entry.parent
        while branch is not None:
            branch.children.remove(entry)
            if branch.branches is not None:
                del branch.branches[entry.key]
            branch.slack = True
            if branch.children:
                _rerank(branch, branch.children[0].rank)
                return
            branch.rank, branch.branches = LAST, None
            entry, branch = branch, branch.parent

    def rerank(self, entry: Entry, rank: int) -> None:
        if entry.rank < self.cutoff or rank < self.cutoff:
            self.cutoff = STALE
        _rerank(entry, rank)

    def first(self, gap: Gap, before: int) -> Line | None:
        """The line of the lowest rank under `before` that the gap takes."""
        root = self.root
        if not self.kinds & gap.kinds or root.seconds > gap.seconds or root.rank >= before:
            return None
        return _first(root, gap, before)


def _insert(branch: Entry, depth: int, entry: Entry, line: Line) -> None:
    millicpus, memory, seconds, kind = entry.millicpus, entry.memory, entry.seconds, entry.kinds
    while True:
        if millicpus < branch.millicpus:
            branch.millicpus = millicpus
        if memory < branch.memory:
            branch.memory = memory
        if seconds < branch.seconds:
            branch.seconds = seconds
        if not kind & branch.kinds:
            branch.kinds |= kind
        if branch.branches is None:
            break
        beyond = depth - len(_SPLITS)  # lines that are alike in every way split by their serial numbers
        key = _SPLITS[depth](line) if beyond < 0 else (entry.serial >> 4 * beyond) & 15
        child = branch.branches.get(key)
        if child is None:
            child = Entry(entry.rank, millicpus, memory, seconds, kind, [])
            child.parent, child.key = branch, key
            # Whether a gang fits depends on other hosts' memory too, so it is asked again further down.
            if depth == _BY_SHAPE or (depth > _BY_SHAPE and line.shape.gang):
                child.shape = line.shape
            branch.branches[key] = child
            insort(branch.children, child, key=RANK)
        branch, depth = child, depth + 1
    entry.parent = branch
    insort(branch.children, entry, key=RANK)
    _rerank(branch, branch.children[0].rank)
    if len(branch.children) > _LIST_LENGTH:
        entries, branch.children, branch.branches = branch.children, [], {}
        for each in entries:
            if each.line is not None:
                _insert(branch, depth, each, each.line)


def _rerank(entry: Entry, rank: int) -> None:
    while entry.rank != rank:
        entry.rank = rank
        if (branch := entry.parent) is None:
            return
        if len(siblings := branch.children) > 1:
            siblings.remove(entry)
            insort(siblings, entry, key=RANK)
        entry, rank = branch, siblings[0].rank


def _first(branch: Entry, gap: Gap, before: int) -> Line | None:
    kinds, best = gap.kinds, None
    for child in branch.children:
        if child.rank >= before:
            return best
        if (
            not child.kinds & kinds
            or child.millicpus > gap.millicpus
            or child.memory > gap.memory
            or child.seconds > gap.seconds
        ):
            continue
        if child.line is not None:
            if gap.takes(child.line):
                return child.line
        elif (child.shape is None or gap.admits(child.shape, child.memory)) and (
            found := _first(child, gap, before)
        ):
            best, before = found, found.rank
    if best is None and branch.slack:
        _tighten(branch)
    return best


def _tighten(branch: Entry) -> None:
    millicpus, memory, seconds, kinds = LAST, LAST, inf, 0
    for child in branch.children:
        if child.millicpus < millicpus:
            millicpus = child.millicpus
        if child.memory < memory:
            memory = child.memory
        if child.seconds < seconds:
            seconds = child.seconds
        kinds |= child.kinds
    branch.millicpus, branch.memory, branch.seconds, branch.kinds = millicpus, memory, seconds, kinds
    branch.slack = False
    if branch.parent is not None:
        branch.parent.slack = True
