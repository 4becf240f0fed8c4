"""What one user may take of the local socket. Reads no clock."""

from dataclasses import dataclass

from ..protocol.errors import RefusedError

CONNECTIONS = 8192
REQUESTS = 200_000  # in flight
REQUEST_BYTES = 512 << 20  # in flight, or partly read
REPLY_BYTES = 256 << 20  # not yet read by the user's clients
REQUESTS_PER_S = 50_000
BURST = 200_000


@dataclass(slots=True)
class Quota:
    connections: int = 0
    requests: int = 0
    request_bytes: int = 0
    _tokens: float = BURST
    _filled: float = 0.0

    def check_connections(self) -> None:
        if self.connections > CONNECTIONS:
            raise RefusedError(
                f"you have over {CONNECTIONS} connections to this node; close some, or submit an array"
            )

    def check_bytes(self, more: int = 0) -> None:
        if self.request_bytes + more > REQUEST_BYTES:
            raise RefusedError(
                f"you have over {REQUEST_BYTES >> 20} MiB of requests in flight on this node; "
                "wait for their replies"
            )

    def check_room(self, size: int) -> None:
        """Before a request goes to the leader."""
        self.check_bytes(size)
        if self.requests >= REQUESTS:
            raise RefusedError(f"you have {REQUESTS} requests in flight on this node; wait for their replies")

    def spend(self, now: float) -> None:
        self._tokens = min(BURST, self._tokens + (now - self._filled) * REQUESTS_PER_S)
        self._filled = now
        if self._tokens < 1:
            raise RefusedError(f"you send over {REQUESTS_PER_S} requests a second; put more in each")
        self._tokens -= 1
