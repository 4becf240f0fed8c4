"""Finds jobs, tasks and events, whether they are in memory or in the history."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import chain, islice

from ...protocol import items, limits, local
from ...protocol.errors import NotFoundError
from ...protocol.views import Event, JobView, TaskPage, TaskView
from ..jobs import cells, describe, indexes
from ..jobs.history import History
from ..jobs.records import Block, Grant, Job, Progress
from ..jobs.table import Table
from .privacy import may_touch, screen_job, screen_tasks

_AFTER_OUTCOMES = 1 << 40  # cursors of `results` from here on count positions, not blocks
_ITEM_BYTES_A_PAGE = 8 << 20


def page_size(limit: int) -> int:
    return min(max(limit, 1), limits.PAGE_ROWS)


class Catalog:
    def __init__(self, table: Table, history: History) -> None:
        self._table = table
        self.history = history

    def in_memory(self, id: int) -> Job | None:
        return self._table.jobs.get(id) or self._table.retired.get(id)

    def ended_in_memory(self) -> set[int]:
        """The ids of all such jobs, and perhaps of a few others."""
        # Of `table.jobs`, only one with a lost task can have ended, and that task still has a grant.
        table = self._table
        lost = (run.job for grant in table.grants.values() if grant.lost for run in grant.runs)
        return table.retired.keys() | lost

    def lookup(self, ids: list[int]) -> dict[int, Progress]:
        """Those that are still on record."""
        found = {id: job.progress for id in ids if (job := self.in_memory(id))}
        if rest := [id for id in ids if id not in found and 0 < id <= self._table.summary.last_job]:
            found.update((progress.id, progress) for progress in self.history.progress(rest))
        return found

    def missing(self, id: int) -> NotFoundError:
        if 0 < id <= self._table.summary.last_job:
            return NotFoundError(f"job {id} ended long ago and has left the history")
        return NotFoundError(f"there is no job {id}; `covey jobs --all` lists them")

    def progress(self, id: int) -> Progress:
        if progress := self.lookup([id]).get(id):
            return progress
        raise self.missing(id)

    def job(self, id: int) -> Job:
        """From the history it comes without its --each lines."""
        if jobs := self.with_specs([self.progress(id)]):
            return jobs[0]
        raise self.missing(id)

    def with_specs(self, page: list[Progress]) -> list[Job]:
        """Less those that the store's thread has pruned since they were read."""
        specs = self.history.specs(stored) if (stored := self._not_in_memory(page)) else {}
        return [
            job or Job(specs[each.id], each)
            for each in page
            if (job := self.in_memory(each.id)) or each.id in specs
        ]

    def _not_in_memory(self, page: list[Progress]) -> list[int]:
        return [each.id for each in page if not self.in_memory(each.id)]

    def grants(self, id: int) -> dict[int, Grant]:
        return job.grants if (job := self._table.jobs.get(id)) else {}

    def view(self, progress: Progress) -> JobView:
        return describe.job_view(progress, self.grants(progress.id))

    def view_for(self, caller: local.Caller, progress: Progress) -> JobView:
        return screen_job(caller, progress, self.view(progress))

    def position(self, progress: Progress, index: int) -> int:
        at = indexes.count_below(progress.parts, index)
        if indexes.count_below(progress.parts, index + 1) == at:
            raise NotFoundError(
                f"job {progress.id} has no task {index}; `covey tasks {progress.id}` lists them"
            )
        return at

    def listing(self, caller: local.Caller, request: local.Jobs) -> list[JobView]:
        limit, newest = page_size(request.limit), request.newest
        after = min(request.after or (newest << 62), 1 << 62)
        table, which = self._table, request.which
        if which == "ended":
            ids = sorted(self.ended_in_memory())
        else:
            ids = sorted(chain(table.jobs, table.retired) if which == "all" else table.jobs)
        recent = (
            progress
            for id in (
                reversed(ids[: bisect_left(ids, after)]) if newest else ids[bisect_right(ids, after) :]
            )
            if (job := self.in_memory(id)) and request.user in (None, (progress := job.progress).user)
            if request.name in (None, progress.name)
            and which != ("unfinished" if progress.ended else "ended")
        )
        stored = () if which == "unfinished" else self._stored(after, request, limit)
        page = list(
            islice(heapq.merge(recent, stored, key=lambda progress: progress.id, reverse=newest), limit)
        )
        if not request.detail:
            return [describe.job_view(progress, self.grants(progress.id), listing=True) for progress in page]
        jobs = self.with_specs(page)
        return [describe.job_detail(job, may_touch(caller, job.progress), listing=True) for job in jobs]

    def _stored(self, after: int, request: local.Jobs, limit: int) -> Iterator[Progress]:
        while page := self.history.settled(after, request.newest, request.user, request.name, limit):
            yield from (progress for progress in page if not self.in_memory(progress.id))
            after = page[-1].id

    def tasks(self, caller: local.Caller, request: local.Tasks) -> TaskPage:
        progress = self.progress(request.job)
        size = progress.tasks.size
        if request.index is None:
            start = min(max(request.cursor, 0), size)
            stop = min(start + page_size(request.limit), size)
        else:
            start = self.position(progress, request.index)
            stop = size = start + 1
        views = self._task_views(caller, progress, start, stop)
        return screen_tasks(
            caller, progress, views, start + len(views) if start + len(views) < size else None
        )

    def _task_views(self, caller: local.Caller, progress: Progress, start: int, stop: int) -> list[TaskView]:
        lines = self._items(caller, progress, start, stop)
        while len(lines) > 1 and sum(map(len, lines)) > _ITEM_BYTES_A_PAGE:
            del lines[len(lines) // 2 :]
            stop = start + len(lines)
        job = self.in_memory(progress.id)
        fresh = job.fresh if job else []
        blocks = [block for block in fresh if start - len(block.outcomes) < block.first < stop]
        if len(fresh) < progress.blocks:
            blocks += self.history.blocks_at(progress.id, start, stop)
        blocks.sort(key=lambda block: block.number)
        return describe.task_views(progress, self.grants(progress.id), start, stop, blocks, lines)

    def _items(self, caller: local.Caller, progress: Progress, start: int, stop: int) -> list[bytes]:
        if start == stop or not may_touch(caller, progress):
            return []
        first, skip = divmod(start, items.BLOCK_LINES)
        last = (stop - 1) // items.BLOCK_LINES
        job = self.in_memory(progress.id)
        blocks = job.spec.items[first : last + 1] if job else self.history.items(progress.id, first, last)
        return items.select(blocks, skip, skip + stop - start) if blocks else []

    def results(self, caller: local.Caller, request: local.Results) -> TaskPage | None:
        """None while there is nothing new. Tasks that ended without an outcome come last."""
        progress, cursor = self.progress(request.job), max(request.cursor, 0)
        views: list[TaskView] = []
        for block in self._blocks_from(progress, cursor) if cursor < progress.blocks else ():
            cursor = block.number + 1
            stop = block.first + len(block.outcomes)
            lines = self._items(caller, progress, block.first, stop)
            for start, end, cell in progress.tasks.runs(block.first, stop):
                if (
                    cell & cells.STATE == block.state >= cells.SUCCEEDED
                    and cells.attempts(cell) == block.attempt
                ):
                    for at in range(start, end):
                        views.append(
                            describe.finished_task(
                                progress, block, at, lines[at - block.first] if lines else None
                            )
                        )
            if len(views) >= limits.PAGE_ROWS:
                return screen_tasks(caller, progress, views, cursor)
        if progress.ended is None:
            return screen_tasks(caller, progress, views, cursor) if views else None
        position = max(cursor - _AFTER_OUTCOMES, 0)
        if any(progress.tally[state] for state in cells.WITHOUT_OUTCOME):
            for start, stop, cell in progress.tasks.runs(position, progress.tasks.size):
                if cell & cells.STATE in cells.WITHOUT_OUTCOME:
                    more = self._task_views(caller, progress, start, min(stop, start + limits.PAGE_ROWS))
                    views += more
                    if len(views) >= limits.PAGE_ROWS or start + len(more) < stop:
                        return screen_tasks(caller, progress, views, _AFTER_OUTCOMES + start + len(more))
        return screen_tasks(caller, progress, views, None)

    def _blocks_from(self, progress: Progress, number: int) -> Iterator[Block]:
        job = self.in_memory(progress.id)
        fresh = job.fresh if job else []
        first_fresh = fresh[0].number if fresh else progress.blocks
        stored = self.history.blocks_from(progress.id, number) if number < first_fresh else ()
        return chain(
            (block for block in stored if block.number < first_fresh), fresh[max(number - first_fresh, 0) :]
        )

    def events(self, request: local.Events) -> list[Event]:
        if request.job is not None and not 0 < request.job <= self._table.summary.last_job:
            return []
        after, limit, recent = request.after, page_size(request.limit), self._table.events
        in_memory = after is not None and after >= self._table.summary.last_event - len(recent)
        stored = [] if in_memory else self.history.events(after and min(after, 1 << 62), request.job, limit)
        wanted = (
            event for event in recent if event.number > (after or 0) and request.job in (None, event.job)
        )
        events = sorted({event.number: event for event in chain(stored, wanted)}.items())
        return [event for _, event in (events[-limit:] if after is None else events[:limit])]
