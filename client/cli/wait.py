"""`covey wait`."""

import os
import sys
import time
from collections import deque

from ...protocol.units import format_duration, parse_duration
from ..blocking import Cluster
from ..errors import TimedOutError
from .console import connect, say, write
from .describe import counts_text, failure_text, finished
from .display import is_terminal
from .parsing import Arguments, Option, command, job_id

_REFRESH_S = 0.2
_RATE_WINDOW_S = 30.0
_FAILURES_TOLD = 10
_JOBS_BY_TASK = 20  # up to this many jobs, the bar counts their tasks; beyond, whole jobs


class Progress:
    """A line such as `[=====>    ] 120/240  4 running, 116 queued  about 35s left`."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def _seconds_left(self, done: int, total: int, now: float) -> float | None:
        """By the recent rate, since a job may have waited long before it started."""
        if not self._samples or self._samples[-1][1] != done:
            self._samples.append((now, done))
        while len(self._samples) > 10 and now - self._samples[0][0] > _RATE_WINDOW_S:
            self._samples.popleft()
        if len(self._samples) < 3 or now <= self._samples[1][0]:
            return None
        since, done_then = self._samples[1]
        return (total - done) * (now - since) / (done - done_then) if done > done_then else None

    def line(self, counts: dict[str, int], now: float, columns: int) -> str:
        done, total = finished(counts), max(1, sum(counts.values()))
        left = self._seconds_left(done, total, now)
        estimate = "" if left is None else f"  about {format_duration(max(1, round(left)))} left"
        length = max(10, min(30, columns - 60))
        bar = ("=" * (length * done // total)).ljust(length)
        others = counts_text({**counts, "succeeded": 0})
        return f"[{bar}] {done:,}/{total:,}{estimate}  {others}"[: columns - 1]


def _show_progress(cluster: Cluster, jobs: list[int], deadline: float | None) -> None:
    progress = Progress()

    def left() -> float | None:
        return None if deadline is None else max(0.0, deadline - time.monotonic())

    def draw(counts: dict[str, int]) -> None:
        line = progress.line(counts, time.monotonic(), os.get_terminal_size(2).columns or 80)
        write(2, f"\r{line}\x1b[K".encode())

    try:
        if len(jobs) > _JOBS_BY_TASK:
            counts, drawn = {"queued": len(jobs)}, 0.0
            for _, state in cluster.as_completed(jobs, left()):
                counts.update({"queued": counts["queued"] - 1, state: counts.get(state, 0) + 1})
                if time.monotonic() - drawn > _REFRESH_S:
                    drawn = time.monotonic()
                    draw(counts)
            return
        for job in jobs:
            for info in cluster.progress(job, _REFRESH_S, left()):
                if not info.done:
                    every = [info if each == job else cluster.show(each) for each in jobs]
                    draw({state: sum(each.counts[state] for each in every) for state in info.counts})
    finally:
        write(2, b"\r\x1b[K")


def wait_for(cluster: Cluster, jobs: list[int], timeout: float | None) -> int:
    jobs = list(dict.fromkeys(jobs))
    if is_terminal(sys.stderr):
        try:
            _show_progress(cluster, jobs, None if timeout is None else time.monotonic() + timeout)
        except TimedOutError:
            timeout = 0.0  # The call below names all that are unfinished.
    unsuccessful = [job for job, state in cluster.wait_all(jobs, timeout).items() if state != "succeeded"]
    for job in unsuccessful[:_FAILURES_TOLD]:
        say(failure_text(cluster.show(job)))
    if len(unsuccessful) > _FAILURES_TOLD:
        say(f"and {len(unsuccessful) - _FAILURES_TOLD:,} more jobs did not succeed")
    return 1 if unsuccessful else 0


@command(
    "JOB...",
    Option("--timeout DURATION", "give up after this long, and exit 124; the jobs go on"),
    examples="covey wait --timeout 1h 12 13",
)
def wait(arguments: Arguments) -> int:
    """Exits 0 only if every task succeeded, else 1."""
    jobs = [job_id(word) for word in arguments.words]
    timeout = arguments.get("timeout")
    seconds = None if timeout is None else parse_duration(timeout, "--timeout")
    return wait_for(connect(), jobs, seconds)
