"""What becomes of tasks from their grant to their outcome."""

import heapq
from collections.abc import Iterator

from ...protocol.job import Ending, Outcome
from . import cells
from .cells import with_state
from .commands import Assign, Record
from .describe import finished_task
from .records import Block, Grant, Job, Run
from .state import State

BACKOFF_S_MIN, BACKOFF_S_MAX = 1.0, 60.0
_HOSTS_AVOIDED = 8
_ENDED_AS = {
    Ending.CANCELLED: cells.CANCELLED,
    Ending.LOST: cells.LOST,
    Ending.LEASE_EXPIRED: cells.LOST,
}


def assign(state: State, command: Assign) -> None:
    runs: list[Run] = []
    for job_id, first, count in command.runs:
        job = state.jobs[job_id]
        progress = job.progress
        cell = progress.tasks.get(first)
        if cell & cells.STATE != cells.QUEUED:
            raise RuntimeError(f"grant {command.grant} names a task of job {job_id} that is not queued")
        state.move(job, first, first + count, cell, with_state(cell, cells.GRANTED) + cells.ATTEMPT)
        runs.append(
            Run(job_id, first, count, cells.attempts(cell) + 1, cells.losses(cell) < job.spec.rerun_lost)
        )
        if not job.spec.each_node:
            progress.cursor = first + count
        if progress.started is None:
            progress.started = state.time
        if command.node not in progress.sites:
            progress.sites[command.node] = (state.nodes[command.node].info.name, 0)
    job = state.jobs[runs[0].job]
    spec = job.spec
    state.hold_grant(
        Grant(
            command.grant,
            command.node,
            job.progress.user,
            command.allocation,
            runs,
            spec.lost_after,
            spec.program.time_limit,
            state.time,
            bool(spec.gang),
        )
    )
    state.summary.last_grant = command.grant
    state.unsaved.grants.add(command.grant)


def owned(job: Job, run: Run) -> list[tuple[int, int, int]]:
    """The runs of cells whose present attempt is still this one."""
    return [
        span
        for span in job.progress.tasks.runs(run.first, run.first + run.count)
        if span[2] & cells.STATE in cells.ON_NODE and cells.attempts(span[2]) == run.attempt
    ]


def unconfirmed(state: State, job: int) -> Iterator[Run]:
    """The job's runs that may be alive on a node, those that it has given up included."""
    for grant in state.grants.values():
        for run in grant.runs:
            if run.job == job and not (grant.gated or (run.leased and run.void)):
                yield run


def live_runs(state: State, grant: Grant) -> list[tuple[Job, Run]]:
    return [(state.jobs[run.job], run) for run in grant.runs if not run.void]


def record(state: State, command: Record) -> None:
    grant = state.grants[command.grant]
    state.unsaved.grants.add(grant.id)
    jobs = {run.job: job for job, run in live_runs(state, grant)}
    outcomes = command.outcomes
    if outcomes:
        grant.done += len(outcomes)
        grant.since = outcomes[-1].ended or state.time
    taken, grant.runs = _split(grant.runs, len(outcomes))
    at = 0
    for run in taken:
        if not run.void:
            job = jobs[run.job]
            for start, stop, cell in owned(job, run):
                offset = at - run.first
                end_tasks(state, job, grant, start, cell, outcomes[offset + start : offset + stop])
        at += run.count

    if command.closed or command.keep is not None:
        grant.runs, returned = _split(grant.runs, 0 if command.closed else command.keep or 0)
        for run in returned:
            if not run.void:
                _hand_back(state, jobs[run.job], grant, run)
    if grant.lost:
        _found_again(state, grant)
    remaining = {run.job for run in grant.runs if not run.void}
    for job_id, job in jobs.items():
        if job_id not in remaining:
            job.grants.pop(grant.id, None)
            state.touch(job)
    if command.closed:
        del state.grants[grant.id], state.grants_on[grant.node][grant.id]
        if grant.id > state.unsaved.last_grant:
            state.unsaved.grants.remove(grant.id)


def _split(runs: list[Run], count: int) -> tuple[list[Run], list[Run]]:
    for at, run in enumerate(runs):
        if count < run.count:
            if not count:
                return runs[:at], runs[at:]
            rest = Run(run.job, run.first + count, run.count - count, run.attempt, run.leased, run.void)
            run.count = count
            return runs[: at + 1], [rest, *runs[at + 1 :]]
        count -= run.count
    return runs, []


