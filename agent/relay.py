"""Clients' requests on their way to the leader and back. Reads no clock and owns no socket.

Every request is safe to repeat, so one that is unanswered when a session ends goes to the next leader.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..protocol import limits
from ..protocol.cluster import Abandon, Ask
from ..protocol.errors import CoveyError, UnavailableError
from ..protocol.local import Caller, Enqueue, Failure, LeaderRequest, Reply, Wait, Watch


class Asker(Protocol):
    caller: Caller
    asked: set[int]  # its unanswered requests, by the relay's ids

    def answer(self, reply: Reply, size: int) -> None:
        """Take the reply to a request of that size."""


@dataclass(slots=True)
class _Pending:
    asker: Asker
    own_id: int  # what its asker calls it
    request: LeaderRequest
    size: int
    deadline: float | None  # of a request with a time-out of its own


def failure(request_id: int, error: CoveyError) -> Reply:
    return Reply(request_id, error=Failure(error.kind, str(error)))


class Relay:
    def __init__(self) -> None:
        self._pending: dict[int, _Pending] = {}
        self._held: dict[int, float] = {}  # those not sent, and since when; oldest first
        self._last_id = 0
        self._send: Callable[[object], None] | None = None
        self._ready = False

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def held(self) -> int:
        return len(self._held)

    def ask(self, asker: Asker, request: LeaderRequest, size: int, now: float) -> None:
        timeout = request.timeout if isinstance(request, Wait | Watch) else None
        self._last_id += 1
        pending = _Pending(asker, request.id, request, size, None if timeout is None else now + timeout)
        request.id = self._last_id
        self._pending[request.id] = pending
        asker.asked.add(request.id)
        if not self._forward(pending):
            self._held[request.id] = now

    def reply(self, reply: Reply) -> None:
        if pending := self._pending.pop(reply.id, None):
            pending.asker.asked.discard(reply.id)
            self._held.pop(reply.id, None)
            reply.id = pending.own_id
            pending.asker.answer(reply, pending.size)

    def abandon(self, asker: Asker) -> None:
        for request_id in asker.asked:
            del self._pending[request_id]
            if self._held.pop(request_id, None) is None and self._send:
                self._send(Abandon(request_id))
        asker.asked.clear()

    def open(self, send: Callable[[object], None], ready: bool, now: float) -> None:
        """A leader listens. Until it is `ready`, it lacks its voters, and submissions wait."""
        self._send, self._ready = send, ready
        for request_id in sorted(self._held):
            pending = self._pending[request_id]
            if pending.deadline is not None and isinstance(pending.request, Wait | Watch):
                pending.request.timeout = max(0.0, pending.deadline - now)
            if self._forward(pending):
                self._held.pop(request_id, None)

    def close(self, now: float) -> None:
        self._send = None
        for request_id in self._pending:
            self._held.setdefault(request_id, now)

    def deadline(self) -> float | None:
        since = next(iter(self._held.values()), None)
        return None if since is None else since + limits.COORDINATOR_PATIENCE_S

    def expire(self, now: float, reason: str) -> None:
        """Fail what has waited too long for a leader."""
        error = UnavailableError(f"no coordinator answered for {limits.COORDINATOR_PATIENCE_S:g} s: {reason}")
        due = [key for key, since in self._held.items() if since + limits.COORDINATOR_PATIENCE_S <= now]
        for request_id in due:
            self.reply(failure(request_id, error))

    def _forward(self, pending: _Pending) -> bool:
        if not self._send or (not self._ready and isinstance(pending.request, Enqueue)):
            return False
        try:
            self._send(Ask(pending.asker.caller, pending.request))
        except CoveyError as error:  # too large
            self.reply(failure(pending.request.id, error))
        return True
