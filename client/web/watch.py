"""Keeps the latest picture of the cluster, however many tabs look at it.

Each part is asked for on its own, so that a missing coordinator does not hold up what the agent knows, and
the larger its answer, the longer it rests.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ...protocol.errors import CoveyError
from ..aio import AsyncCluster
from ..records import Node, NodeUsage, Status
from ..steps import ask
from .picture import History, Load, cluster_map

REST_S = 1.0
UNWATCHED_REST_S = 15.0  # with no page open, only the chart needs samples
_WATCHED_S = 5.0
_HEARTBEATS_A_SECOND = 100
_ROWS_A_SECOND = 5000  # a node's topology counts as a few rows, and a task as one


class _Feed:
    def __init__(self, read: Callable[[], Awaitable[float]]) -> None:
        self.read = read  # gives the seconds that its answer's size asks it to rest
        self.rest = REST_S
        self.error: str | None = None
        self.heard = time.monotonic()
        self.due = asyncio.Event()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _gist(status: Status) -> object:
    return status.coordinator, len(status.problems)


class Watch:
    def __init__(self, cluster: AsyncCluster) -> None:
        self._cluster = cluster
        self.status: Status | None = None
        self.nodes: list[Node] = []
        self.usages: dict[str, NodeUsage] = {}
        self.totals: dict[str, Any] | None = None
        self.map: dict[str, Any] | None = None
        self.load: Load | None = None
        self.version = 0  # of the map
        self.history = History()
        self._looked = float("-inf")
        self._opened = asyncio.Event()
        self._status, self._nodes = _Feed(self._read_status), _Feed(self._read_nodes)
        self._usage, self._totals = _Feed(self._read_usage), _Feed(self._read_totals)
        self._feeds = self._status, self._nodes, self._usage, self._totals

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for feed in self._feeds:
                group.create_task(self._keep_reading(feed))

    def look(self) -> None:
        """A page is showing the picture."""
        if not self._watched:
            for feed in self._feeds:
                feed.heard = max(feed.heard, time.monotonic() - feed.rest)
        self._opened.set()
        self._looked = time.monotonic()

    @property
    def error(self) -> str | None:
        return next((feed.error for feed in self._feeds if feed.error), None)

    @property
    def map_rest(self) -> float:
        return self._usage.rest

    @property
    def overdue(self) -> float:
        """For how many seconds an answer has been awaited."""
        return max(0.0, *(time.monotonic() - feed.heard - feed.rest for feed in self._feeds))

    @property
    def _watched(self) -> bool:
        return time.monotonic() - self._looked < _WATCHED_S

    async def _keep_reading(self, feed: _Feed) -> None:
        while True:
            feed.due.clear()
            try:
                feed.rest = max(REST_S, await feed.read())
                feed.error, feed.heard = None, time.monotonic()
            except CoveyError as error:
                feed.error = str(error)
            await asyncio.sleep(REST_S)
            await _wait(feed.due, feed.rest - REST_S)
            if not self._watched:
                self._opened.clear()
                await _wait(self._opened, max(UNWATCHED_REST_S, 3 * feed.rest))

    async def _read_status(self) -> float:
        before, self.status = self.status, await self._cluster.status()
        if before and _gist(before) != _gist(self.status):
            self._nodes.due.set()
        return 0

    async def _read_nodes(self) -> float:
        self.nodes = await self._cluster.nodes()
        self._draw()
        return len(self.nodes) / _HEARTBEATS_A_SECOND

    async def _read_usage(self) -> float:
        self.usages = {usage.name: usage for usage in await self._cluster.usage()}
        self._draw()
        self._sample()
        return (
            sum(5 + len(usage.cpus) / 16 + len(usage.holdings) for usage in self.usages.values())
            / _ROWS_A_SECOND
        )

    async def _read_totals(self) -> float:
        first, self.totals = self.totals is None, await self._cluster.drive(ask({"op": "totals"}))
        if first:
            self._sample()
        return self.totals["tasks"]["running"] / _ROWS_A_SECOND / 4 if self.totals else 0

    def _draw(self) -> None:
        drawn, load = cluster_map(self.nodes, self.usages)
        self.load = load if self.nodes and self.usages else None
        if drawn != self.map:
            self.map, self.version = drawn, self.version + 1

    def _sample(self) -> None:
        if self.load and self.totals:
            self.history.add((time.time(), *self.load, self.totals["tasks"]["queued"]))
