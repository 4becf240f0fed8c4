"""The asyncio API: a driver for `steps.py`, and the operations of `calls.py` as methods."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from ..protocol.errors import CoveyError
from . import calls, output
from .backup import backup
from .discovery import Daemon
from .errors import DisconnectedError
from .keywords import Command, JobKeywords, JobRef, Submission
from .records import Handle
from .steps import AGENT, Receive
from .wire import CHECK_S, Lines, Wire

if TYPE_CHECKING:
    from .steps import Arrival, Call, Listing, Message

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LONGEST_TIMER_S = 86400.0  # a loop takes no infinity
_REQUESTS_PER_CONNECTION = 250  # abandoned ones included: the agent holds them until the connection closes


class _Shared:
    """A connection to the agent that many calls use at once."""

    def __init__(self, daemon: Daemon) -> None:
        self.wire = Wire(daemon)
        self._callers: dict[int, _AsyncLines | None] = {}  # by request id; None once abandoned
        self._live = 0
        self._retired = False
        self._last_id = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._next_check: asyncio.TimerHandle | None = None

    @property
    def usable(self) -> bool:
        return not self._retired and not self.wire.error and len(self._callers) < _REQUESTS_PER_CONNECTION

    def send(self, message: Message, caller: _AsyncLines) -> int:
        self._last_id += 1
        self.wire.send({**message, "id": self._last_id})
        self._callers[self._last_id] = caller
        self._live += 1
        if self.wire.error:
            self._fail(self.wire.error)
            return self._last_id
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self.wire.fileno(), self._read)
        self._attend(self._loop)
        return self._last_id

    def abandon(self, id: int) -> None:
        if self._callers.get(id):
            self._callers[id] = None
            self._live -= 1
            self._retired |= not self._live
            self._close_if_done()

    def retire(self) -> None:
        """Closes it once the calls in flight are answered."""
        self._retired = True
        self._close_if_done()

    def _attend(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.wire.unsent:
            loop.add_writer(self.wire.fileno(), self._write, loop)
        self._next_check = self._next_check or loop.call_later(CHECK_S, self._check, loop)

    def _check(self, loop: asyncio.AbstractEventLoop) -> None:
        self._next_check = None
        if self._live:
            self.wire.check()
            self._attend(loop)
            if self.wire.error:
                self._fail(self.wire.error)

    def _write(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wire.flush()
        if not self.wire.unsent:
            loop.remove_writer(self.wire.fileno())

    def _read(self) -> None:
        self.wire.fill()
        while (reply := self.wire.pop()) is not None:
            if isinstance(reply, CoveyError) or not reply["id"]:  # 0: an error about the connection itself
                self._fail(reply)
                return
            if caller := self._callers.pop(reply["id"]):
                self._live -= 1
                caller.deliver(reply)
        self._close_if_done()

    def _fail(self, news: Message | CoveyError) -> None:
        for caller in filter(None, self._callers.values()):
            caller.deliver(news)
        self._callers.clear()
        self._live = 0
        self.retire()

    def _close_if_done(self) -> None:
        if self._retired and not self._live and (fd := self.wire.fileno()) >= 0:
            if self._loop and not self._loop.is_closed():
                self._loop.remove_reader(fd)
                self._loop.remove_writer(fd)
            if self._next_check:
                self._next_check.cancel()
            self.wire.close()


class _AsyncLines(Lines):
    """Streams have connections of their own; the line to the agent is a share of the cluster's."""

    def __init__(self, daemon: Daemon, connection: Callable[[], _Shared]) -> None:
        super().__init__(daemon)
        self._connection = connection
        self._asked: tuple[_Shared, int] | None = None
        self._reply: Message | CoveyError | None = None
        self._stirred = asyncio.Event()

    def deliver(self, reply: Message | CoveyError) -> None:
        self._reply = reply
        self._stirred.set()

    def send(self, line: str, message: Message) -> None:
        if line == AGENT:
            shared = self._connection()
            self._asked = shared, shared.send(message, self)
        else:
            super().send(line, message)

    def drop(self, line: str) -> None:
        if line == AGENT and self._asked:
            self._asked[0].abandon(self._asked[1])
            self._asked = self._reply = None
        super().drop(line)

    def take(self, wanted: str | None) -> Arrival | None:
        if self._reply is not None and wanted in (AGENT, None):
            reply, self._reply = self._reply, None
            return AGENT, reply
        return super().take(wanted)

    def close(self) -> None:
        self.drop(AGENT)
        super().close()

    async def receive(self, wanted: str | None, timeout: float | None) -> Arrival | None:
        loop = asyncio.get_running_loop()
        deadline = calls.FOREVER if timeout is None else loop.time() + timeout
        while (arrival := self.take(wanted)) is None and (left := deadline - loop.time()) > 0:
            reading, writing = list(self.to_read(wanted)), self.to_write()
            for wire in reading:
                loop.add_reader(wire.fileno(), self._act, wire.fill)
            for wire in writing:
                loop.add_writer(wire.fileno(), self._act, wire.flush)
            self._stirred.clear()
            timer = loop.call_later(min(left, _LONGEST_TIMER_S), self._stirred.set)
            try:
                await self._stirred.wait()
            finally:
                timer.cancel()
                for wire in reading:
                    loop.remove_reader(wire.fileno())
                for wire in writing:
                    loop.remove_writer(wire.fileno())
        return arrival

    def _act(self, action: Callable[[], None]) -> None:
        action()
        self._stirred.set()

    async def advance(self, call: Listing[_T]) -> tuple[bool, Any]:
        """Drives the call to its next items, or to its end. Says which, and gives the items or the result."""
        answer = None
        try:
            while not isinstance(step := call.send(answer), list):
                if isinstance(step, Receive):
                    answer = await self.receive(step.line, step.timeout)
                else:
                    answer = self.perform(step)
        except StopIteration as stop:
            return True, stop.value
        return False, step


