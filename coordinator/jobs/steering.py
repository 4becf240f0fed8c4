"""Cancelling, holding, releasing and retrying tasks."""

import heapq

from ...protocol.job import Ending, Outcome
from . import attempts, cells
from .cells import with_state
from .commands import Action
from .records import Job
from .state import State

_RETRIED = (cells.FAILED, cells.CANCELLED, cells.LOST, cells.DROPPED, cells.UNPLACED)
_STAYING = {state: state for state in cells.ON_NODE}  # only their mark changes
CHANGES: dict[Action, dict[int, int]] = {
    "cancel": {**dict.fromkeys(cells.WAITING, cells.DROPPED), cells.GRANTED: cells.CANCELLING},
    "fail": dict.fromkeys(cells.WAITING, cells.UNPLACED),
    "hold": {**_STAYING, cells.QUEUED: cells.HELD, cells.BACKOFF: cells.HELD},
    "release": {**_STAYING, cells.HELD: cells.QUEUED},
    "retry": dict.fromkeys([state for state in _RETRIED if state != cells.LOST], cells.QUEUED),
    "retry_lost": dict.fromkeys([*_RETRIED, cells.SILENT], cells.QUEUED),
}


def steer(state: State, job: Job, action: Action, start: int, stop: int, text: str) -> None:
    progress = job.progress
    changes = CHANGES[action]
    retry = action in ("retry", "retry_lost")
    if retry and job.spec.gang:
        changes = {**CHANGES["retry_lost"], cells.SUCCEEDED: cells.QUEUED}
    if action in ("cancel", "fail"):
        progress.reason, progress.gang_again = text, False
    elif retry:
        progress.retry_token, progress.failure, progress.declined = text, None, ()
        progress.held = progress.gang_again = False
        if progress.started is None:
            _await_dependencies(state, job)
    elif stop - start == progress.tasks.size:
        progress.held = action == "hold"
    shared = attempts.latest_attempt(job) * cells.ATTEMPT if retry and job.spec.gang else 0
    for first, end, cell in list(progress.tasks.runs(start, stop)):
        if (new := changes.get(cell & cells.STATE)) is not None:
            # A retry starts the automatic ones afresh, but attempts count on, for tasks to fence with.
            counters = (shared or cell % cells.HOLD) if retry else cell
            if action in ("hold", "release"):
                counters = cell & ~cells.HOLD | cells.HOLD * (action == "hold")
            state.move(job, first, end, cell, with_state(counters, new))
    if action in ("cancel", "retry_lost"):
        for grant in list(job.grants.values()):
            if action == "cancel" and grant.lost:
                _cancel_silent(state, job, grant.id, start, stop, text)
            attempts.disown(state, job, grant)
    state.touch(job)


def _await_dependencies(state: State, job: Job) -> None:
    """They may have been retried too."""
    progress, spec = job.progress, job.spec
    awaited = tuple(id for id in dict.fromkeys((*spec.after_ok, *spec.after_any)) if id in state.jobs)
    state.wait_for(progress, awaited)


def _cancel_silent(state: State, job: Job, grant_id: int, start: int, stop: int, reason: str) -> None:
    grant = state.grants[grant_id]
    outcome = Outcome(Ending.CANCELLED, reason=f"{reason} while its node was silent")
    for run in grant.runs:
        if run.job == job.progress.id and not run.void:
            for first, end, cell in attempts.owned(job, run):
                first, end = max(first, start), min(end, stop)
                if first < end:
                    attempts.end_tasks(state, job, grant, first, cell, [outcome] * (end - first))


def wake(state: State, job: Job, until: float) -> None:
    progress = job.progress
    while progress.backoff and progress.backoff[0][0] <= until:
        _, start, stop = heapq.heappop(progress.backoff)
        for first, end, cell in list(progress.tasks.runs(start, stop)):
            if cell & cells.STATE == cells.BACKOFF:
                state.move(job, first, end, cell, with_state(cell, cells.QUEUED))
    state.touch(job)
