"""The blocking API: a driver for `steps.py`, and the operations of `calls.py` as methods."""

from __future__ import annotations

import os
import select
import time

from . import calls, output
from .backup import backup
from .discovery import Daemon
from .errors import DisconnectedError
from .records import Handle
from .steps import AGENT, Receive
from .wire import CHECK_S, Lines, Wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Iterable
    from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

    from .keywords import Command, JobKeywords, JobRef, Submission
    from .steps import Arrival, Call, Listing

    _P = ParamSpec("_P")
    _T = TypeVar("_T")
    Items = Generator[_T, None, None]

_IDLE_CONNECTIONS = 4


class BlockingLines(Lines):
    def receive(self, wanted: str | None, timeout: float | None) -> Arrival | None:
        deadline = calls.FOREVER if timeout is None else time.monotonic() + timeout
        while (arrival := self.take(wanted)) is None:
            reading = {wire.fileno(): wire for wire in self.to_read(wanted)}
            writing = {wire.fileno(): wire for wire in self.to_write()}
            poller = select.poll()
            for fd in reading.keys() | writing:
                poller.register(fd, select.POLLIN * (fd in reading) | select.POLLOUT * (fd in writing))
            left = max(0.0, deadline - time.monotonic())
            ready = poller.poll(1000 * min(left, CHECK_S))
            if not ready and left <= CHECK_S:
                return None
            if not ready and self.awaits_agent and wanted in (AGENT, None) and AGENT in self.wires:
                self.wires[AGENT].check()
            for fd, _ in ready:
                if fd in writing:
                    writing[fd].flush()
                if fd in reading:
                    reading[fd].fill()
        return arrival

    def advance(self, call: Listing[_T]) -> tuple[bool, Any]:
        """Drives the call to its next items, or to its end. Says which, and gives the items or the result."""
        answer = None
        try:
            while not isinstance(step := call.send(answer), list):
                answer = (
                    self.receive(step.line, step.timeout) if isinstance(step, Receive) else self.perform(step)
                )
        except StopIteration as stop:
            return True, stop.value
        return False, step


def _call(operation: Callable[_P, Call[_T]]) -> Callable[Concatenate[Cluster, _P], _T]:
    def method(self: Cluster, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self.drive(operation(*args, **kwargs))

    return calls.named(operation, method)


def _listing(operation: Callable[_P, Listing[_T]]) -> Callable[Concatenate[Cluster, _P], Items[_T]]:
    def method(self: Cluster, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self.iterate(operation(*args, **kwargs))

    return calls.named(operation, method)


class Cluster:
    """A connection to the local node, and so to its cluster. Threads and forked processes may share one.

    `folder` names the node, as `COVEY_DIR` does. `environment` replaces `os.environ` in submissions:
    KEY=VALUE entries, each ended by NUL.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, environment: bytes | None = None
    ) -> None:
        self.daemon = Daemon(folder)
        self._environment = environment
        self._process = os.getpid()
        self._idle = [first := Wire(self.daemon)]
        if first.error and not isinstance(first.error, DisconnectedError):
            raise first.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _borrow(self) -> BlockingLines:
        if self._process != os.getpid():  # After a fork, parent and child would read each other's answers.
            self._process = os.getpid()
            self.close()
        lines = BlockingLines(self.daemon)
        try:  # noqa: SIM105 (contextlib is slow to import)
            lines.wires[AGENT] = self._idle.pop()
        except IndexError:
            pass
        return lines

    def _give_back(self, lines: BlockingLines) -> None:
        if not lines.awaits_agent and AGENT in lines.wires and len(self._idle) < _IDLE_CONNECTIONS:
            self._idle.append(lines.wires.pop(AGENT))
        lines.close()

    def drive(self, call: Call[_T]) -> _T:
        """Carries out an operation of `calls.py`, or one built like them."""
        lines = self._borrow()
        try:
            return lines.advance(call)[1]
        finally:
            call.close()
            self._give_back(lines)

    def iterate(self, listing: Listing[_T]) -> Items[_T]:
        """As `drive`, for an operation that yields items."""
        lines = self._borrow()
        try:
            while not (progress := lines.advance(listing))[0]:
                yield from progress[1]
        finally:
            self._give_back(lines)

    def submit(self, command: Command, **options: Unpack[JobKeywords]) -> Job:
        """Submits a job, and returns once it is durable. Keyword arguments are the job options."""
        return Job(self, self.drive(calls.submit(command, options, self._environment)))

    def submit_many(self, commands: Iterable[Submission], **options: Unpack[JobKeywords]) -> list[Job]:
        """A job for each command, or for each `(command, {options of its own})`, a thousand to a request."""
        return [Job(self, id) for id in self.drive(calls.submit_many(commands, options, self._environment))]

    def job(self, id: JobRef) -> Job:
        """A handle on an existing job. Asks nobody."""
        return Job(self, int(id))

    wait = _call(calls.wait)
    wait_all = _call(calls.wait_all)
    as_completed = _listing(calls.as_completed)
    progress = _listing(calls.progress)
    show = _call(calls.show)
    why = _call(calls.why)
    task = _call(calls.task)
    tasks = _listing(calls.tasks)
    results = _listing(calls.results)
    logs = _listing(output.logs)
    jobs = _listing(calls.jobs)
    job_details = _listing(calls.job_details)
    control = _call(calls.control)
    cancel = _call(calls.cancel)
    hold = _call(calls.hold)
    release = _call(calls.release)
    retry = _call(calls.retry)
    status = _call(calls.status)
    nodes = _call(calls.nodes)
    usage = _call(calls.usage)
    events = _listing(calls.events)
    drain = _call(calls.drain)
    resume = _call(calls.resume)
    forget = _call(calls.forget)
    allow_jar = _call(calls.allow_jar)
    revoke_jar = _call(calls.revoke_jar)
    rules = _call(calls.rules)
    set_rules = _call(calls.set_rules)
    backup = _call(backup)


def _of_job(method: Callable[Concatenate[Cluster, int, _P], _T]) -> Callable[Concatenate[Job, _P], _T]:
    def on_job(self: Job, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return method(self.cluster, self.id, *args, **kwargs)

    return calls.named(method, on_job)


class Job(Handle):
    """A job in a cluster. Its methods are the cluster's, with this job as their first argument."""

    def __init__(self, cluster: Cluster, id: int) -> None:
        super().__init__(id)
        self.cluster = cluster

    wait = _of_job(Cluster.wait)
    progress = _of_job(Cluster.progress)
    show = _of_job(Cluster.show)
    why = _of_job(Cluster.why)
    task = _of_job(Cluster.task)
    tasks = _of_job(Cluster.tasks)
    results = _of_job(Cluster.results)
    logs = _of_job(Cluster.logs)
    cancel = _of_job(Cluster.cancel)
    hold = _of_job(Cluster.hold)
    release = _of_job(Cluster.release)
    retry = _of_job(Cluster.retry)

    def output(self, task: int | None = None, *, stderr: bool = False) -> bytes:
        """All of `logs` in one piece."""
        return self.cluster.drive(output.whole(self, task, stderr))
