"""The end of one task's output, read on from a cursor. An operation like those of `calls.py`."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...protocol.errors import CoveyError, UnavailableError
from .. import calls, output
from ..steps import NOW, Receive, Send

if TYPE_CHECKING:
    from ..steps import Arrival, Call

TAIL_BYTES = 256 << 10
_READING_S = 1.0  # then the page gets what there is, and asks again
_PATIENCE_S = 5.0


@dataclass
class Tail:
    attempt: int
    state: str
    cursor: int | None
    pieces: deque[tuple[str, bytes]] = field(default_factory=deque[tuple[str, bytes]])  # stream and bytes
    skipped: int = 0  # bytes between the cursor that was given and the pieces
    more: bool = False
    trouble: str | None = None

    def trim(self) -> None:
        excess = sum(len(data) for _, data in self.pieces) - TAIL_BYTES
        self.skipped += max(excess, 0)
        while excess > 0:
            stream, data = self.pieces.popleft()
            if len(data) > excess:
                self.pieces.appendleft((stream, data[excess:]))
            excess -= len(data)


def read_tail(job: int, index: int, stream: str, attempt: int, cursor: int | None) -> Call[Tail]:
    """A cursor holds for one attempt. If the task has begun another, this reads that from its start."""
    task = yield from calls.task(job, index)
    tail = Tail(task.attempt, task.state, cursor if attempt == task.attempt else None)
    detail, streams = (yield from calls.show(job)), output.STREAMS[stream]
    output.check_kept(detail, streams)
    request = output.read_request(detail.key, task, streams)
    if not request or not task.node_id:
        return tail
    request["cursor"] = max(request.get("cursor", 0), tail.cursor or 0)
    yield Send(task.node_id, request)
    deadline = (yield NOW) + _READING_S
    while not tail.more:
        arrival: Arrival | None = yield Receive(task.node_id, _PATIENCE_S)
        message = output.trouble(arrival[1]) if arrival else UnavailableError("it does not answer")
        if isinstance(message, CoveyError):
            tail.trouble = f"cannot read the output on {task.node}: {message}"
            break
        if message["op"] == "end":
            break
        tail.cursor = message["cursor"]
        tail.pieces.extend((piece.stream, piece.data) for piece in output.pieces_of(message, ""))
        tail.trim()
        tail.more = (yield NOW) > deadline
    return tail
