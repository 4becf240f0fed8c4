"""Tasks' output and input, which stream from and to their nodes' keepers. See `protocol/streams.py`."""

from __future__ import annotations

import os

from ..protocol import limits
from ..protocol.errors import CoveyError, DeniedError, NotFoundError, UnavailableError, from_wire
from . import calls
from .errors import DisconnectedError
from .records import ENDED, JobInfo, Output
from .steps import AGENT, NOW, Drop, Outage, Receive, Send, result_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Literal

    from .keywords import JobRef
    from .records import JobDetail, Task
    from .steps import Arrival, Call, Listing, Message

STDOUT, STDERR = 1, 2
STREAMS = {"stdout": STDOUT, "stderr": STDERR, "both": STDOUT | STDERR}
_STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_PATIENCE_S = limits.COORDINATOR_PATIENCE_S
_UNREACHABLE_PATIENCE_S = 3.0  # for a node that has not answered at all yet
_LINGER_S = 0.015  # a task that is over by then, and printed nothing, needs no stream
_TASK_CHECK_S = 0.5  # the leader can watch a job, but not one of its tasks


def pieces_of(message: Message, node: str) -> list[Output]:
    return [
        Output({"task": task, "stream": _STREAM_NAMES[stream], "node": node, "data": data})
        for task, stream, data in message["pieces"]
    ]


def trouble(message: Message | CoveyError) -> Message | CoveyError:
    if not isinstance(message, CoveyError) and message["op"] == "broken":
        return from_wire(message["kind"], message["message"])
    return message


def _about(node: str, error: CoveyError) -> CoveyError:
    return from_wire(error.kind, f"cannot read the output on {node}: {error}")


def check_kept(job: JobDetail, streams: int) -> None:
    if job.argv is None:
        raise DeniedError(f"job {job.id} belongs to {job.user}; only its owner and root may read its output")
    paths = {STDOUT: job.output, STDERR: job.error or job.output}
    asked = [path for stream, path in paths.items() if stream & streams]
    if all(asked) and (path := asked[0]):
        if path == b"/dev/null":
            raise NotFoundError(f"job {job.id} discards that output: it goes to /dev/null")
        where = os.fsdecode(os.path.join(job.cwd or b"", path))
        raise NotFoundError(f"job {job.id} sends that output to the file {where} on its node; read it there")


def logs(
    job: JobRef,
    task: int | None = None,
    *,
    stream: Literal["stdout", "stderr", "both"] = "stdout",
    follow: bool = False,
) -> Listing[Output]:
    """What the tasks have printed, in order of index; with `follow`, as it comes, until they have ended."""
    detail = yield from calls.show(job)
    streams = STREAMS[stream]
    check_kept(detail, streams)
    if task is not None:
        one = yield from calls.task(job, task)
        if follow and one.state not in ENDED:
            yield from Follower(detail.id, streams, task).run()
        else:
            yield from _replay(detail.key, [one], streams)
    elif follow and not detail.done:
        yield from Follower(detail.id, streams).run()
    else:
        cursor = 0
        while cursor is not None:
            page, cursor = yield from calls.task_page(job, cursor)
            yield from _replay(detail.key, page, streams)


def whole(job: JobRef, task: int | None, stderr: bool) -> Call[bytes]:
    pieces = yield from calls.collect(logs(job, task, stream="stderr" if stderr else "stdout"))
    return b"".join(piece.data for piece in pieces)


def read_request(key: str, task: Task, streams: int) -> Message | None:
    request = {"op": "read", "key": key, "task": task.index, "streams": streams}
    if task.state in ("running", "lost") and task.node_id:
        return {**request, "attempt": task.attempt}
    if task.output and task.node_id:
        return {**request, "cursor": task.output[0], "until": task.output[1]}
    return None


def _replay(key: str, tasks: list[Task], streams: int) -> Listing[Output]:
    """Asks each node for all of its tasks at once, and reads the answers in order of index."""
    order: list[tuple[str, str, Message]] = []
    unanswered: dict[str, list[Message]] = {}  # last first
    for task in reversed(tasks):
        if (request := read_request(key, task, streams)) and task.node_id:
            order.append((task.node_id, task.node or task.node_id, request))
            unanswered.setdefault(task.node_id, []).append(request)
    asked: set[str] = set()
    answered: set[str] = set()
    outage = Outage()
    for line, name, request in reversed(order):
        while True:
            if line not in asked:
                asked.add(line)
                for each in reversed(unanswered[line]):
                    yield Send(line, each)
            arrival: Arrival | None = yield Receive(line, _PATIENCE_S)
            if arrival is None:
                raise _about(name, UnavailableError(f"it did not answer for {_PATIENCE_S:.0f} s"))
            message = trouble(arrival[1])
            if isinstance(message, CoveyError):
                yield Drop(line)
                asked.remove(line)
                hopeful = line in answered or isinstance(message, DisconnectedError)
                patience = _PATIENCE_S if hopeful else _UNREACHABLE_PATIENCE_S
                yield Receive(line, outage.pause((yield NOW), _about(name, message), patience))
                continue
            answered.add(line)
            if message["op"] == "end":
                break
            request["cursor"] = message["cursor"]
            yield pieces_of(message, name)
        unanswered[line].pop()
        if not unanswered[line]:
            yield Drop(line)


