"""Steady submissions through every node, by clients that repeat themselves until they are answered."""

import asyncio
import time
from dataclasses import dataclass, field

from covey.client import AsyncCluster, UnavailableError
from tests.chaos import diary

_FOR_EVER = diary.sleep(100_000)
_CLIENTS = 6
_ANSWER_S = 4  # then the client tries another node, while its request may still be on the way
_GIVE_UP_S = 600
_SHARE = {"cpus": 0.05, "lost_after": 10}


@dataclass
class Order:
    """A job as its submitter knows it."""

    name: str
    size: int = 1
    sleep: str = ""
    failing_attempts: int = 0
    cancel_after_s: float | None = None
    options: dict = field(default_factory=dict)
    ids: list[int] = field(default_factory=list)  # one for each acknowledgement

    @property
    def command(self):
        return ["sh", "-c", diary.SCRIPT, "task", self.name, self.failing_attempts, self.sleep]


def _leased(name, host):
    """It outlasts a lease by far, so it is still there to be killed."""
    return Order(name, sleep=diary.sleep_in_storm(60), options={"rerun_lost": 2, "prefer": host, **_SHARE})


def draw(random, number, hosts, array_size):
    size, few = random.randint(array_size // 2, array_size * 3 // 2), random.randint(2, 5)
    brief, long = round(random.uniform(0.2, 5), 1), random.randint(10, 30)
    array, sleepers = {"array": range(size), "lost_after": 10}, {"array": range(few), **_SHARE}
    choices = [
        (24, Order("single", options={"lost_after": 10})),
        (6, Order("placed", options={"node": random.choice(hosts)})),
        (8, Order("array", size, options=array)),
        (2, Order("failing", size, failing_attempts=1, options=array)),
        (3, Order("retried", size, failing_attempts=random.randint(1, 3), options=array | {"retries": 2})),
        (3, Order("rerun-array", size, options=array | {"rerun_lost": 2})),
        (2, Order("cancelled-array", size, cancel_after_s=brief / 5, options=array)),
        (3, Order("sleeper", few, diary.sleep_in_storm(random.choice([brief, long])), options=sleepers)),
        (2, Order("retried-sleeper", few, diary.sleep(brief), 1, options=sleepers | {"retries": 1})),
        (4, _leased("rerun-sleeper", random.choice(hosts))),
        (3, Order("cancelled-sleeper", few, _FOR_EVER, 0, brief, sleepers)),
        (1, Order("gang", 2, diary.sleep(brief), options={"nodes": 2, **_SHARE})),
    ]
    [order] = random.choices([order for _, order in choices], [weight for weight, _ in choices])
    order.name += f"-{number}"
    return order


class Workload:
    def __init__(self, cluster, random, tasks, jobs):
        """It aims at that many tasks that nobody cancels, in about that many jobs."""
        self.orders = []
        self.unanswered = 0  # requests
        self._cluster, self._random = cluster, random
        hosts, planned = [node.name for node in cluster.nodes], 0
        self._plan = []
        while planned < tasks:
            self._plan.append(order := draw(random, len(self._plan), hosts, max(4 * tasks // jobs, 2)))
            planned += order.size if order.cancel_after_s is None else 0
        self._taken = 0

    @property
    def progress(self):
        return self._taken / len(self._plan)

    async def occupy_every_node(self):
        for node in self._cluster.nodes:
            self.orders.append(order := _leased(f"rerun-sleeper-{node.name}", node.name))
            await self._submit(order)

    async def run(self, allowed):
        """`allowed()` is the share of the work that may have been submitted by now."""
        async with asyncio.TaskGroup() as self._group:
            for _ in range(_CLIENTS):
                self._group.create_task(self._client(allowed))

    async def _client(self, allowed):
        while self._taken < len(self._plan):
            if self.progress < allowed():
                self._taken += 1
                await self._place(self._plan[self._taken - 1])
            await asyncio.sleep(self._random.uniform(0.05, 0.5))

    async def _place(self, order):
        self.orders.append(order)
        await self._submit(order)
        if order.cancel_after_s is not None:
            self._group.create_task(self._cancel(order))
        if self._random.random() < 0.1:
            await self._submit(self._random.choice(self.orders))

    async def _submit(self, order):
        options = {"name": order.name, "token": order.name, "cwd": self._cluster.root, **order.options}
        order.ids.append((await self._insist(lambda client: client.submit(order.command, **options))).id)

    async def _cancel(self, order):
        await asyncio.sleep(order.cancel_after_s)
        await self._insist(lambda client: client.cancel(order.ids[0]))

    async def _insist(self, request):
        deadline = time.monotonic() + _GIVE_UP_S
        while time.monotonic() < deadline:
            folder = self._random.choice(self._cluster.nodes).dir
            try:
                async with (
                    asyncio.timeout(_ANSWER_S),
                    AsyncCluster(folder, environment=b"PATH=/usr/bin:/bin\0") as client,
                ):
                    return await request(client)
            except (UnavailableError, TimeoutError):
                self.unanswered += 1
                await asyncio.sleep(0.2)
        raise TimeoutError(f"no node answered for {_GIVE_UP_S} s")
