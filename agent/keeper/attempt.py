"""One running task, as its shepherd sees it: its processes, its deadlines and how it ended."""

import math
import os
import signal
import time

from ...protocol import limits
from ...protocol.job import Ending, Outcome, Program
from . import processes
from .orders import time_limit_reason

_KILL_AGAIN_S = 0.05
_STUCK_S = 2.0


class Attempt:
    """The shepherd adopts orphans, so the task is over exactly when the shepherd has no child left."""

    def __init__(self, program: Program, now: float) -> None:
        self.pid = 0
        self.alive = True
        self.hurried = False  # somebody wants it over with
        self.stuck = False
        self.deadline = math.inf if program.time_limit is None else now + program.time_limit
        self._program = program
        self._started = time.time()
        self._ended: float | None = None
        self._status: int | None = None
        self._verdict: tuple[Ending, str | None] = Ending.EXITED, None
        self._kill_at: float | None = None
        self._cpu_seconds = 0.0
        self._peak_kib = 0

    def reap(self, now: float) -> None:
        if not self.alive:
            return
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                self._cpu_seconds += usage.ru_utime + usage.ru_stime
                self._peak_kib = max(self._peak_kib, usage.ru_maxrss)
                if pid == self.pid and self._status is None:
                    self._status = status
        except ChildProcessError:
            self.alive, self._ended = False, time.time()
        else:
            if self._status is not None:
                self._terminate(signal.SIGTERM, now)

    def end(self, ending: Ending, reason: str, now: float, at_once: bool = False) -> None:
        """The first cause stands. A command that has already exited keeps its own result."""
        self.reap(now)
        self.hurried = True
        if self._status is None and self._verdict[0] is Ending.EXITED:
            self._verdict = ending, reason
        if not at_once:
            self._terminate(self._program.warn_signal or signal.SIGTERM, now)
        elif self._kill_at is None or self._kill_at > now:
            self._kill_at = now
            self.tick(now)

    def tick(self, now: float) -> None:
        """Due at `deadline`."""
        if not self.alive:
            self.hurried, self.deadline = True, math.inf
        elif self._kill_at is None:
            self.end(Ending.TIME_LIMIT, time_limit_reason(self._program.time_limit or 0), now)
        else:
            _signal_all(signal.SIGKILL)
            self.stuck = now > self._kill_at + _STUCK_S
            self.deadline = now + (_STUCK_S if self.stuck else _KILL_AGAIN_S)

    def outcome(self) -> Outcome:
        code = -signal.SIGKILL if self._status is None else os.waitstatus_to_exitcode(self._status)
        return Outcome(
            self._verdict[0],
            code if code >= 0 else None,
            -code if code < 0 else None,
            self._started,
            self._ended or time.time(),
            self._cpu_seconds,
            self._peak_kib << 10,
            self._verdict[1],
        )

    def _terminate(self, number: int, now: float) -> None:
        if self.alive and self._kill_at is None:
            self.deadline = self._kill_at = now + limits.KILL_GRACE_S
            _signal_all(number, signal.SIGCONT)


def _signal_all(*signals: int) -> None:
    processes.send(processes.Census().descendants(os.getpid()), *signals)