class _Source:
    """One node's log of the job."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cursor = 0
        self.end = 0  # how far to read once the job has ended
        self.outage = Outage()


class Follower:
    """Reads every node's log while a job runs, and resumes from the cursor when a stream breaks."""

    def __init__(
        self,
        job: int,
        streams: int = STDOUT | STDERR,
        task: int | None = None,
        *,
        consume: bool = False,
        on_news: Callable[[JobInfo], None] | None = None,
        news_every: float | None = None,
    ) -> None:
        self._job = job
        self._task = task
        self._read: Message = {"op": "read", "task": task, "streams": streams, "consume": consume}
        self._on_news = on_news
        self.news_every = news_every if task is None else _TASK_CHECK_S
        self._sources: dict[str, _Source] = {}
        self._due: dict[str, float] = {}  # lines to open, and when
        self._ended = False
        self._outage = Outage()

    def run(self) -> Listing[Output]:
        yield Send(AGENT, {"op": "watch", "job": self._job, "timeout": _LINGER_S})
        while not self._ended or any(source.cursor < source.end for source in self._sources.values()):
            timeout = _PATIENCE_S if self._ended else None
            if self._due:
                timeout = yield from self._open_due_lines(timeout)
            arrival: Arrival | None = yield Receive(None, timeout)
            if arrival is None:
                if timeout == _PATIENCE_S:
                    name = next(each.name for each in self._sources.values() if each.cursor < each.end)
                    raise _about(name, UnavailableError(f"it did not answer for {_PATIENCE_S:.0f} s"))
            elif arrival[0] != AGENT:
                yield from self._from_node(*arrival)
            elif isinstance(arrival[1], CoveyError):
                now = yield NOW
                self._due[AGENT] = now + self._outage.pause(now, arrival[1])
            else:
                yield from self._from_leader(JobInfo(result_of(arrival[1])))

    def _open_due_lines(self, timeout: float | None) -> Call[float | None]:
        now = yield NOW
        for line in [line for line, due in self._due.items() if due <= now]:
            del self._due[line]
            if line == AGENT:
                watch = {"op": "watch", "job": self._job, "nodes": len(self._sources)}
                yield Send(AGENT, {**watch, "timeout": self.news_every})
            elif not self._ended:
                yield Send(line, {**self._read, "follow": True, "cursor": self._sources[line].cursor})
            elif (source := self._sources[line]).cursor < source.end:
                yield Send(line, {**self._read, "cursor": source.cursor, "until": source.end})
        return min(self._due.values()) - now if self._due else timeout

    def _from_leader(self, job: JobInfo) -> Call[None]:
        self._read["key"] = job.key
        self._ended = job.done
        ends = {site.id: site.output_end for site in job.sites}
        if self._task is not None:
            task = yield from calls.task(self._job, self._task)
            self._ended = task.state in ENDED
            ends = {task.node_id: task.output[1]} if task.output else {}
        for site in job.sites:
            if site.id not in self._sources:
                self._sources[site.id] = _Source(site.name)
                self._due[site.id] = 0.0
            self._sources[site.id].end = ends.get(site.id, 0)
        if not self._ended:
            self._due[AGENT] = 0.0
        if self._on_news:
            self._on_news(job)

    def _from_node(self, line: str, message: Message | CoveyError) -> Listing[Output]:
        source = self._sources[line]
        message = trouble(message)
        if isinstance(message, CoveyError):
            yield Drop(line)
            now = yield NOW
            # While the job runs, it is the leader that decides when to give a silent node up.
            patience = _PATIENCE_S if self._ended and source.cursor < source.end else calls.FOREVER
            self._due[line] = now + source.outage.pause(now, _about(source.name, message), patience)
        elif message["op"] == "output":
            source.cursor = message["cursor"]
            yield pieces_of(message, source.name)


def tell_keeper(messages: list[Message], node: Callable[[], str]) -> Call[Message]:
    """Sends messages about a task's input until one is answered. `node` says where the task is by now."""
    outage = Outage()
    while True:
        line, arrival = node(), None
        for message in messages:
            yield Send(line, message)
        while arrival is None and line == node():
            arrival = yield Receive(line, _TASK_CHECK_S)
        answer = trouble(arrival[1]) if arrival else DisconnectedError("the task has moved")
        if not isinstance(answer, CoveyError):
            return answer
        yield Drop(line)
        yield Receive(line, outage.pause((yield NOW), answer, calls.FOREVER))
