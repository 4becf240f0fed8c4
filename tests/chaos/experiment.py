"""One run: five nodes, faults and work together, then calm, then the checker."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from dataclasses import dataclass

import psutil

from covey import client
from tests.chaos import checker, diary, etcd
from tests.chaos.nemesis import Nemesis
from tests.chaos.workload import Workload
from tests.cluster import Cluster, wait_until
from tests.faults.tools import crashes

NODES = 5
_JOBS_PER_FAULT = 8
_LEEWAY = 0.1  # how far the faults or the work may get ahead of the other
_STUCK_S = 180


@dataclass
class Report:
    violations: list[str]
    faults: Counter
    counts: dict[str, int]
    history: checker.History


def run(folder, faults, tasks, seed, ledger="embedded", say=print):
    """The seed fixes the jobs. Faults follow from it and from real timing, so a run is not a replay."""
    with Cluster(folder, namespaces=True) as cluster, contextlib.ExitStack() as stack:
        storm = stack.enter_context(diary.prepare(cluster.root))
        members = etcd.start(cluster) if ledger == "etcd" else []
        for member in members:
            stack.callback(member.kill)
        cluster.start(NODES, ["--ledger", etcd.url(members)] if members else [])
        workload = Workload(cluster, random.Random(f"work {seed}"), tasks, _JOBS_PER_FAULT * faults)
        nemesis = Nemesis(cluster, members, random.Random(f"faults {seed}"), faults, say)
        asyncio.run(_storm(workload, nemesis))

        say("the faults are over")
        storm.close()
        with client.Cluster(cluster.nodes[0].dir) as api:
            found = _settle(cluster, api)
            jobs = list(api.jobs("all"))
            ledger_tasks = {job.id: list(api.tasks(job.id)) for job in jobs}
        history = checker.History(
            workload.orders, diary.read(cluster.root), jobs, ledger_tasks, nemesis.massacres
        )
        found += [*checker.violations(history), *crashes(cluster)]
        return Report(found, nemesis.counts, _counts(history, workload), history)


async def _storm(workload, nemesis):
    await workload.occupy_every_node()
    async with asyncio.TaskGroup() as group:
        group.create_task(workload.run(lambda: nemesis.progress + _LEEWAY / 10))
        group.create_task(nemesis.run(lambda: workload.progress + _LEEWAY))


def _settle(cluster, api):
    """Wait for as long as work gets done. Gives what has not come right by itself."""
    deadline, before = 0, None
    while (unsettled := _unsettled(cluster, api)) and (unsettled != before or time.monotonic() < deadline):
        if unsettled != before:
            deadline, before = time.monotonic() + _STUCK_S, unsettled
        time.sleep(0.5)
    return unsettled


def _unsettled(cluster, api):
    if exited := [f"the agent of {node.name} exited by itself" for node in cluster.nodes if not node.running]:
        raise AssertionError(exited)
    wait_until(lambda: api.status().ready, "a coordinator", _STUCK_S)
    return [
        *(f"job {job.id} is {job.state}: {job.counts}" for job in api.jobs()),
        *(
            f"{node.name} still holds CPUs for job {held['job']}"
            for node in api.usage()
            for held in node.holdings
        ),
        *(
            f"{node.name} says: {problem}"
            for node in cluster.nodes
            for problem in node.status(60)["problems"]
        ),
        *(f"task process {pid} is left" for pid in _task_processes(cluster)),
    ]


def _task_processes(cluster):
    for process in cluster.processes():
        with contextlib.suppress(psutil.Error):
            if process.name() in ("sh", "sleep", "flock"):
                yield process.pid


def _counts(history, workload):
    tasks = [task for tasks in history.tasks.values() for task in tasks]
    starts = Counter((line.job, line.task) for line in history.lines if line.event == "start")
    leased = {order.name for order in history.orders if "rerun_lost" in order.options}
    return {
        "jobs": len(history.jobs),
        "repeated submissions": sum(len(order.ids) - 1 for order in history.orders),
        "unanswered requests": workload.unanswered,
        "tasks": len(tasks),
        "tasks that started": len(starts),
        "further attempts": starts.total() - len(starts),
        "of those by --rerun-lost": sum(count - 1 for (job, _), count in starts.items() if job in leased),
        **Counter(task.state for task in tasks),
    }