def end_tasks(state: State, job: Job, grant: Grant, start: int, cell: int, outcomes: list[Outcome]) -> None:
    """Give outcomes to neighbouring tasks that share a cell."""
    first, shared = 0, _next_cell(job, grant, cell, outcomes[0])
    for at in range(1, len(outcomes)):
        if (new := _next_cell(job, grant, cell, outcomes[at])) != shared:
            _end_alike(state, job, grant, start + first, cell, shared, outcomes[first:at])
            first, shared = at, new
    _end_alike(state, job, grant, start + first, cell, shared, outcomes[first:])


def _end_alike(
    state: State, job: Job, grant: Grant, start: int, cell: int, new: int, outcomes: list[Outcome]
) -> None:
    progress, stop, attempt = job.progress, start + len(outcomes), cells.attempts(cell)
    if cells.attempts(new) < attempt:
        _never_started(state, job, grant, start, stop, cell, outcomes[0])
        return
    if job.spec.gang and new & cells.STATE in cells.WAITING:
        progress.gang_again = True
        new = with_state(new, _ENDED_AS.get(outcomes[0].ending, cells.FAILED))
    state.move(job, start, stop, cell, new)
    node_name, output_end = progress.sites[grant.node]
    block = Block(
        progress.id,
        progress.blocks,
        start,
        grant.node,
        node_name,
        attempt,
        grant.allocation.cpus,
        grant.allocation.cores,
        outcomes,
        new & cells.STATE,
    )
    progress.blocks += 1
    job.fresh.append(block)
    for outcome in outcomes:
        if outcome.output and (end := outcome.output[1]) > output_end:
            progress.sites[grant.node] = (node_name, output_end := end)
    if block.state != cells.SUCCEEDED:
        _after_failure(state, job, grant, block, new)


def _next_cell(job: Job, grant: Grant, cell: int, outcome: Outcome) -> int:
    if outcome.succeeded:
        return with_state(cell, cells.SUCCEEDED)
    ending = outcome.ending
    if ending is Ending.CANCELLED or (cell & cells.STATE == cells.CANCELLING and ending is not Ending.EXITED):
        return with_state(cell, cells.CANCELLED)
    if cell & cells.STATE == cells.CANCELLING:
        return with_state(cell, cells.FAILED)
    unstarted = (
        ending is Ending.DECLINED
        or (ending is Ending.EVICTED and outcome.started is None)
        or (ending is Ending.LOST and grant.gated)
    )
    bound_to_node = ending is Ending.DECLINED and job.spec.each_node
    if unstarted and not bound_to_node and (not job.spec.gang or (grant.gated and not grant.evicted)):
        return cells.waiting(cell) - cells.ATTEMPT
    if ending in (Ending.LEASE_EXPIRED, Ending.LOST) and cells.losses(cell) < job.spec.rerun_lost:
        return cells.waiting(cell) + cells.LOSS
    if cells.failures(cell) < job.spec.retries and not bound_to_node:
        return cells.waiting(cell, cells.BACKOFF) + cells.FAILURE
    return with_state(cell, _ENDED_AS.get(ending, cells.FAILED))


def _never_started(
    state: State, job: Job, grant: Grant, start: int, stop: int, cell: int, why: Outcome
) -> None:
    progress = job.progress
    if why.ending is Ending.DECLINED and grant.node not in dict(progress.declined):
        progress.declined += ((grant.node, why.reason or "declined"),)
    state.move(job, start, stop, cell, cells.waiting(cell) - cells.ATTEMPT)
    if job.spec.gang:
        disband(state, job)


def _hand_back(state: State, job: Job, grant: Grant, run: Run) -> None:
    outcome = Outcome(Ending.EVICTED, reason=grant.evicted or "its node handed it back before it started")
    for start, stop, cell in owned(job, run):
        if cell & cells.STATE == cells.CANCELLING:
            state.move(job, start, stop, cell, with_state(cell, cells.DROPPED) - cells.ATTEMPT)
        else:
            end_tasks(state, job, grant, start, cell, [outcome] * (stop - start))


