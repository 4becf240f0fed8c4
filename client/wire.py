"""Non-blocking connections to the agent, and the part of carrying out steps that never waits."""

from __future__ import annotations

import resource
import time

import msgpack

from ..protocol.errors import CoveyError, ProtocolError, UsageError
from ..protocol.framing import Frames, frame
from .errors import DisconnectedError, FrozenError
from .steps import AGENT, Clock, Drop, Send, result_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from .discovery import Daemon
    from .steps import Arrival, Message

_READ_BYTES = 1 << 20
_FIRST_READ_BYTES = 1 << 16  # a larger buffer would cost every small reply an mmap
CHECK_S = 10.0  # how often a call that waits makes sure that the agent is still there
_UNANSWERED_CHECKS = 3
_PING_ID = -1


def encode(message: Message) -> bytes:
    try:
        return frame(msgpack.packb(message, unicode_errors="backslashreplace"))
    except OverflowError:
        raise UsageError("a number is out of range") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"a value has the wrong type: {error}") from None


def _allow_more_files() -> None:
    """Following a job takes a socket for each of its nodes, and the usual soft limit is only 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Wire:
    """One connection. With `node`, it leads on to that node's keeper. Once broken, it stays so."""

    def __init__(self, daemon: Daemon, node: str = AGENT) -> None:
        self.error: CoveyError | None = None
        self.unsent = bytearray()
        self._frames = Frames()
        self._checks = 0  # since anything was read
        self._read_bytes = _FIRST_READ_BYTES
        self._held: list[bytes] | None = None  # messages for the keeper, until the stream is open
        try:
            self._socket = daemon.connect()
        except CoveyError as error:
            self._socket, self.error = None, error
        except OSError as error:
            _allow_more_files()
            self._socket, self.error = None, DisconnectedError(f"cannot open a socket: {error.strerror}")
        if self._socket is None:
            self.error = self.error or DisconnectedError("this node's daemon has too many callers")
        elif node != AGENT:
            self.send({"op": "open_stream", "id": 1, "node": node})
            self._held = []

    def fileno(self) -> int:
        return self._socket.fileno() if self._socket else -1

    def send(self, message: Message) -> None:
        if self._held is None:
            self.unsent += encode(message)
            self.flush()
        else:
            self._held.append(encode(message))

    def flush(self) -> None:
        try:
            if self._socket and self.unsent:
                del self.unsent[: self._socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # Reading finds the end, after any last words.

    def fill(self) -> None:
        try:
            data = self._socket.recv(self._read_bytes) if self._socket else b""
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._checks = 0
        if not data:
            self.error = self.error or DisconnectedError("the connection to the daemon broke")
        self._read_bytes = _READ_BYTES if len(data) >= _FIRST_READ_BYTES else _FIRST_READ_BYTES
        self._frames.feed(data)

    def check(self) -> None:
        """Due every `CHECK_S` of waiting. Counting calls, not time, excuses a pause of this process."""
        if not self._checks:
            self.send({"op": "ping", "id": _PING_ID})
        elif self._checks >= _UNANSWERED_CHECKS:
            self.error = FrozenError(
                f"this node's daemon has answered nothing for {_UNANSWERED_CHECKS * CHECK_S:g} s; "
                "is it stopped or overloaded? Running tasks outlive a restart of it"
            )
        self._checks += 1

    def pop(self) -> Message | CoveyError | None:
        """The next message, or what broke the connection, or None if more must be read."""
        try:
            while (body := self._frames.pop()) is not None:
                message = msgpack.unpackb(body, strict_map_key=False)
                if message.get("id") == _PING_ID:
                    continue
                if self._held is None:
                    return message
                result_of(message)
                self.unsent += b"".join(self._held)
                self._held = None
                self.flush()
        except CoveyError as error:
            self.error = error
        except ValueError as error:
            self.error = ProtocolError(f"the daemon's answer cannot be read: {error}")
        return self.error

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None


class Lines:
    """The lines of one call."""

    def __init__(self, daemon: Daemon) -> None:
        self.wires: dict[str, Wire] = {}
        self.awaits_agent = False  # an answer is outstanding, so no other call may reuse that line
        self._daemon = daemon

    def perform(self, step: Send | Drop | Clock) -> float | None:
        if isinstance(step, Clock):
            return time.monotonic()
        if isinstance(step, Send):
            self.send(step.line, step.message)
        else:
            self.drop(step.line)
        return None

    def send(self, line: str, message: Message) -> None:
        if line not in self.wires:
            self.wires[line] = Wire(self._daemon, line)
        self.awaits_agent |= line == AGENT
        self.wires[line].send({**message, "id": 1} if line == AGENT else message)

    def drop(self, line: str) -> None:
        if wire := self.wires.pop(line, None):
            wire.close()

    def take(self, wanted: str | None) -> Arrival | None:
        """Something that has already been read."""
        for line in self.wires if wanted is None else (wanted,):
            if (wire := self.wires.get(line)) and (message := wire.pop()) is not None:
                if isinstance(message, CoveyError):
                    self.drop(line)
                self.awaits_agent &= line != AGENT
                return line, message
        return None

    def to_read(self, wanted: str | None) -> Collection[Wire]:
        """Only the wanted line is read, so that the others hold their senders back."""
        if wanted is None:
            return self.wires.values()
        return (self.wires[wanted],) if wanted in self.wires else ()

    def to_write(self) -> list[Wire]:
        return [wire for wire in self.wires.values() if wire.unsent]

    def close(self) -> None:
        for line in list(self.wires):
            self.drop(line)
