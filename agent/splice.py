"""Copies bytes between a client and the next hop towards a keeper."""

import asyncio
import contextlib

from ..protocol.channel import Channel


async def splice(client: Channel, onward: Channel) -> None:
    """Until either side closes. Then the client still gets what was read for it, and both are closed."""
    copies = [asyncio.create_task(_copy(client, onward)), asyncio.create_task(_copy(onward, client))]
    try:
        await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for copy in copies:
            copy.cancel()
        onward.abort()
        client.close()


async def _copy(source: Channel, target: Channel) -> None:
    with contextlib.suppress(OSError):
        while data := await source.read():
            target.write(data)
            await target.drain()