def _after_failure(state: State, job: Job, grant: Grant, block: Block, cell: int) -> None:
    progress = job.progress
    if block.state in cells.WAITING or progress.gang_again:
        progress.avoid = (grant.node, *(node for node in progress.avoid if node != grant.node))[
            :_HOSTS_AVOIDED
        ]
    if block.state == cells.BACKOFF:
        _back_off(state, job, block.first, block.first + len(block.outcomes), cell)
    elif block.state not in cells.WAITING and progress.failure is None:
        progress.failure = finished_task(progress, block, block.first, None)
    if job.spec.gang and block.state != cells.CANCELLED:
        _evict_gang(state, job, grant, f"task {block.first} of its gang {cells.NAMES[block.state]}")


def _back_off(state: State, job: Job, start: int, stop: int, cell: int) -> None:
    delay = min(BACKOFF_S_MIN * 2 ** min(cells.failures(cell) - 1, 16), BACKOFF_S_MAX)
    heapq.heappush(job.progress.backoff, (state.time + delay, start, stop))


def evict(state: State, grant: Grant, reason: str) -> None:
    if grant.evicted is None:
        grant.evicted = reason
        state.to_stop[grant.id] = grant
        state.unsaved.grants.add(grant.id)


def _evict_gang(state: State, job: Job, culprit: Grant, reason: str) -> None:
    for grant in job.grants.values():
        if grant is not culprit:
            evict(state, grant, reason)


def latest_attempt(job: Job) -> int:
    return max(map(cells.attempts, job.progress.tasks.values))


def regroup(state: State, job: Job) -> None:
    """Once no task of a gang is left on a node, start all of it again, if a failure earned that."""
    progress = job.progress
    if any(progress.tally[waiting] for waiting in cells.ON_NODE):
        return
    progress.gang_again = False
    if progress.tally[cells.CANCELLED] or progress.tally[cells.DROPPED]:
        return
    runs = list(progress.tasks.runs(0, progress.tasks.size))
    cell = cells.waiting(cells.HOLD * progress.held, cells.BACKOFF)  # a gang is held as a whole
    cell += latest_attempt(job) * cells.ATTEMPT
    cell += max(cells.failures(old) for _, _, old in runs) * cells.FAILURE
    cell += max(cells.losses(old) for _, _, old in runs) * cells.LOSS
    for start, stop, old in runs:
        state.move(job, start, stop, old, cell)
    progress.failure = None
    _back_off(state, job, 0, progress.tasks.size, cell)


def disband(state: State, job: Job) -> None:
    for grant in list(job.grants.values()):
        for run in grant.runs:
            for start, stop, cell in owned(job, run):
                cancelled = cell & cells.STATE == cells.CANCELLING
                new = with_state(cell, cells.DROPPED) if cancelled else cells.waiting(cell)
                state.move(job, start, stop, cell, new - cells.ATTEMPT)
        disown(state, job, grant)


def disown(state: State, job: Job, grant: Grant) -> None:
    """Void the job's runs that it no longer owns any task of. The grant keeps its reservation."""
    mine = [run for run in grant.runs if run.job == job.progress.id and not run.void]
    for run in mine:
        run.void = not owned(job, run)
    if all(run.void for run in mine):
        job.grants.pop(grant.id, None)
    state.to_stop[grant.id] = grant
    state.unsaved.grants.add(grant.id)
    state.touch(job)


def lose(state: State, grant: Grant) -> None:
    grant.lost = True
    state.unsaved.grants.add(grant.id)
    name = state.nodes[grant.node].info.name
    silence = f"{name} was silent for {grant.lost_after:g}s"
    for job, run in live_runs(state, grant):
        for start, stop, cell in owned(job, run):
            if run.leased or cell & cells.STATE == cells.CANCELLING:
                outcome = Outcome(Ending.LEASE_EXPIRED, reason=silence)
                end_tasks(state, job, grant, start, cell, [outcome] * (stop - start))
            else:
                state.move(job, start, stop, cell, with_state(cell, cells.SILENT))
                if job.spec.gang:
                    _evict_gang(state, job, grant, f"task {start} of its gang was lost")
        disown(state, job, grant)
        state.note("lost", f"job {run.job} lost touch with its tasks on {name}: {silence}", run.job, name)


def _found_again(state: State, grant: Grant) -> None:
    grant.lost = False
    for job, run in live_runs(state, grant):
        for start, stop, cell in owned(job, run):
            if cell & cells.STATE == cells.SILENT:
                state.move(job, start, stop, cell, with_state(cell, cells.GRANTED))
