"""Wrong verdicts and needless elections, under loss, pauses, load and delay. A busy machine suits it.

`python -m bench.steadiness --minutes 1` shortens the time at full load.
"""

import argparse
import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from covey.client import Cluster as Client
from tests.cluster import Cluster

from . import slowness
from .faults import FAULTS, LARGE, SMALL, TRUE, called_dead_s, failover_s, struck, term, verdicts, workers
from .harness import Figures, Settings, peer, scratch_cluster

LOSS_PERCENT = 30
LOSS_S = 30
PAUSE_S = 1.5
LOAD_MINUTES = 10.0
_ARRAY_TASKS = 2000
_REST_S = 5  # after the start, as the peers have


@contextmanager
def _false_verdicts(figures: Figures, name: str, cluster: Cluster) -> Generator[None]:
    began = time.time()
    yield
    figures.add(name, len({who for node in cluster.nodes for at, who in verdicts(node) if at > began}))


def _lose_packets(cluster: Cluster) -> None:
    for node in cluster.nodes:
        cluster.network.drop(node.host, percent=LOSS_PERCENT)
    time.sleep(LOSS_S)
    cluster.heal()
    cluster.wait_ready()


def _pause_five(cluster: Cluster) -> None:
    for node in random.sample(cluster.nodes, 5):
        with struck(node, "freeze"):
            time.sleep(PAUSE_S)


def _loss_and_pauses(settings: Settings, nodes: int, runs: int) -> None:
    figures = Figures()
    loss, pause = (f"{nodes} nodes, {what}" for what in (f"{LOSS_PERCENT}% loss", f"{PAUSE_S} s pauses"))
    with scratch_cluster(namespaces=True) as cluster:
        cluster.start(nodes)
        time.sleep(_REST_S)
        for _ in range(runs):
            with _false_verdicts(figures, f"{pause}: called dead", cluster):
                _pause_five(cluster)
            with _false_verdicts(figures, f"{loss}: called dead", cluster):
                _lose_packets(cluster)
            serf = peer(settings, "membership.py", "serf", "--nodes", nodes, "--loss", LOSS_PERCENT)
            figures.add(f"{loss}: called dead by Serf", serf.get("falsely_failed_nodes"))
        # No false verdict means little unless a true one shows in the same place.
        figures.add(
            f"{nodes} nodes, a real freeze: called dead after", called_dead_s(workers(cluster)[0], "freeze")
        )
    for name in f"{pause}: called dead", f"{loss}: called dead", f"{loss}: called dead by Serf":
        figures.show(name, "nodes")
    figures.show(f"{nodes} nodes, a real freeze: called dead after", "s")


def _work(cluster: Cluster, seconds: float) -> int:
    """A spinning process for each CPU, with arrays and single jobs as fast as they go. Counts successes."""
    deadline = time.monotonic() + seconds

    def repeat(submit: Callable[[Client], int]) -> int:
        done = 0
        with Client(random.choice(cluster.nodes).dir) as client:
            while time.monotonic() < deadline:
                done += submit(client)
        return done

    def array(client: Client) -> int:
        return client.submit(TRUE, array=range(_ARRAY_TASKS), output=os.devnull).wait().counts["succeeded"]

    def jobs(client: Client) -> int:
        return list(client.wait_all(client.submit_many([TRUE] * 100)).values()).count("succeeded")

    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(spinner.kill)
        return sum(stack.enter_context(ThreadPoolExecutor()).map(repeat, (array, jobs)))


def _full_load(figures: Figures, label: str, cluster: Cluster, minutes: float) -> None:
    name, before = f"{label}{minutes:g} min at full load", term(cluster)
    with _false_verdicts(figures, f"{name}: called dead", cluster):
        figures.report(f"{name}: tasks run", _work(cluster, 60 * minutes), "tasks")
    figures.show(f"{name}: called dead", "nodes")
    figures.report(f"{name}: elections", term(cluster) - before, "terms")
    figures.report(f"{name}: load average", os.getloadavg()[1], f"on {os.cpu_count()} CPUs")


def full_load(minutes: float) -> None:
    with scratch_cluster() as cluster:
        cluster.start(SMALL)
        _full_load(Figures(), "", cluster, minutes)


def with_delays(settings: Settings, minutes: float) -> None:
    figures = Figures()
    with slowness.slow_cluster() as cluster:
        cluster.start(3)
        time.sleep(_REST_S)
        round_trip, sync = slowness.measured_delays_ms(cluster)
        figures.report("delays: round trip between hosts", round_trip, "ms")
        figures.report("delays: the leader's mean sync", sync, "ms")
        for _ in range(settings.runs):
            for fault, word in FAULTS.items():
                figures.add(f"delays: leader {word}, until a submission", failover_s(cluster, fault))
        for word in FAULTS.values():
            figures.show(f"delays: leader {word}, until a submission", "s")
        _full_load(figures, "delays: ", cluster, minutes)


def steadiness(settings: Settings, minutes: float = LOAD_MINUTES) -> None:
    """With the delays, full load lasts a fifth of `minutes`."""
    full_load(minutes)
    if os.geteuid() or not all(map(shutil.which, ("nft", *slowness.PROGRAMS))):
        print(f"loss and delay need root, nft, {', '.join(slowness.PROGRAMS)}")
        return
    with_delays(settings, minutes / 5)
    _loss_and_pauses(settings, SMALL, settings.runs)
    _loss_and_pauses(settings, LARGE, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=LOAD_MINUTES)
    parser.add_argument("--runs", type=int, default=Settings.runs)
    flags = parser.parse_args()
    steadiness(Settings(flags.runs), flags.minutes)
