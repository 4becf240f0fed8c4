"""A cluster with slow links and slow disks. Needs root, strace, vde-switch and vde-wirefilter.

strace also stops each task as it starts and ends, so this cluster's rate of tasks says little.
"""

import os
import re
import subprocess
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from tests.cluster import COVEYD, Cluster, wait_until
from tests.network import Network

from .faults import ask_from
from .harness import scratch_cluster

LINK_MS = 5  # one way, from host to host
SYNC_MS = 10
PROGRAMS = ("strace", "vde_switch", "wirefilter")

_SYNCS = "fsync,fdatasync"
_SLOW_DISK = [
    *("strace", "-D", "-f", "--seccomp-bpf", "-qq", "-o", os.devnull, "-e", "signal=none"),
    *("-e", f"trace={_SYNCS}", "-e", f"inject={_SYNCS}:delay_exit={SYNC_MS * 1000}"),
]


class _SlowNetwork(Network):
    """Each host's link passes through a wirefilter, which needs no netem in the kernel."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._helpers: list[subprocess.Popen[bytes]] = []

    def attach(self, host: str) -> list[str]:
        prefix, number = super().attach(host), host.rpartition(".")[2]
        commands = f"""
            link add name stub{number} up type bridge
            link set port{number} master stub{number}
            tuntap add near{number} mode tap
            tuntap add far{number} mode tap
            link set near{number} master stub{number} up
            link set far{number} master switch up
        """
        subprocess.run(["ip", "-n", self._switch, "-batch", "-"], input=commands, text=True, check=True)
        hub = self._folder / f"hub{number}"
        self._start("vde_switch", "--hub", "--tap", f"near{number}", "--sock", str(hub))
        wait_until((hub / "ctl").exists, "the hub")
        outward = LINK_MS // 2  # it keeps to whole milliseconds
        delays = ("-d", f"LR{outward}", "-d", f"RL{LINK_MS - outward}")
        self._start("wirefilter", "-v", f"{hub}:tap://far{number}", *delays)
        return prefix

    def _start(self, *command: str) -> None:
        inside = ["nsenter", f"--net=/run/netns/{self._switch}", *command]
        with (self._folder / "links.log").open("ab") as log:  # Both end when their input does.
            self._helpers.append(subprocess.Popen(inside, stdin=subprocess.PIPE, stdout=log, stderr=log))

    def close(self) -> None:
        for helper in reversed(self._helpers):
            helper.kill()
            helper.communicate()
        super().close()


@contextmanager
def slow_cluster() -> Generator[Cluster]:
    with scratch_cluster(coveyd=[*_SLOW_DISK, *COVEYD]) as cluster:
        cluster.network = _SlowNetwork(cluster.root)
        yield cluster


def measured_delays_ms(cluster: Cluster) -> tuple[float, float]:
    """The shortest round trip between two hosts, and the mean sync that the leader itself has measured."""
    leader = cluster.leader()
    round_trip = float(
        ask_from(next(node for node in cluster.nodes if node is not leader), "connect", leader)
    )
    page = dict(
        re.findall(r"^covey_\w*sync_seconds_(sum|count)\S* (\S+)", ask_from(leader, "page", leader), re.M)
    )
    sync = 1000 * float(page["sum"]) / float(page["count"])
    if round_trip < 2 * LINK_MS * 0.9 or sync < SYNC_MS:
        raise RuntimeError(f"a delay is not in effect: round trip {round_trip:.1f} ms, sync {sync:.1f} ms")
    return round_trip, sync
