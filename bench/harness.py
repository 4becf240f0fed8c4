"""What the benchmarks share: clusters, peers, timing and the table of results."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from covey.client import Cluster as Client
from tests.cgroups import delegated_keepers
from tests.cluster import Cluster, Node

PEERS = Path(os.environ.get("PEERS", Path(__file__).parents[2] / "shared/peers"))


@dataclass(frozen=True)
class Settings:
    runs: int = 3
    peers: bool = True
    tasks: int = 10_000
    nodes: int = 10_000  # simulated


def peer(settings: Settings, script: str, *words: object) -> dict[str, Any]:
    """One run of a peer's script. Empty, with a note, where it cannot run."""
    if not settings.peers:
        return {}
    done = subprocess.run([sys.executable, PEERS / script, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).splitlines()[-1:]
        print(f"no figure from {script} {words[0]}: {' '.join(said)}", file=sys.stderr)
        return {}
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def scratch_cluster(**options: Any) -> Generator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="covey-bench") as folder, Cluster(folder, **options) as cluster:
        os.chmod(folder, 0o755)
        yield cluster


@contextmanager
def two_slots(options: Sequence[object] = (), cgroups: bool = False) -> Generator[tuple[Cluster, Client]]:
    """Three voters. Two of them offer one CPU each, as the peers' two workers do. Warmed up, as they are."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    with (
        scratch_cluster() as cluster,
        delegated_keepers(cluster, ["node1", "node2"]) if cgroups else nullcontext(),
    ):
        nodes = cluster.start(3, options, {"node1": ["--cpuset", first], "node2": ["--cpuset", second]})
        with Client(nodes[0].dir) as client:
            client.drain("node3")
            client.submit(["/bin/true"], each_node=True).wait()
            yield cluster, client


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_ms(action: Callable[[], object], budget_s: float = 3.0) -> float:
    """As the peers' script does it: 3 to 51 samples, each after 20 ms of rest."""
    samples: list[float] = []
    deadline = time.monotonic() + budget_s
    while len(samples) < 3 or (len(samples) < 51 and time.monotonic() < deadline):
        time.sleep(0.02)
        samples.append(seconds(action))
    return statistics.median(samples) * 1000


def processes_of(node: Node) -> list[psutil.Process]:
    tops = [psutil.Process(pid) for kind in ("agent", "keeper") if (pid := node.pid(kind))]
    return list({each.pid: each for top in tops for each in (top, *top.children(recursive=True))}.values())


def pss_mib(node: Node) -> float:
    return sum(process.memory_full_info().pss for process in processes_of(node)) / 2**20


class Figures:
    """Named samples, of which medians are reported."""

    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = {}

    def add(self, name: str, value: float | None) -> None:
        if value is not None:
            self._samples.setdefault(name, []).append(value)

    def median(self, name: str) -> float | None:
        return statistics.median(self._samples[name]) if name in self._samples else None

    def show(self, name: str, unit: str, *against: str) -> None:
        """Print a figure, its range, and its ratio to each of `against`."""
        if (value := self.median(name)) is None:
            return
        samples = self._samples[name]
        spread = f" ({_short(min(samples))} to {_short(max(samples))})" if len(samples) > 1 else ""
        ratios = [f"{value / other:.2f} x {each}" for each in against if (other := self.median(each))]
        print(f"{name:58} {f'{_short(value)} {unit}{spread}':34} {', '.join(ratios)}", flush=True)

    def report(self, name: str, value: float, unit: str, *against: str) -> None:
        self.add(name, value)
        self.show(name, unit, *against)


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
