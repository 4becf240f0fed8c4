"""Jobs' output on this node, and what a job's readers and its running tasks need to know of each other."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Generator
from typing import Protocol

from ...protocol.errors import NotFoundError
from ...protocol.grants import Run
from ...protocol.local import Caller
from ...protocol.streams import STDERR, STDOUT, Input, Resize
from ...protocol.units import format_size
from .logfile import GAP, LogFile
from .orders import Fed
from .space import Bounds, Space

log = logging.getLogger(__name__)

_OPEN_LOGS = 128
_FAILURES_REMEMBERED = 10_000
_FILE_BYTES = 4096  # what the smallest file takes
_SWEEP_PAUSE_S = 1.0


class Writers(Protocol):
    """The running tasks."""

    def hold(self, key: str, held: bool) -> None: ...
    def feed(self, key: str, message: Input | Resize | None) -> None: ...
    def running_keys(self) -> set[str]: ...


class Log:
    """A job that is in use here. It has no file until it prints."""

    def __init__(self, key: str, file: LogFile | None) -> None:
        self.key = key
        self.file = file
        self.owner = file.owner if file else None
        self.users = 0
        self.attendants: list[Caller] = []  # those that consume its output or give its input
        self.abandoned = False
        self.absence: asyncio.TimerHandle | None = None
        self.attached = False
        self.consumed = self.end
        self.held = False
        self.takes_input = False
        self.fed = Fed(0, False)
        self.window: tuple[Caller, Resize] | None = None  # asked for before the task came
        self._waiters: list[asyncio.Event] = []

    @property
    def end(self) -> int:
        return self.file.end if self.file else 0

    def allows(self, caller: Caller) -> bool:
        return caller.root or caller.user == self.owner

    async def changed(self) -> None:
        self._waiters.append(event := asyncio.Event())
        try:
            await event.wait()
        finally:
            self._waiters.remove(event)

    def wake(self) -> None:
        for event in self._waiters:
            event.set()


class Logs:
    def __init__(self, folder: str, writers: Writers, bounds: Bounds) -> None:
        self.writers = writers
        self.failures: dict[str, tuple[str, str]] = {}  # owner and reason, where not even a gap was stored
        self._folder = folder
        self._bounds = bounds
        self._space = Space(folder, bounds)
        self._open: dict[str, Log] = {}  # least recently used first
        self._open_max = _OPEN_LOGS
        self._crowded = asyncio.Event()
        os.makedirs(folder, 0o700, exist_ok=True)

    @contextlib.contextmanager
    def using(self, key: str) -> Generator[Log]:
        job = self._get(key)
        job.users += 1
        try:
            yield job
        finally:
            job.users -= 1

    # Tasks.

    def append(
        self, run: Run, index: int, stream: int, data: bytes, printed: int
    ) -> tuple[int, int, str | None]:
        """Keep more of a task that has `printed` so much. Gives cursors around it, and why not, if not."""
        start = end = 0
        try:
            job = self._get(run.key)
            job.owner, start, end = run.user, job.end, job.end
            if job.file is None:
                job.file = LogFile.create(f"{self._folder}/{run.key}", run.user)
                self._space.files += 1
                self._space.used += _FILE_BYTES
            if (refusal := self._make_room(job, job.file, printed + len(data))) is None:
                try:
                    job.file.append(index, run.attempt, stream, data)
                except OSError as error:
                    refusal = f"its node could not store it: {error.strerror}"
            if refusal:
                text = f"the rest of the output of task {index} was not kept: {refusal}"
                job.file.append(index, run.attempt, GAP | STDOUT | STDERR, text.encode())
        except OSError as error:
            refusal = f"its node could not store it: {error.strerror}"
            self.failures[run.key] = run.user, f"some of this job's output was not kept: {refusal}"
            if len(self.failures) > _FAILURES_REMEMBERED:
                del self.failures[next(iter(self.failures))]
            if job := self._open.get(run.key):
                job.wake()
            return start, end + 1, refusal  # past the end, so that no reader takes it for complete
        self._space.used += job.end - start
        self._pace(job)
        job.wake()
        return start, job.end, refusal

    def begin(self, run: Run) -> bool:
        """A task that somebody attends to is about to run. Gives whether its output is held."""
        job = self._get(run.key)
        job.users += 1
        job.owner, job.attached = run.user, run.program.attached
        job.takes_input = run.program.input != "none" and run.attempt == 1
        job.fed = Fed(0, not job.takes_input)
        job.wake()
        return job.held

    def begun(self, run: Run) -> None:
        """Its shepherd now listens."""
        job = self._open[run.key]
        if job.window and job.allows(job.window[0]):
            self.writers.feed(job.key, job.window[1])
        if job.abandoned:
            self.writers.feed(job.key, None)
        self._note_attendance(job)

    def fed(self, key: str, news: Fed) -> None:
        if job := self._open.get(key):
            job.fed = news
            job.wake()

    def rest(self, run: Run, ran: bool) -> None:
        job = self._open[run.key]
        job.users -= 1
        job.takes_input = False
        job.fed = Fed(job.fed.offset, ran)
        job.wake()

    # Readers.

    @contextlib.contextmanager
    def attending(self, key: str, caller: Caller) -> Generator[Log]:
        with self.using(key) as job:
            job.attendants.append(caller)
            self._note_attendance(job)
            try:
                yield job
            finally:
                job.attendants.remove(caller)
                self._note_attendance(job)

    def consume(self, job: Log, cursor: int) -> None:
        job.consumed = cursor
        self._pace(job)

    def _note_attendance(self, job: Log) -> None:
        if any(map(job.allows, job.attendants)):
            if job.absence:
                job.absence.cancel()
            job.absence, job.abandoned = None, False
        elif job.absence is None and (job.attached or job.takes_input):
            job.absence = asyncio.get_running_loop().call_later(self._bounds.absence_s, self._abandon, job)

    def _abandon(self, job: Log) -> None:
        job.abandoned = True
        self._pace(job)
        self.writers.feed(job.key, None)

    def _pace(self, job: Log) -> None:
        lag = self._bounds.lag_bytes // 2 if job.held else self._bounds.lag_bytes
        held = job.attached and not job.abandoned and job.end - job.consumed > lag
        if held != job.held:
            job.held = held
            self.writers.hold(job.key, held)

    # Bounds.

    def _make_room(self, job: Log, file: LogFile, printed: int) -> str | None:
        bounds, space = self._bounds, self._space
        allowance, kept = space.allowance(), file.end - file.floor
        if space.used > allowance * 0.9 or space.files > bounds.node_files:
            self._crowded.set()
        if min(printed, kept) > bounds.task_bytes:
            refusal = f"a node keeps {format_size(bounds.task_bytes)} of a task"
        elif kept > bounds.job_bytes:
            refusal = f"a node keeps {format_size(bounds.job_bytes)} of a job"
        elif space.used > allowance * (1 if printed > bounds.task_bytes_min else 1.05):
            refusal = "its node is short of disk space"
        else:
            return None
        if (
            not job.attached
            or job.abandoned
            or job.end - job.consumed > 4 * bounds.lag_bytes + bounds.reread_bytes
        ):
            return f"{refusal}; send large output to a file with --output"
        if (floor := job.consumed - bounds.reread_bytes) > file.floor + bounds.lag_bytes:
            space.used -= floor - file.floor
            file.drop_before(floor)
        return None

    async def sweep(self) -> None:
        """Drop the oldest jobs' output whenever the node has too much. Runs for ever."""
        while True:
            self._crowded.clear()
            started = time.monotonic()
            try:
                await self._sweep_once()
            except OSError as error:
                log.warning("cannot clear old output from %s: %s", self._folder, error)
            await asyncio.sleep(_SWEEP_PAUSE_S + 2 * (time.monotonic() - started))
            await self._crowded.wait()

    async def _sweep_once(self) -> None:
        space, before = self._space, self._space.used
        stored = await asyncio.to_thread(space.survey)
        space.used += sum(each.size for each in stored) - before
        space.files = len(stored)
        bytes_wanted, files_wanted = space.allowance() * 0.8, self._bounds.node_files * 0.9
        for modified, key, size in stored:
            # An emptied file still tells readers what they have missed, so it stays while it can.
            too_many = space.files > files_wanted or space.files * _FILE_BYTES > bytes_wanted / 2
            if not too_many and space.used <= bytes_wanted:
                return
            job = self._open.get(key)
            if (
                (job and job.users)
                or not (too_many or size > _FILE_BYTES)
                or key in self.writers.running_keys()
            ):
                continue
            if too_many:
                self._close(key)
                os.unlink(f"{self._folder}/{key}")
                space.files -= 1
                space.used -= size
            elif file := self._get(key).file:
                file.drop_before(file.end)
                os.utime(f"{self._folder}/{key}", (modified, modified))
                space.used -= size - _FILE_BYTES
            await asyncio.sleep(0)

    def _get(self, key: str) -> Log:
        if (job := self._open.pop(key, None)) is None:
            if not 0 < len(key.encode()) < 256 or key in (".", "..") or "/" in key or "\0" in key:
                raise NotFoundError("that is not the key of a job")
            job = Log(key, LogFile.open(f"{self._folder}/{key}"))
            if len(self._open) >= self._open_max:
                for unused in [each.key for each in self._open.values() if not each.users][
                    : -_OPEN_LOGS // 2
                ]:
                    self._close(unused)
                # Else each new one would go through all those that are in use.
                self._open_max = len(self._open) + _OPEN_LOGS // 2
        self._open[key] = job
        return job

    def _close(self, key: str) -> None:
        if job := self._open.pop(key, None):
            if job.absence:
                job.absence.cancel()
            if job.file:
                job.file.close()
