"""Finds a user's first waiting line that fits a gap, without looking at those that cannot.

It is a tree. A branch that outgrows a short list splits by the next requirement. Each branch knows the best
rank and the least that anything beneath it asks, and keeps its children in order of rank, so that a search
skips whole branches that are too large or too late.
"""

from bisect import insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import frexp, inf
from operator import attrgetter
from typing import Protocol

from .hostsets import Trait
from .line import LAST, Line
from .shape import Shape

_LIST_LENGTH = 24
_RANK = attrgetter("rank")


class Gap(Protocol):
    """The numbers and `admits` only save time: they let through all that `takes` does."""

    millicpus: int
    memory: int
    seconds: float
    lacks: int  # extras

    def admits(self, shape: Shape, memory: int) -> bool: ...

    def takes(self, line: Line) -> bool: ...


@dataclass(slots=True, eq=False)
class Entry:
    """A line, or a branch."""

    rank: int
    millicpus: int
    memory: int
    seconds: float
    extras: int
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


class Sieve:
    def __init__(self, anchor: Trait | None) -> None:
        self.anchor = anchor
        self.reserved: list[Line] = []
        self._root = Entry(LAST, LAST, LAST, inf, -1, [])
        self._added = 0

    def __bool__(self) -> bool:
        return bool(self._root.children)

    @property
    def rank(self) -> int:
        return self._root.rank

    def add(self, line: Line) -> Entry:
        self._added += 1
        shape = line.shape
        entry = Entry(line.rank, shape.least_millicpus, line.memory, line.seconds, shape.extras, _CHILDLESS)
        entry.line, entry.serial = line, self._added
        _insert(self._root, 0, entry, line)
        return entry

    def remove(self, entry: Entry) -> None:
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
        _rerank(entry, rank)

    def first(self, gap: Gap, before: int) -> Line | None:
        """The line of the lowest rank under `before` that the gap takes."""
        root = self._root
        if root.rank >= before or root.seconds > gap.seconds or root.millicpus > gap.millicpus:
            return None
        return _first(root, gap, before)


def _insert(branch: Entry, depth: int, entry: Entry, line: Line) -> None:
    while True:
        if entry.millicpus < branch.millicpus:
            branch.millicpus = entry.millicpus
        if entry.memory < branch.memory:
            branch.memory = entry.memory
        if entry.seconds < branch.seconds:
            branch.seconds = entry.seconds
        branch.extras &= entry.extras
        if branch.branches is None:
            break
        beyond = depth - len(_SPLITS)  # lines that are alike in every way split by their serial numbers
        key = _SPLITS[depth](line) if beyond < 0 else (entry.serial >> 4 * beyond) & 15
        child = branch.branches.get(key)
        if child is None:
            child = Entry(entry.rank, entry.millicpus, entry.memory, entry.seconds, entry.extras, [])
            child.parent, child.key = branch, key
            # Whether a gang fits depends on other hosts' memory too, so it is asked again further down.
            if depth == _BY_SHAPE or (depth > _BY_SHAPE and line.shape.gang):
                child.shape = line.shape
            branch.branches[key] = child
            insort(branch.children, child, key=_RANK)
        branch, depth = child, depth + 1
    entry.parent = branch
    insort(branch.children, entry, key=_RANK)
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
            insort(siblings, entry, key=_RANK)
        entry, rank = branch, siblings[0].rank


def _first(branch: Entry, gap: Gap, before: int) -> Line | None:
    millicpus, memory, seconds, lacks = gap.millicpus, gap.memory, gap.seconds, gap.lacks
    best = None
    for child in branch.children:
        if child.rank >= before:
            return best
        if (
            child.millicpus > millicpus
            or child.extras & lacks
            or child.memory > memory
            or child.seconds > seconds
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
    branch.millicpus = min([child.millicpus for child in branch.children])
    branch.memory = min([child.memory for child in branch.children])
    branch.seconds = min([child.seconds for child in branch.children])
    branch.extras = -1
    for child in branch.children:
        branch.extras &= child.extras
    branch.slack = False
    if branch.parent is not None:
        branch.parent.slack = True
