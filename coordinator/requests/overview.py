"""One short row for each job, for listings of a whole queue."""

import heapq
from bisect import bisect_right
from itertools import islice

from ...protocol import limits, local
from ...protocol.errors import UsageError
from ...protocol.views import JobRow
from ..jobs import cells, describe
from ..jobs.records import Job, Progress
from ..jobs.table import Table
from .catalog import Catalog

_SINGLE = ((0, 1, 1),)


def overview(table: Table, catalog: Catalog, request: local.Overview, now: float) -> list[JobRow]:
    if request.which == "unfinished":
        return [_row(job, request.tag) for job in _unfinished(table, request)]
    if request.which == "given":
        if len(request.jobs) > limits.PAGE_ROWS:
            raise UsageError(f"ask for at most {limits.PAGE_ROWS:,} jobs at a time")
        found = list(catalog.lookup(request.jobs).values())
    elif request.which == "ended":
        found = _ended_last(table, catalog, request.user, 0.0)
    else:
        found = list(
            filter(_failed_to_start, _ended_last(table, catalog, request.user, now - request.within))
        )
    specs = catalog.history.specs([progress.id for progress in found if not catalog.in_memory(progress.id)])
    return [_row(catalog.in_memory(each.id) or Job(specs[each.id], each), request.tag) for each in found]


def _unfinished(table: Table, request: local.Overview) -> list[Job]:
    ids, user, name = sorted(table.jobs), request.user, request.name
    wanted = (
        job
        for job in map(table.jobs.__getitem__, ids[bisect_right(ids, request.after) :])
        if (progress := job.progress).ended is None
        and (user is None or user == progress.user)
        and (name is None or name == progress.name)
    )
    return list(islice(wanted, limits.OVERVIEW_ROWS))


def _ended_last(table: Table, catalog: Catalog, user: str | None, since: float) -> list[Progress]:
    # Of the jobs in `table.jobs`, only one with a lost task can have ended, and that task still has a grant.
    granted = {run.job for grant in table.grants.values() if grant.lost for run in grant.runs}
    recent = (job.progress for id in (*table.retired, *sorted(granted)) if (job := catalog.in_memory(id)))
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
        *(progress.id, progress.name, progress.user, progress.priority, progress.submitted),
        *(spec.needs.millicpus, value, array, bool(progress.waiting_for), progress.held),
        *(progress.ended is not None, running, queued, held),
    )
