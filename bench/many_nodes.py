"""Three real voters and 10,000 simulated agents. The leader has one core, and all else shares another."""

import asyncio
import gc
import os
import resource
import time
from collections.abc import Awaitable, Callable

import psutil
import uvloop

from covey.agent import folder, keyfile
from covey.client import AsyncCluster
from tests.cluster import PORT, Cluster, Node

from .faults import term
from .harness import Figures, Settings, processes_of, scratch_cluster
from .simulated_agents import CPUS, Swarm

COMMAND = ["/usr/bin/work", "--input", "/data/set"]
ENVIRONMENT = b"".join(b"VARIABLE_%d=%s\0" % (n, b"x" * 40) for n in range(40))
MEASURED_S = 10.0
_PATIENCE_S = 120.0


async def _until(done: Callable[[], object]) -> float:
    began = time.monotonic()
    async with asyncio.timeout(_PATIENCE_S):
        while not done():
            await asyncio.sleep(0.02)
    return time.monotonic() - began


async def _seconds(work: Awaitable[object]) -> float:
    began = time.monotonic()
    await work
    return time.monotonic() - began


def _pin(cluster: Cluster, leader: Node, cores: list[int]) -> psutil.Process:
    coordinator = psutil.Process(leader.pid("coordinator"))
    for process in psutil.Process(), *(each for node in cluster.nodes for each in processes_of(node)):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, cores[:1] if process == coordinator else cores[1:2])
    return coordinator


class Trial:
    def __init__(self, cluster: Cluster, client: AsyncCluster, nodes: int) -> None:
        first = cluster.nodes[0]
        cluster_id = folder.read_state(first.dir).gossip.cluster_id
        digest = first.members()[first.name]["jar_digest"]
        self._swarm = Swarm(keyfile.read(cluster.key_file), cluster_id, digest, nodes)
        self._cluster, self._client, self._nodes = cluster, client, nodes
        self._cores = sorted(os.sched_getaffinity(0))
        self._figures = Figures()

    def _report(self, name: str, value: float, unit: str) -> None:
        self._figures.report(f"{self._nodes:,} nodes, {name}", value, unit)

    def _follow(self, leader: Node) -> None:
        self._leader, self._coordinator = leader, _pin(self._cluster, leader, self._cores)
        self._swarm.leader = leader.host, PORT + 1

    async def run(self) -> None:
        swarm, client, slots = self._swarm, self._client, self._nodes * len(CPUS)
        for node in self._cluster.nodes:
            await client.drain(node.name)
        self._follow(self._cluster.leader())
        async with asyncio.TaskGroup() as tasks:
            agents = tasks.create_task(swarm.run())
            self._report("all join", await _until(lambda: swarm.connected == self._nodes), "s")
            self._report("idle leader", await self._cores_used(asyncio.sleep(4)), "cores")
            self._report("usage", 1000 * await _seconds(client.usage()), "ms")
            swarm.task_s = 0.0
            everywhere = await client.submit(COMMAND, each_node=True)
            self._report("--each-node", await _seconds(everywhere.wait()), "s")
            jobs = tasks.create_task(self._keep_submitting(slots))
            await self._measure("separate jobs of 2 s", task_s=2.0)
            jobs.cancel()
            while [job async for job in client.jobs(limit=1)]:
                await asyncio.sleep(0.5)
            array = await client.submit(COMMAND, array=range(10_000_000))
            await self._measure("an array of 2 s tasks", task_s=2.0)
            await self._fail_over()
            await array.cancel()
            await array.wait()
            await client.submit(COMMAND, array=range(10_000_000))
            await self._measure("an array of 20 ms tasks", task_s=0.02)
            agents.cancel()
        os.sched_setaffinity(0, self._cores)

    async def _keep_submitting(self, slots: int) -> None:
        submitted = self._swarm.recorded
        while True:
            await _until(lambda: submitted - self._swarm.recorded < 1.1 * slots)  # noqa: B023
            submitted += len(await self._client.submit_many([COMMAND] * 1000))

    async def _cores_used(self, meanwhile: Awaitable[object]) -> float:
        self._coordinator.cpu_percent()
        await meanwhile
        return self._coordinator.cpu_percent() / 100

    async def _measure(self, name: str, task_s: float) -> None:
        """The slots could take more than the leader can give, so this is its limit."""
        swarm, waits = self._swarm, list[float]()
        swarm.task_s, dropped, first_term = task_s, swarm.dropped, term(self._cluster)
        await asyncio.sleep(MEASURED_S)

        async def ask_often() -> None:
            while time.monotonic() - began < MEASURED_S:
                asked = time.monotonic()
                await self._client.rules()
                waits.append(time.monotonic() - asked)
                await asyncio.sleep(0.05)

        began, recorded, grants = time.monotonic(), swarm.recorded, swarm.grants
        cores = await self._cores_used(ask_often())
        took = time.monotonic() - began
        self._report(f"{name}: on record", (swarm.recorded - recorded) / took, "tasks/s")
        self._report(f"{name}: grants", (swarm.grants - grants) / took, "/s")
        self._report(f"{name}: leader", cores, "cores")
        self._report(f"{name}: leader's memory", self._coordinator.memory_info().rss / 2**20, "MiB")
        self._report(f"{name}: slowest answer", max(waits), "s")
        self._report(f"{name}: sessions dropped", swarm.dropped - dropped, "")
        self._report(f"{name}: elections", term(self._cluster) - first_term, "")

    async def _fail_over(self) -> None:
        began, dropped = time.monotonic(), self._swarm.dropped
        self._leader.send_signal("coordinator", 9)
        self._follow(await asyncio.to_thread(self._cluster.leader, other_than=self._leader))
        await _until(lambda: self._swarm.connected == self._nodes and self._swarm.dropped > dropped)
        self._report("leader killed: all are back", time.monotonic() - began, "s")


async def _trial(cluster: Cluster, nodes: int) -> None:
    async with AsyncCluster(cluster.nodes[0].dir, environment=ENVIRONMENT) as client:
        await Trial(cluster, client, nodes).run()


def run(settings: Settings) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.set_threshold(200_000, 100, 1000)  # the agents' pauses are not the leader's
    with scratch_cluster() as cluster:
        cluster.start(3)
        uvloop.run(_trial(cluster, settings.nodes))
