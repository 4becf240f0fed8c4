"""Copies bytes between a client and the next hop towards a keeper."""

import asyncio
import contextlib

from ..protocol.channel import Channel

_COPY_BYTES = 1 << 20


async def splice(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, onward: Channel) -> None:
    """Until either side closes. Then the client still gets what was read for it, and both are closed."""
    copies = [
        asyncio.create_task(_copy(reader, onward.writer)),
        asyncio.create_task(_copy(onward.reader, writer)),
    ]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy in copies:
            copy.cancel()
        onward.abort()
        writer.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while (data := await reader.read(_COPY_BYTES)) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
