"""What an idle node costs: memory, CPU, traffic and a scrape. Needs root, for namespaces and page frames."""

import array
import mmap
import os
import statistics
import time
from pathlib import Path

from tests.cluster import Cluster, Node

from .faults import LARGE, SMALL, ask_from, settle, workers
from .harness import Figures, Settings, peer, processes_of, pss_mib, scratch_cluster

WINDOW_S = 8  # a whole number of samples of the host
_ETHERNET_BYTES = 14
_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1
_MEMORY = {
    "PSS": pss_mib,
    "USS": lambda node: sum(each.memory_full_info().uss for each in processes_of(node)) / 2**20,
    "RSS, summed": lambda node: sum(each.memory_info().rss for each in processes_of(node)) / 2**20,
    "alone on its host": lambda node: _distinct_pages(node) * mmap.PAGESIZE / 2**20,
}


def _distinct_pages(node: Node) -> int:
    """Each resident page once and in full: the PSS, if nothing else on the host used Python or libc."""
    frames: set[int] = set()
    for process in processes_of(node):
        with open(f"/proc/{process.pid}/pagemap", "rb", buffering=0) as pagemap:
            for region in filter(lambda region: region.rss, process.memory_maps(grouped=False)):
                start, end = (int(address, 16) // mmap.PAGESIZE for address in region.addr.split("-"))
                entries = array.array("Q", os.pread(pagemap.fileno(), 8 * (end - start), 8 * start))
                frames.update(entry & _FRAME for entry in entries if entry & _PRESENT)
    if frames == {0}:
        raise RuntimeError("the kernel hides page frames from this process")
    return len(frames)


def _used(node: Node) -> tuple[float, float, int, int]:
    """The time, its processes' CPU seconds, and the IP bytes that its host has sent and received."""
    cpu = sum(time.clock_gettime(~each.pid << 3 | 2) for each in processes_of(node))  # clock_getcpuclockid(3)
    link = [*map(int, Path(f"/proc/{node.pid()}/net/dev").read_text().split("eth0:")[1].split()[:10])]
    return time.monotonic(), cpu, link[8] - _ETHERNET_BYTES * link[9], link[0] - _ETHERNET_BYTES * link[1]


def _roles(cluster: Cluster) -> dict[str, list[Node]]:
    leader, plain = cluster.leader(), workers(cluster)
    following = [node for node in cluster.nodes if node is not leader and node not in plain]
    return {"worker": plain, "voter": following, "leader": [leader]}


def _watch(figures: Figures, cluster: Cluster) -> None:
    roles, before = _roles(cluster), {node: _used(node) for node in cluster.nodes}
    time.sleep(WINDOW_S)
    rates = {}
    for node in cluster.nodes:
        wall, *spent = (now - then for now, then in zip(_used(node), before[node], strict=True))
        rates[node] = [each / wall for each in spent]
    for role, nodes in roles.items():
        cpu, sent, received = map(statistics.mean, zip(*map(rates.get, nodes), strict=True))
        name = f"{len(cluster.nodes)} nodes, idle {role}"
        figures.add(f"{name}: CPU", 100 * cpu)
        figures.add(f"{name}: sent", sent / 1000)
        figures.add(f"{name}: received", received / 1000)


def _serf(figures: Figures, settings: Settings, nodes: int) -> None:
    if found := peer(
        settings, "membership.py", "serf", "--nodes", nodes, "--fault", "none", "--window", WINDOW_S
    ):
        figures.add(f"Serf, {nodes}, CPU", found["cpu_percent_per_node"])
        figures.add(f"Serf, {nodes}, sent", found["bytes_per_s_per_node"] / 1000)


def _show_use(figures: Figures, nodes: int) -> None:
    for what, unit in ("CPU", "% of a CPU"), ("sent", "kB/s"), ("received", "kB/s"):
        figures.show(f"Serf, {nodes}, {what}", unit)
        figures.show(f"{nodes} nodes, idle worker: {what}", unit, f"Serf, {nodes}, {what}")
        for role in "voter", "leader":
            figures.show(f"{nodes} nodes, idle {role}: {what}", unit)


def _memory(figures: Figures, cluster: Cluster) -> None:
    """Of nodes that have been scraped, which is when they hold the most."""
    roles = _roles(cluster)
    for role, nodes in ("worker", roles["worker"]), ("voter", roles["voter"] + roles["leader"]):
        for kind, measure in _MEMORY.items():
            for node in nodes:
                figures.add(f"idle {role}: memory, {kind}", measure(node))
            figures.show(f"idle {role}: memory, {kind}", "MiB")


def _scrapes(figures: Figures, settings: Settings, cluster: Cluster) -> None:
    """Of the leader, whose page is the longest."""
    for node in cluster.nodes:
        ask_from(node, "page", node)
    leader = cluster.leader()
    for _ in range(settings.runs):
        figures.add("scrape, back to back", float(ask_from(leader, "time", leader)))
        figures.add("scrape, after 20 ms of rest", float(ask_from(leader, "rested", leader)))
        figures.add("node exporter", peer(settings, "membership.py", "exporter").get("scrape_p50_ms"))
    figures.show("node exporter", "ms")
    for name in "scrape, back to back", "scrape, after 20 ms of rest":
        figures.show(name, "ms", "node exporter")


def idle(settings: Settings) -> None:
    if os.geteuid():
        print("these figures need root")
        return
    figures = Figures()
    with scratch_cluster(namespaces=True) as cluster:
        cluster.start(SMALL)
        settle(cluster)
        for _ in range(settings.runs):
            _watch(figures, cluster)
            _serf(figures, settings, SMALL)
        _show_use(figures, SMALL)
        _scrapes(figures, settings, cluster)
        _memory(figures, cluster)
    with scratch_cluster(namespaces=True) as cluster:
        cluster.start(LARGE)
        settle(cluster)
        _watch(figures, cluster)
    _serf(figures, settings, LARGE)
    _show_use(figures, LARGE)
