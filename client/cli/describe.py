"""Jobs and tasks in words."""

from __future__ import annotations

import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..records import JobInfo

STATES = ("running", "queued", "held", "succeeded", "failed", "cancelled", "lost")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def counts_text(counts: dict[str, int]) -> str:
    return ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts.get(state))


def finished(counts: dict[str, int]) -> int:
    return sum(counts.get(state, 0) for state in STATES[3:])


def failure_text(job: JobInfo) -> str:
    """One line on a job that ended without success, or on the first such task of one that goes on."""
    verb = "failed" if job.state == "failed" else f"was {job.state}"
    task = job.failure
    place = f" on {task.node}" if task and task.node else ""
    ending = f": {task.reason}" if task and task.reason not in (None, job.state) else ""
    if task and not job.done:
        return f"task {task.index}{place}{ending or f': {task.state}'}"
    if sum(job.counts.values()) == 1 or task is None:
        return f"job {job.id} {verb}{place}{ending}"
    return f"job {job.id} {verb} ({counts_text(job.counts)}); first task {task.index}{place}{ending}"
