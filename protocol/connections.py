"""A bounded table of connections, for a port that anybody may open."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[Any, Any, None]]


class Connections:
    """The one that has been idle longest makes way, so that idle connections shut nobody out."""

    def __init__(self, serve: Serve, limit: int) -> None:
        self._serve, self._limit = serve, limit
        self._writers: dict[asyncio.Task[None], asyncio.StreamWriter] = {}  # longest idle first

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._writers) >= self._limit:
            self._drop(next(iter(self._writers)))
        task = asyncio.create_task(self._serve(reader, writer))
        self._writers[task] = writer
        task.add_done_callback(self._drop)

    def note_use(self) -> None:
        """Of the connection that calls this."""
        if (task := asyncio.current_task()) in self._writers:
            self._writers[task] = self._writers.pop(task)

    def close(self) -> None:
        for task in list(self._writers):
            self._drop(task)

    def _drop(self, task: asyncio.Task[None]) -> None:
        if writer := self._writers.pop(task, None):
            writer.transport.abort()
        if not task.done():
            task.cancel()
