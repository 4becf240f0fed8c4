"""A datagram's bytes: a short header in the clear, then sealed msgpack.

The header lets a node say why it cannot read a datagram. It is authenticated with the rest.
"""

import struct
from dataclasses import dataclass
from typing import Literal

import msgpack
import msgspec

from ...protocol import sealing
from ...protocol.errors import ProtocolError
from ...protocol.heartbeat import name_hash
from .messages import DATAGRAM_BYTES, Datagram

_MAGIC = b"cov\x01"  # ends in the format version
_HEADER = struct.Struct(">4s8s??")
OVERHEAD_BYTES = _HEADER.size + sealing.OVERHEAD_BYTES


@dataclass(frozen=True, slots=True)
class Unreadable:
    """Unless `same_key` is set, anybody may have made this up."""

    reason: Literal["key", "cluster", "malformed"]
    founded: bool = False  # the sender belongs to a cluster
    broadcast: bool = False
    same_key: bool = False


class Envelope:
    def __init__(self, key: bytes, cluster: str) -> None:
        self._sealer = sealing.Sealer(key, "gossip")
        self._cluster = name_hash(cluster)

    def pack(self, datagram: Datagram, broadcast: bool = False) -> bytes:
        header = _HEADER.pack(_MAGIC, self._cluster, datagram.cluster_id is not None, broadcast)
        return header + self._sealer.seal(msgpack.packb(msgspec.to_builtins(datagram)), header)

    def unpack(self, data: bytes) -> tuple[Datagram, bool] | Unreadable:
        """The datagram, and whether it was broadcast."""
        if not OVERHEAD_BYTES < len(data) <= DATAGRAM_BYTES or not data.startswith(_MAGIC):
            return Unreadable("malformed")
        _, cluster, founded, broadcast = _HEADER.unpack_from(data)
        try:
            plain = self._sealer.open(data[_HEADER.size :], data[: _HEADER.size])
        except ProtocolError:
            return Unreadable("key" if cluster == self._cluster else "cluster", founded, broadcast)
        if cluster != self._cluster:
            return Unreadable("cluster", founded, broadcast, same_key=True)
        try:
            return msgspec.convert(msgpack.unpackb(plain), Datagram), broadcast
        except (ValueError, msgspec.ValidationError):
            return Unreadable("malformed")
