"""Jobs and tasks as clients see them."""

import signal
from collections.abc import Iterable, Sequence
from itertools import islice

from ...protocol.job import Ending, Outcome, TaskState
from ...protocol.views import JobDetail, JobView, Site, TaskView
from . import cells, indexes
from .records import Block, Grant, Job, Progress
from .state import State

_SPANS_SHOWN = 1000
_SIGNALS = {int(number): number.name for number in signal.Signals}
_ENDINGS = {
    Ending.NOT_STARTED: "it could not be started",
    Ending.CANCELLED: "cancelled",
    Ending.TIME_LIMIT: "it reached its time limit",
    Ending.OUT_OF_MEMORY: "it ran out of memory",
    Ending.EVICTED: "it was evicted",
    Ending.DECLINED: "its node declined it",
    Ending.LOST: "its keeper died or its host rebooted",
    Ending.LEASE_EXPIRED: "it was killed because its node was cut off",
}


def some_of(names: list[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def reason_for(outcome: Outcome) -> str | None:
    if outcome.reason or outcome.succeeded:
        return outcome.reason
    if outcome.ending is not Ending.EXITED:
        return _ENDINGS[outcome.ending]
    if outcome.signal:
        return f"killed by {_SIGNALS.get(outcome.signal, f'signal {outcome.signal}')}"
    return f"exited with {outcome.exit_code}"


def index_at(progress: Progress, position: int) -> int:
    if len(parts := progress.parts) == 1:
        return parts[0][0] + position * parts[0][2]
    return next(indexes.spans(parts, position, position + 1))[0]


def finished_task(
    progress: Progress, block: Block, position: int, item: bytes | None, index: int | None = None
) -> TaskView:
    outcome = block.outcomes[position - block.first]
    return TaskView(
        index_at(progress, position) if index is None else index,
        item,
        cells.NAMES[block.state],
        reason_for(outcome),
        block.node_name,
        block.attempt,
        outcome.exit_code,
        outcome.signal,
        block.cpus,
        block.cores,
        outcome.started,
        outcome.ended,
        outcome.cpu_seconds,
        outcome.peak_memory_bytes,
        block.node,
        outcome.output,
    )


def running(progress: Progress, grants: Iterable[Grant]) -> list[tuple[int, Grant]]:
    """Position and grant of each task that runs. The others of a grant are waiting their turn."""
    heads = ((grant.runs[0], grant) for grant in grants if grant.runs and not grant.gated)
    return [
        (run.first, grant)
        for run, grant in heads
        if run.job == progress.id
        and not run.void
        and progress.tasks.get(run.first) & cells.STATE in (cells.GRANTED, cells.CANCELLING)
    ]


def count_states(tally: Sequence[int], started: int) -> dict[str, int]:
    counts: dict[str, int] = dict.fromkeys(cells.NAMES, 0)
    for name, count in zip(cells.NAMES, tally, strict=True):
        counts[name] += count
    counts["queued"] += counts["running"] - started
    counts["running"] = started
    return counts


def count_all_states(state: State) -> dict[str, int]:
    """Of every job's tasks, ended ones included."""
    started = sum(1 for g in state.grants.values() if g.runs and not (g.lost or g.gated or g.runs[0].void))
    return count_states(state.summary.tally, started)


def job_view(progress: Progress, grants: dict[int, Grant], listing: bool = False) -> JobView:
    counts = count_states(progress.tally, len(running(progress, grants.values())) if grants else 0)
    state: TaskState = "running" if counts["running"] else "queued" if counts["queued"] else "held"
    return JobView(
        id=progress.id,
        name=progress.name,
        user=progress.user,
        state=state if progress.ended is None else progress.final_state,
        counts=counts,
        submitted=progress.submitted,
        started=progress.started,
        ended=progress.ended,
        priority=progress.priority,
        key=progress.key,
        sites=[] if listing else [Site(node, name, end) for node, (name, end) in progress.sites.items()],
        failure=None if listing else progress.failure or _first_without_outcome(progress, grants),
    )


def _first_without_outcome(progress: Progress, grants: dict[int, Grant]) -> TaskView | None:
    if not any(progress.tally[state] for state in cells.WITHOUT_OUTCOME):
        return None
    runs = progress.tasks.runs(0, progress.tasks.size)
    start = next(start for start, _, cell in runs if cell & cells.STATE in cells.WITHOUT_OUTCOME)
    return task_views(progress, grants, start, start + 1, [], [])[0]


def job_detail(job: Job, private: bool, listing: bool = False) -> JobDetail:
    progress, spec, program = job.progress, job.spec, job.spec.program
    view = job_view(progress, job.grants, listing)
    started = running(progress, job.grants.values())
    return JobDetail(
        **{name: getattr(view, name) for name in view.__struct_fields__},
        needs=spec.needs,
        array=progress.parts if spec.array or progress.parts != ((0, 1, 1),) else (),
        limit=spec.limit,
        gang=spec.gang,
        time_limit=program.time_limit,
        retries=spec.retries,
        lost_after=spec.lost_after,
        rerun_lost=spec.rerun_lost,
        after_ok=spec.after_ok,
        after_any=spec.after_any,
        waiting_for=progress.waiting_for,
        tags=dict(spec.tags),
        argv=program.argv if private else None,
        cwd=program.cwd if private else None,
        output=program.output if private else None,
        error=program.error if private else None,
        running=sorted((index_at(progress, at), progress.sites[g.node][0], g.since) for at, g in started),
        queued=_spans(progress, "queued", {at for at, _ in started}) if view.counts["queued"] else [],
        held=_spans(progress, "held", set()) if view.counts["held"] else [],
    )


def _spans(progress: Progress, wanted: TaskState, started: set[int]) -> list[tuple[int, int, int]]:
    def positions() -> Iterable[tuple[int, int]]:
        for start, stop, cell in progress.tasks.runs(0, progress.tasks.size):
            name = cells.NAMES[cell & cells.STATE]
            if name == wanted:
                yield start, stop
            elif (name, wanted) == ("running", "queued"):
                yield from ((at, at + 1) for at in range(start, stop) if at not in started)

    merged: list[tuple[int, int]] = []
    for start, stop in positions():
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        elif len(merged) == _SPANS_SHOWN:
            break
        merged.append((start, stop))
    spans = (span for start, stop in merged for span in indexes.spans(progress.parts, start, stop))
    return [(span.start, len(span), span.step) for span in islice(spans, _SPANS_SHOWN)]


def task_views(
    progress: Progress,
    grants: dict[int, Grant],
    start: int,
    stop: int,
    blocks: Iterable[Block],
    items: Sequence[bytes],
) -> list[TaskView]:
    """The tasks at these positions. `blocks` come oldest first; `items` are theirs, or none."""
    latest: dict[int, Block] = {}
    for block in blocks:
        latest.update(dict.fromkeys(range(block.first, block.first + len(block.outcomes)), block))
    granted = {
        at: grant
        for grant in grants.values()
        for run in grant.runs
        if run.job == progress.id and not run.void
        for at in range(max(run.first, start), min(run.first + run.count, stop))
        if cells.attempts(progress.tasks.get(at)) == run.attempt
    }
    started = dict(running(progress, grants.values()))
    numbers = indexes.between(progress.parts, start, stop)
    views: list[TaskView] = []
    for first, end, cell in progress.tasks.runs(start, stop):
        state = cell & cells.STATE
        for at in range(first, end):
            index, item = numbers[at - start], items[at - start] if items else None
            block = latest.get(at)
            if block and block.state == state >= cells.SUCCEEDED:
                views.append(finished_task(progress, block, at, item, index))
                continue
            view = TaskView(index, item, cells.NAMES[state], attempt=cells.attempts(cell))
            if state == cells.SILENT or at in started:
                _place(view, progress, granted[at])
            elif state in cells.ON_NODE:
                view.state, view.attempt = "queued", view.attempt - 1
            elif state in cells.WITHOUT_OUTCOME:
                view.reason = progress.reason
            elif block and (reason := reason_for(block.outcomes[at - block.first])):
                view.reason = f"attempt {block.attempt} on {block.node_name}: {reason}"
            views.append(view)
    return views


def _place(view: TaskView, progress: Progress, grant: Grant) -> None:
    view.node_id, view.node = grant.node, progress.sites[grant.node][0]
    view.cpus, view.cores, view.started = grant.allocation.cpus, grant.allocation.cores, grant.since
    if view.state == "lost":
        view.reason = (
            f"{view.node} has been silent for over {grant.lost_after:g}s; the task may still be alive"
        )