def _call(
    operation: Callable[_P, Call[_T]],
) -> Callable[Concatenate[AsyncCluster, _P], Coroutine[Any, Any, _T]]:
    def method(self: AsyncCluster, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self.drive(operation(*args, **kwargs))

    return calls.named(operation, method)


def _listing(
    operation: Callable[_P, Listing[_T]],
) -> Callable[Concatenate[AsyncCluster, _P], AsyncGenerator[_T]]:
    def method(self: AsyncCluster, *args: _P.args, **kwargs: _P.kwargs) -> Any:
        return self.iterate(operation(*args, **kwargs))

    return calls.named(operation, method)


class AsyncCluster:
    """`Cluster` for asyncio: await its calls, and read its listings with `async for`."""

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, environment: bytes | None = None
    ) -> None:
        self.daemon = Daemon(folder)
        self._environment = environment
        self._shared = _Shared(self.daemon)
        if (error := self._shared.wire.error) and not isinstance(error, DisconnectedError):
            raise error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._shared.retire()

    def _connection(self) -> _Shared:
        if not self._shared.usable:
            self._shared.retire()
            self._shared = _Shared(self.daemon)
        return self._shared

    async def drive(self, call: Call[_T]) -> _T:
        """Carries out an operation of `calls.py`, or one built like them."""
        lines = _AsyncLines(self.daemon, self._connection)
        try:
            return (await lines.advance(call))[1]
        finally:
            call.close()
            lines.close()

    async def iterate(self, listing: Listing[_T]) -> AsyncGenerator[_T]:
        """As `drive`, for an operation that yields items."""
        lines = _AsyncLines(self.daemon, self._connection)
        try:
            while not (progress := await lines.advance(listing))[0]:
                for item in progress[1]:
                    yield item
        finally:
            lines.close()

    async def submit(self, command: Command, **options: Unpack[JobKeywords]) -> AsyncJob:
        """Submits a job, and returns once it is durable. Keyword arguments are the job options."""
        return AsyncJob(self, await self.drive(calls.submit(command, options, self._environment)))

    async def submit_many(
        self, commands: Iterable[Submission], **options: Unpack[JobKeywords]
    ) -> list[AsyncJob]:
        """A job for each command, or for each `(command, {options of its own})`, a thousand to a request."""
        ids = await self.drive(calls.submit_many(commands, options, self._environment))
        return [AsyncJob(self, id) for id in ids]

    def job(self, id: JobRef) -> AsyncJob:
        """A handle on an existing job. Asks nobody."""
        return AsyncJob(self, int(id))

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


def _of_job(
    method: Callable[Concatenate[AsyncCluster, int, _P], _T],
) -> Callable[Concatenate[AsyncJob, _P], _T]:
    def on_job(self: AsyncJob, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return method(self.cluster, self.id, *args, **kwargs)

    return calls.named(method, on_job)


class AsyncJob(Handle):
    """A job in a cluster. Its methods are the cluster's, with this job as their first argument."""

    def __init__(self, cluster: AsyncCluster, id: int) -> None:
        super().__init__(id)
        self.cluster = cluster

    wait = _of_job(AsyncCluster.wait)
    progress = _of_job(AsyncCluster.progress)
    show = _of_job(AsyncCluster.show)
    why = _of_job(AsyncCluster.why)
    task = _of_job(AsyncCluster.task)
    tasks = _of_job(AsyncCluster.tasks)
    results = _of_job(AsyncCluster.results)
    logs = _of_job(AsyncCluster.logs)
    cancel = _of_job(AsyncCluster.cancel)
    hold = _of_job(AsyncCluster.hold)
    release = _of_job(AsyncCluster.release)
    retry = _of_job(AsyncCluster.retry)

    async def output(self, task: int | None = None, *, stderr: bool = False) -> bytes:
        """All of `logs` in one piece."""
        return await self.cluster.drive(output.whole(self, task, stderr))
