"""Tasks a second and round trips on two CPU slots, in turn with the peers."""

import asyncio
import os
import pwd
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from covey.agent.keeper.pool import IDLE_S
from covey.client import AsyncCluster
from covey.client import Cluster as Client
from tests import cgroups
from tests.cluster import COVEY, Cluster

from .harness import Figures, Settings, median_ms, peer, scratch_cluster, seconds, two_slots

TRUE = ["/bin/true"]
ARRAY = "array, output discarded"
VARIANTS = (
    "array, output kept",
    "array with --each",
    "array as another user",
    "array on etcd",
    "array with cgroups",
)
RESTED = ("one task after a rest of 12 s", "the first task on a node")


def rate(tasks: int, run: Callable[[], int]) -> float:
    """Fails unless covey reports that many successes, and the kernel has made that many processes."""
    before, succeeded = _processes_made(), [0]
    took = seconds(lambda: succeeded.append(run()))
    if succeeded[-1] != tasks or _processes_made() - before < tasks:
        raise RuntimeError(f"{succeeded[-1]} of {tasks} tasks succeeded")
    return tasks / took


def _processes_made() -> int:
    return int(Path("/proc/stat").read_text().split("processes ")[1].split()[0])


def array_rate(client: Client, tasks: int, command: list[str] = TRUE, **options: object) -> float:
    options = options if "each" in options else {"array": range(tasks), **options}
    return rate(tasks, lambda: client.submit(command, **options).wait().counts["succeeded"])


def _separate_jobs(client: Client, tasks: int, at_once: bool) -> float:
    def run() -> int:
        jobs = client.submit_many([TRUE] * tasks) if at_once else [client.submit(TRUE) for _ in range(tasks)]
        return list(client.wait_all(jobs).values()).count("succeeded")

    return rate(tasks, run)


def _concurrent_jobs(cluster: Cluster, tasks: int) -> float:
    async def run() -> int:
        async with AsyncCluster(cluster.nodes[0].dir) as client:
            jobs = await asyncio.gather(*(client.submit(TRUE) for _ in range(tasks)))
            return list((await client.wait_all(jobs)).values()).count("succeeded")

    return rate(tasks, lambda: asyncio.run(run()))


def _as_nobody(cluster: Cluster, tasks: int) -> float:
    os.seteuid(pwd.getpwnam("nobody").pw_uid)
    try:
        with Client(cluster.nodes[0].dir) as client:
            array_rate(client, 2, cwd="/")
            return array_rate(client, tasks, cwd="/", output=os.devnull)
    finally:
        os.seteuid(0)


def _whole_process(cluster: Cluster, *command: str) -> float:
    options = {"env": cluster.nodes[0].environment, "stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    return median_ms(lambda: subprocess.run(command, check=True, **options))


def _covey(figures: Figures, tasks: int) -> None:
    with two_slots() as (cluster, client):
        figures.add(ARRAY, array_rate(client, tasks, output=os.devnull))
        figures.add(VARIANTS[0], array_rate(client, tasks))
        lines = [f"input-{number}.dat" for number in range(tasks)]
        figures.add(VARIANTS[1], array_rate(client, tasks, [*TRUE, "{}"], each=lines, output=os.devnull))
        if os.geteuid() == 0:
            figures.add(VARIANTS[2], _as_nobody(cluster, tasks))
        figures.add("separate jobs, submit_many", _separate_jobs(client, tasks, at_once=True))
        figures.add("separate jobs, concurrent submits", _concurrent_jobs(cluster, tasks))
        figures.add("separate jobs, submit in a loop", _separate_jobs(client, tasks // 5, at_once=False))
        figures.add("one task, connected client", median_ms(lambda: client.submit(TRUE).wait()))
        figures.add("covey run true", _whole_process(cluster, *COVEY, "run", "true"))
        figures.add("python -c pass", _whole_process(cluster, sys.executable, "-c", "pass"))
        figures.add("covey submit true", _whole_process(cluster, *COVEY, "submit", "true"))
        time.sleep(IDLE_S + 2)
        figures.add(RESTED[0], 1000 * seconds(lambda: client.submit(TRUE).wait()))
        client.resume("node3")
        figures.add(RESTED[1], 1000 * seconds(lambda: client.submit(TRUE, node="node3").wait()))


def _on_etcd(tasks: int) -> float:
    from tests.ledger.etcd import Etcd

    with (
        scratch_cluster() as home,
        Etcd(home.root, 3) as etcd,
        two_slots(["--ledger", etcd.url]) as (_, client),
    ):
        return array_rate(client, tasks, output=os.devnull)


def run(settings: Settings) -> None:
    figures = Figures()
    for _ in range(settings.runs):
        figures.add("bare loop", peer(settings, "schedulers.py", "floor").get("tasks_per_s"))
        _covey(figures, settings.tasks)
        if cgroups.available():
            with two_slots(cgroups=True) as (_, client):
                figures.add(VARIANTS[4], array_rate(client, settings.tasks, output=os.devnull))
        if settings.peers:
            figures.add(VARIANTS[3], _on_etcd(settings.tasks))
        for name, words in ("HyperQueue", ["hyperqueue"]), ("Ray", ["ray"]):
            found = peer(settings, "schedulers.py", *words)
            figures.add(name, found.get("tasks_per_s"))
            figures.add(f"{name}, one task", found.get("api_roundtrip_ms"))
        figures.add(
            "Slurm's srun", peer(settings, "schedulers.py", "slurm", "--tasks", 2).get("roundtrip_ms")
        )
    for name in "bare loop", "HyperQueue", "Ray":
        figures.show(name, "tasks/s")
    figures.show(ARRAY, "tasks/s", "HyperQueue", "bare loop")
    for name in VARIANTS:
        figures.show(name, "tasks/s", ARRAY)
    for name in "submit_many", "concurrent submits", "submit in a loop":
        figures.show(f"separate jobs, {name}", "jobs/s", "Ray")
    for name in "HyperQueue, one task", "Ray, one task", *RESTED, "python -c pass", "Slurm's srun":
        figures.show(name, "ms")
    figures.show("one task, connected client", "ms", "Ray, one task")
    figures.show("covey run true", "ms", "python -c pass", "Slurm's srun")
    figures.show("covey submit true", "ms", "python -c pass")
