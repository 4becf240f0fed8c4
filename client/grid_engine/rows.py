"""The coordinator's short rows of jobs: see `Overview` in protocol/local.py."""

from __future__ import annotations

from ...protocol import limits
from ..steps import ask
from .console import is_pattern, matches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from ..blocking import Cluster

    Spans = list[list[int]]  # first, count, step

ERROR_SHOWN_S = 300.0  # Nextflow looks once a minute


class Row:
    """As `JobRow` in protocol/views.py."""

    id: int
    name: str
    user: str
    priority: int
    submitted: float
    millicpus: int
    queue: str  # empty unless it asked for one
    array: bool
    blocked: bool
    on_hold: bool
    ended: bool
    running: list[list[Any]]  # index, node, start
    queued: Spans
    held: Spans

    def __init__(self, fields: list[Any]) -> None:
        self.id, self.name, self.user, self.priority, self.submitted, self.millicpus, self.queue = fields[:7]
        self.array, self.blocked, self.on_hold, self.ended, self.running, self.queued, self.held = fields[
            7:14
        ]


def _ask(cluster: Cluster, which: str, **request: object) -> list[Row]:
    return list(map(Row, cluster.drive(ask({"op": "overview", "which": which, "tag": "queue", **request}))))


def _each_user(users: list[str]) -> list[str | None]:
    return [None] if any(map(is_pattern, users)) else [*dict.fromkeys(users)]


def _owned(rows: list[Row], users: list[str]) -> list[Row]:
    wanted = {user for user in {row.user for row in rows} if any(matches(user, each) for each in users)}
    return [row for row in rows if row.user in wanted]


def unfinished(
    cluster: Cluster, users: list[str], name: str | None = None, placed: bool = False
) -> list[Row]:
    """`users` and `name` may be patterns. `placed` leaves out the jobs of which no node has a task."""
    rows: list[Row] = []
    exact = None if name is None or is_pattern(name) else name
    for user in _each_user(users):
        request = {"user": user, "name": exact, "placed": placed}
        rows += (page := _ask(cluster, "unfinished", **request))
        while len(page) == limits.OVERVIEW_ROWS:
            rows += (page := _ask(cluster, "unfinished", **request, after=page[-1].id))
    rows = _owned(rows, users)
    return rows if name is None else [row for row in rows if matches(row.name, name)]


def ended(cluster: Cluster, users: list[str]) -> list[Row]:
    """Those that ended last."""
    return _owned([row for user in _each_user(users) for row in _ask(cluster, "ended", user=user)], users)


def unstarted(cluster: Cluster, users: list[str]) -> list[Row]:
    """Those that have just failed to start, which Grid Engine shows as `Eqw`."""
    pages = (_ask(cluster, "unstarted", user=user, within=ERROR_SHOWN_S) for user in _each_user(users))
    return _owned([row for page in pages for row in page], users)


def dismiss(cluster: Cluster, ids: list[int]) -> set[int]:
    """Takes these jobs out of `unstarted`, and gives those that were in it."""
    return {row.id for row in _by_id(cluster, "dismiss", ids)}


def given(cluster: Cluster, ids: Iterable[int]) -> dict[int, Row]:
    """Those that are on record."""
    return {row.id: row for row in _by_id(cluster, "given", list(dict.fromkeys(ids)))}


def _by_id(cluster: Cluster, which: str, ids: list[int]) -> Iterator[Row]:
    for at in range(0, len(ids), limits.PAGE_ROWS):
        yield from _ask(cluster, which, jobs=ids[at : at + limits.PAGE_ROWS], within=ERROR_SHOWN_S)


def ranges(spans: Spans) -> Iterator[range]:
    return (range(first, first + count * step, step) for first, count, step in spans)


def range_text(tasks: range) -> str:
    return ",".join(map(str, tasks)) if len(tasks) <= 2 else f"{tasks[0]}-{tasks[-1]}:{tasks.step}"
