"""Tasks are stored by position, counted from 0. People name them by index."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

Parts = tuple[tuple[int, int, int], ...]  # (first, count, step), ascending


_FEW_PARTS = 8
_REMEMBERED = 64
# By identity, since hashing many parts costs as much as adding them up. An entry keeps its id taken.
_remembered: dict[int, tuple[Parts, list[int]]] = {}


def _offsets(parts: Parts) -> list[int]:
    if len(parts) == 1:
        return [0, parts[0][1]]
    if known := _remembered.get(id(parts)):
        return known[1]
    offsets = [0, *accumulate(count for _, count, _ in parts)]
    if len(parts) > _FEW_PARTS:
        if len(_remembered) >= _REMEMBERED:
            _remembered.clear()
        _remembered[id(parts)] = parts, offsets
    return offsets


def size(parts: Parts) -> int:
    return _offsets(parts)[-1]


def spans(parts: Parts, start: int, stop: int) -> Iterator[range]:
    """The indexes at positions `start` to `stop`."""
    offsets = _offsets(parts)
    at = bisect_right(offsets, start) - 1
    while at < len(parts) and offsets[at] < stop:
        first, count, step = parts[at]
        yield range(first, first + count * step, step)[max(start - offsets[at], 0) : stop - offsets[at]]
        at += 1


def between(parts: Parts, start: int, stop: int) -> list[int]:
    return [index for span in spans(parts, start, stop) for index in span]


def count_below(parts: Parts, index: int) -> int:
    """How many indexes are lower: the position of `index`, if the job has it."""
    at = bisect_right(parts, index, key=lambda part: part[0]) - 1
    if at < 0:
        return 0
    first, count, step = parts[at]
    return _offsets(parts)[at] + min(count, -((first - index) // step))
