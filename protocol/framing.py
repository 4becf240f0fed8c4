"""Messages on a byte stream: four bytes of length, one of format version, then msgpack."""

import struct

from . import limits
from .errors import ProtocolError, RefusedError

VERSION = 1
_HEADER = struct.Struct(">IB")


def frame(body: bytes) -> bytes:
    if len(body) > limits.MESSAGE_BYTES:
        raise RefusedError(
            f"a message of {len(body) >> 20} MiB is over the limit of {limits.MESSAGE_BYTES >> 20} MiB; "
            "send less at once"
        )
    return _HEADER.pack(len(body), VERSION) + body


class Frames:
    """Splits a stream into message bodies."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def __len__(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def pop(self, limit: int = limits.MESSAGE_BYTES) -> bytearray | None:
        """The next body, or None until it is complete. An oversized one is refused by its header."""
        if len(self._buffer) < _HEADER.size:
            return None
        length, version = _HEADER.unpack_from(self._buffer)
        if version != VERSION:
            raise ProtocolError(
                f"the other end speaks format {version} and this one {VERSION}; run the same covey on both"
            )
        if length > limit:
            raise ProtocolError(f"a message of {length} bytes is over the limit of {limit}")
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        body = self._buffer[_HEADER.size : end]
        del self._buffer[:end]
        return body

    def drain(self) -> bytes:
        """Whatever was fed and not yet popped."""
        rest = bytes(self._buffer)
        self._buffer.clear()
        return rest
