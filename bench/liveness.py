"""How soon a fault is noticed and mended, in turn with Serf and etcd."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from covey.client import Cluster as Client
from tests.cluster import Cluster

from .faults import FAULTS, LARGE, SMALL, TRUE, called_dead_s, failover_s, settle, workers
from .footprint import idle
from .harness import Figures, Settings, peer, scratch_cluster, seconds
from .steadiness import steadiness

__all__ = ["idle", "run", "steadiness"]

_SERF_LAUNCH_S = 2.0


def _form(figures: Figures, cluster: Cluster, nodes: int) -> None:
    figures.add(f"{nodes} nodes: launch until ready", seconds(lambda: cluster.start(nodes)))


def _work_everywhere(figures: Figures, cluster: Cluster) -> None:
    with Client(cluster.nodes[0].dir) as client:
        began = time.perf_counter()
        job = client.submit(TRUE, each_node=True)
        job.wait()
        figures.add(f"{len(cluster.nodes)} nodes: a first task on each", time.perf_counter() - began)
        ran = {task.node for task in client.tasks(job.id) if task.state == "succeeded"}
    if missing := {node.name for node in cluster.nodes} - ran:
        raise RuntimeError(f"no task ran on {sorted(missing)}")


def _deaths(figures: Figures, cluster: Cluster) -> None:
    for fault, word in FAULTS.items():
        victim = random.choice(workers(cluster))
        figures.add(
            f"{len(cluster.nodes)} nodes: {word} host called dead by all", called_dead_s(victim, fault)
        )


def _serf(figures: Figures, settings: Settings, nodes: int) -> None:
    """The second cluster starts while the first rests. From then on both wait on timers, and hardly run."""
    with ThreadPoolExecutor() as pool:
        runs = {}
        for fault, word in FAULTS.items():
            time.sleep(_SERF_LAUNCH_S if runs and settings.peers else 0)
            words = "serf", "--nodes", nodes, "--fault", fault, "--window", 0.01
            runs[word] = pool.submit(peer, settings, "membership.py", *words)
    for word, done in runs.items():
        figures.add(f"Serf, {nodes}, {word}", done.result().get("detect_all_s"))
        figures.add(f"Serf, {nodes}, launch", done.result().get("converge_s"))


def _small(figures: Figures, settings: Settings) -> None:
    """A new cluster for each run, so that no time-out has been stretched by the run before."""
    with scratch_cluster() as cluster:
        _form(figures, cluster, SMALL)
        settle(cluster)
        for fault, word in FAULTS.items():
            figures.add(f"leader {word}, until a submission succeeds", failover_s(cluster, fault))
        _deaths(figures, cluster)
    _serf(figures, settings, SMALL)
    for fault, word in FAULTS.items():
        found = peer(settings, "membership.py", "etcd", "--fault", fault, "--window", 0)
        figures.add(f"etcd, {word}", found.get("failover_s"))


def _large(figures: Figures, settings: Settings) -> None:
    """One cluster takes all the faults, and Serf has one run of each."""
    with scratch_cluster() as cluster:
        _form(figures, cluster, LARGE)
        settle(cluster)
        for _ in range(settings.runs):
            _deaths(figures, cluster)
        _work_everywhere(figures, cluster)
    _serf(figures, settings, LARGE)


def _show(figures: Figures, name: str, against: str) -> None:
    figures.show(against, "s")
    figures.show(name, "s", against)


def _show_size(figures: Figures, nodes: int) -> None:
    _show(figures, f"{nodes} nodes: launch until ready", f"Serf, {nodes}, launch")
    figures.show(f"{nodes} nodes: a first task on each", "s")
    for word in FAULTS.values():
        _show(figures, f"{nodes} nodes: {word} host called dead by all", f"Serf, {nodes}, {word}")


def run(settings: Settings) -> None:
    figures = Figures()
    for _ in range(settings.runs):
        _small(figures, settings)
    for word in FAULTS.values():
        _show(figures, f"leader {word}, until a submission succeeds", f"etcd, {word}")
    _show_size(figures, SMALL)
    _large(figures, settings)
    _show_size(figures, LARGE)
