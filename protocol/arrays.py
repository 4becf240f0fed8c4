"""The grammar of `--array`: `1-100[:STEP][,...][%LIMIT]`. An index that is named twice is one task."""

import re
from collections.abc import Iterable

from . import limits
from .errors import UsageError
from .units import parse_count, quote

Span = tuple[int, int, int]  # first, count, step

_PART = re.compile(r"(\d{1,20})(?:\s*-\s*(\d{1,20})(?:\s*:\s*(\d{1,20}))?)?", re.ASCII)
# Ranges with steps that reach into each other are merged index by index.
_INTERLEAVED_TASKS = 200_000


def parse(text: str) -> tuple[tuple[Span, ...], int]:
    """Ascending spans that do not overlap, and the limit, which is 0 if there is none."""
    text, percent, limit = text.partition("%")
    if text.count(",") >= limits.ARRAY_PARTS:
        raise UsageError(f"--array: more than {limits.ARRAY_PARTS:,} parts; use ranges, or --each")
    spans = _merged(sorted(map(_range, text.split(",")), key=lambda part: part.start))
    if (tasks := count(spans)) > limits.ARRAY_TASKS:
        raise UsageError(
            f"--array: {tasks:,} tasks are over the limit of {limits.ARRAY_TASKS:,}; submit several jobs"
        )
    return spans, parse_count(limit, "--array, after %", lowest=1) if percent else 0


def count(spans: Iterable[Span]) -> int:
    return sum(tasks for _, tasks, _ in spans)


def to_text(spans: Iterable[Span]) -> str:
    return ",".join(
        str(first)
        + (f"-{first + (tasks - 1) * step}" if tasks > 1 else "")
        + (f":{step}" if step > 1 else "")
        for first, tasks, step in spans
    )


def _range(part: str) -> range:
    if not (match := _PART.fullmatch(part.strip())):
        raise UsageError(
            f"--array: {quote(part)} is no index or range; write it like 1-100, 0-90:10, 1,5,9 or 1-100%8"
        )
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first:
        raise UsageError(f"--array: {first}-{last} runs backwards; write {last}-{first}")
    if last > limits.ARRAY_INDEX:
        raise UsageError(f"--array: {last} is over the highest index, {limits.ARRAY_INDEX}")
    if not step:
        raise UsageError(f"--array: the step in {quote(part)} must be at least 1")
    indexes = range(first, last + 1, step)
    return indexes if len(indexes) > 1 else range(first, first + 1)


def _merged(parts: list[range]) -> tuple[Span, ...]:
    groups: list[list[range]] = []
    reach = -1
    for part in parts:
        if part.start > reach:
            groups.append([])
        groups[-1].append(part)
        reach = max(reach, part[-1])

    spans: list[Span] = []
    budget = _INTERLEAVED_TASKS
    for group in groups:
        if len(group) == 1 or all(part.step == 1 for part in group):
            first, step = group[0].start, group[0].step
            _extend(spans, first, (max(part[-1] for part in group) - first) // step + 1, step)
        elif (budget := budget - sum(map(len, group))) < 0:
            raise UsageError(
                f"--array: ranges with steps overlap in more than {_INTERLEAVED_TASKS:,} tasks; "
                "write ranges that follow one another, or submit a job for each"
            )
        else:
            for index in sorted(set[int]().union(*group)):
                _extend(spans, index, 1, 1)
    return tuple(spans)


def _extend(spans: list[Span], first: int, tasks: int, step: int) -> None:
    """Append a span, or lengthen the last one where the new one continues it."""
    if spans:
        start, have, stride = spans[-1]
        gap = first - (start + (have - 1) * stride)
        if (have == 1 or stride == gap) and (tasks == 1 or step == gap):
            spans[-1] = (start, have + tasks, gap)
            return
    spans.append((first, tasks, step))
