"""How an operation talks without doing any I/O: it is a generator of steps, which a driver carries out.

A *line* is a connection that opens on its first message: `AGENT` leads to the local agent, and a node's id
to that node's keeper. A line that breaks delivers an error in place of a message, and the next message
opens it again.
"""

from __future__ import annotations

from ..protocol import limits
from ..protocol.errors import CoveyError, UnavailableError, from_wire
from .errors import FrozenError, SilenceError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator
    from typing import Any, TypeVar

    _T = TypeVar("_T")
    Message = dict[str, Any]
    Arrival = tuple[str, Message | CoveyError]
    Call = Generator["Step", Any, _T]
    Listing = Generator["Step | list[_T]", Any, Any]  # a yielded list goes to the caller, item by item

AGENT = ""
ANSWER_PATIENCE_S = 4 * limits.COORDINATOR_PATIENCE_S  # a live agent gives up, with a reason, long before


class Send:
    __slots__ = ("line", "message")

    def __init__(self, line: str, message: Message) -> None:
        self.line = line
        self.message = message


class Receive:
    """Gives an `Arrival` from that line (None: from any), or None once `timeout` has passed."""

    __slots__ = ("line", "timeout")

    def __init__(self, line: str | None, timeout: float | None) -> None:
        self.line = line
        self.timeout = timeout


class Drop:
    """Closes a line, and so abandons what was asked on it."""

    __slots__ = ("line",)

    def __init__(self, line: str) -> None:
        self.line = line


class Clock:
    """Gives monotonic seconds."""


Step = Send | Receive | Drop | Clock
NOW = Clock()


class Outage:
    """Paces the attempts to reopen a line."""

    _HEALED_S = 5.0  # a line that lasted this long was up, even if it had nothing to say

    def __init__(self) -> None:
        self._since = 0.0
        self._latest = float("-inf")

    def pause(self, now: float, error: CoveyError, patience: float = limits.COORDINATOR_PATIENCE_S) -> float:
        """How long to wait before the next attempt. Raises `error` when there should be none."""
        if now - self._latest > self._HEALED_S:
            self._since = now
        self._latest = now
        hopeless = isinstance(error, FrozenError) or not isinstance(error, UnavailableError)
        if hopeless or now - self._since >= patience:
            raise error
        return min(0.5, 0.01 + (now - self._since) / 4)


def result_of(reply: Message) -> Any:
    if failure := reply.get("error"):
        raise from_wire(failure["kind"], failure["message"])
    return reply.get("result")


def ask(request: Message, patience: float = ANSWER_PATIENCE_S) -> Call[Any]:
    """One request and its result. Any request is safe to repeat, which rides out a restart of the agent."""
    outage = Outage()
    now = yield NOW
    deadline = now + patience
    while now < deadline:
        yield Send(AGENT, request)
        arrival: Arrival | None = yield Receive(AGENT, deadline - now)
        if arrival is None:
            break
        reply = arrival[1]
        if not isinstance(reply, CoveyError):
            return result_of(reply)
        yield Receive(AGENT, outage.pause((yield NOW), reply))
        now = yield NOW
    yield Drop(AGENT)
    raise SilenceError(
        f"this node's daemon did not answer within {patience:.0f} s; is it stopped or overloaded?"
    )
