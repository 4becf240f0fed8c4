"""One short row for each job, for listings of a whole queue."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable
from itertools import islice

from ...protocol import limits, local
from ...protocol.views import JobRow
from ..jobs import cells, describe
from ..jobs.records import Job, Progress
from ..jobs.table import Table
from ..turn import Turn
from .catalog import Catalog
from .privacy import may_touch

_SINGLE = ((0, 1, 1),)
_DISMISSED_KEPT = 20_000


class Overviews:
    def __init__(self, turn: Turn, catalog: Catalog) -> None:
        self._turn, self._catalog = turn, catalog
        self._dismissed: dict[int, float | None] = {}  # when each had ended, since a retry may fail anew

    def answer(self, caller: local.Caller, request: local.Overview) -> list[JobRow]:
        table, catalog, since = self._turn.table, self._catalog, self._turn.wall - request.within
        match request.which:
            case "unfinished":
                return [_row(job, request.tag) for job in _unfinished(table, request)]
            case "given":
                found = list(catalog.lookup(request.jobs).values())
            case "ended":
                found = _ended_last(catalog, request.user, 0.0)
            case "unstarted":
                found = self._unstarted(_ended_last(catalog, request.user, since), since)
            case "dismiss":
                own = (each for each in catalog.lookup(request.jobs).values() if may_touch(caller, each))
                self._dismiss(found := self._unstarted(own, since))
        return [_row(job, request.tag) for job in catalog.with_specs(found)]

    def _unstarted(self, jobs: Iterable[Progress], since: float) -> list[Progress]:
        recent = (each for each in jobs if each.ended is not None and each.ended >= since)
        return [
            each for each in recent if _failed_to_start(each) and self._dismissed.get(each.id) != each.ended
        ]

    def _dismiss(self, jobs: list[Progress]) -> None:
        self._dismissed.update((each.id, each.ended) for each in jobs)
        for id in list(islice(self._dismissed, max(len(self._dismissed) - _DISMISSED_KEPT, 0))):
            del self._dismissed[id]


def _unfinished(table: Table, request: local.Overview) -> list[Job]:
    placed = (run.job for grant in table.grants.values() for run in grant.runs if not run.void)
    ids = sorted(table.jobs.keys() & placed if request.placed else table.jobs)
    user, name = request.user, request.name
    wanted = (
        job
        for job in map(table.jobs.__getitem__, ids[bisect_right(ids, request.after) :])
        if (progress := job.progress).ended is None
        and (user is None or user == progress.user)
        and (name is None or name == progress.name)
    )
    return list(islice(wanted, limits.OVERVIEW_ROWS))


def _ended_last(catalog: Catalog, user: str | None, since: float) -> list[Progress]:
    recent = (job.progress for id in catalog.ended_in_memory() if (job := catalog.in_memory(id)))
    stored = catalog.history.ended_last(user, since, limits.PAGE_ROWS)
    found = {progress.id: progress for progress in stored if not catalog.in_memory(progress.id)}
    found.update(
        (progress.id, progress)
        for progress in recent
        if progress.ended is not None and progress.ended >= since and user in (None, progress.user)
    )
    return heapq.nlargest(limits.PAGE_ROWS, found.values(), key=lambda each: (each.ended, each.id))


def _failed_to_start(progress: Progress) -> bool:
    first = progress.failure
    return bool(progress.tally[cells.UNPLACED] or (first and first.state == "failed" and not first.started))


def _row(job: Job, tag: str) -> JobRow:
    progress, spec = job.progress, job.spec
    array, tally = bool(spec.array) or progress.parts != _SINGLE, progress.tally
    if tally[cells.QUEUED] == progress.tasks.size:
        running, queued, held = (), progress.parts, ()
    elif tally[cells.HELD] == progress.tasks.size:
        running, queued, held = (), (), progress.parts
    elif progress.ended is not None:
        running = queued = held = ()
    else:
        detail = describe.job_detail(job, private=False, listing=True)
        running, queued, held = detail.running, detail.queued, detail.held
    value = ""
    for key, text in spec.tags:
        if key == tag:
            value = text
    return JobRow(
        progress.id,
        progress.name,
        progress.user,
        progress.priority,
        progress.submitted,
        spec.needs.millicpus,
        value,
        array,
        bool(progress.waiting_for),
        progress.held,
        progress.ended is not None,
        running,
        queued,
        held,
    )
