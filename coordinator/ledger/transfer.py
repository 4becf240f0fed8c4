"""A snapshot's way over a connection of its own, in checksummed chunks. Files are touched off the loop."""

import asyncio
import os
import zlib
from pathlib import Path

import msgspec

from ...protocol.channel import Channel
from ...protocol.errors import ProtocolError
from .files import private
from .replica import Offer

_CHUNK_BYTES = 512 << 10
_SYNC_CHUNKS = 16  # syncing as it comes keeps the ledger's own syncs from waiting behind all of it
_CHUNK_S = 10.0
_IMPORT_S = 300.0


class _Chunk(msgspec.Struct, array_like=True):
    data: bytes  # empty at the end
    checksum: int  # of the file up to here


_offers = msgspec.msgpack.Decoder(Offer)
_chunks = msgspec.msgpack.Decoder(_Chunk)
_verdicts = msgspec.msgpack.Decoder(bool)


async def send_snapshot(channel: Channel, offer: Offer, path: Path) -> bool:
    """Gives whether the other end installed it."""
    channel.send(offer)
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while data := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            checksum = zlib.crc32(data, checksum)
            channel.send(_Chunk(data, checksum))
            async with asyncio.timeout(_CHUNK_S):
                await channel.drain()
    channel.send(_Chunk(b"", checksum))
    async with asyncio.timeout(_IMPORT_S):
        return await channel.receive(_verdicts, _CHUNK_BYTES)


async def receive_snapshot(channel: Channel, path: Path) -> Offer:
    """Store it, synced, in a new file. The caller sends the verdict."""
    async with asyncio.timeout(_CHUNK_S):
        offer = await channel.receive(_offers, _CHUNK_BYTES)
    checksum = count = 0
    with open(path, "xb", opener=private) as file:

        def store(data: bytes, sync: bool) -> None:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())

        while True:
            async with asyncio.timeout(_CHUNK_S):
                chunk = await channel.receive(_chunks, 2 * _CHUNK_BYTES)
            checksum = zlib.crc32(chunk.data, checksum)
            if checksum != chunk.checksum:
                raise ProtocolError("a snapshot fails its checksum")
            count += 1
            await asyncio.to_thread(store, chunk.data, not chunk.data or count % _SYNC_CHUNKS == 0)
            if not chunk.data:
                return offer
