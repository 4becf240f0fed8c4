"""Faults of whole hosts, and how long a cluster takes to notice them."""

import contextlib
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Generator
from datetime import datetime
from pathlib import Path

import psutil

from covey.client import Cluster as Client
from tests.cluster import PORT, Cluster, Node, wait_until

from .harness import processes_of

SMALL, LARGE = 5, 32  # nodes
TRUE = ["/bin/true"]
FAULTS = {"freeze": "frozen", "kill": "killed"}  # the peers' word, and ours
_VERDICT = re.compile(r"^(\S+ \S+) WARNING (\S+) is dead", re.MULTILINE)


def verdicts(observer: Node) -> list[tuple[float, str]]:
    """When it called whom dead. Read from its log, as Serf's are, so that watching costs it nothing."""
    found = _VERDICT.findall(observer.log())
    return [(datetime.fromisoformat(when).timestamp(), name) for when, name in found]


def workers(cluster: Cluster) -> list[Node]:
    return [node for node in cluster.nodes if not node.pid("coordinator")]


def term(cluster: Cluster) -> int:
    return max(node.status(timeout=60)["term"] for node in cluster.nodes)


def ask_from(node: Node, what: str, target: Node) -> str:
    """The output of `bench/scrape.py`, run on that node's host."""
    script = Path(__file__).with_name("scrape.py")
    command = [*node.prefix, sys.executable, "-P", script, what, target.host, str(PORT + 2)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def settle(cluster: Cluster) -> None:
    """Wait until each node has measured its speed, and has only its standing processes left."""

    def settled(node: Node) -> bool:
        measured = node.members()[node.name]["heartbeat"]["gflops"]
        return measured and len(processes_of(node)) == 2 + bool(node.pid("coordinator"))

    for node in cluster.nodes:
        wait_until(lambda node=node: settled(node), f"{node.name} to fall idle", timeout=300)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def struck(node: Node, fault: str) -> Generator[float]:
    """Freeze or kill all its processes, and give the time of that. Afterwards it is back in the cluster."""
    time.sleep(random.random() / 2)  # no fixed phase against heartbeats and probes
    processes, began = processes_of(node), time.time()
    _signal(processes, signal.SIGSTOP)  # so that none sees another die
    if fault == "kill":
        _signal(processes, signal.SIGKILL)
    yield began
    if fault == "kill":
        node.process.wait()
        node.start()
    else:
        _signal(processes, signal.SIGCONT)
    node.cluster.wait_ready()
    time.sleep(1)


def called_dead_s(victim: Node, fault: str) -> float:
    """From the fault until the last of the other nodes has called it dead."""

    def verdict(observer: Node) -> float | None:
        return next((at for at, name in verdicts(observer) if name == victim.name and at > began), None)

    with struck(victim, fault) as began:
        others = [node for node in victim.cluster.nodes if node is not victim]
        last = max(wait_until(lambda node=node: verdict(node), f"{node.name}'s verdict") for node in others)
    return last - began


def failover_s(cluster: Cluster, fault: str) -> float:
    """From the leader's fault until a job that was submitted just then, on any survivor, is acknowledged."""
    leader, before = cluster.leader(), term(cluster)
    survivor = random.choice([node for node in cluster.nodes if node is not leader])
    with Client(survivor.dir) as client:
        client.status()
        with struck(leader, fault) as began:
            job = client.submit(TRUE, node=survivor.name)
            took = time.time() - began
            if survivor.status()["term"] <= before or job.wait().state != "succeeded":
                raise RuntimeError("the job did not run under a new leader")
    return took
