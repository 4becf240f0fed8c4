"""Nodes as Grid Engine describes hosts."""

from collections.abc import Collection

from ..blocking import Cluster
from ..records import Node, NodeUsage
from . import formats
from .resources import queues_of

_ARM = ("aarch64", "arm", "neoverse", "cortex", "thunderx", "a64fx", "ampere", "m1", "m2", "m3", "m4")


class Host:
    def __init__(self, usage: NodeUsage, node: Node | None) -> None:
        self.name = usage.name
        self.usage = usage
        self.queues = queues_of(usage)
        self.slots = len(usage.cpus)
        self.used = len({cpu for holding in usage.holdings for cpu in holding["cpus"]})
        up = node is not None and node.state in ("alive", "suspect")
        self.vitals = node.heartbeat if node and up else {}
        alarm, disabled = not (node and up and node.healthy), bool(node and node.drained)
        self.states = "a" * alarm + "d" * disabled + "u" * (not up)
        level = node.cpu_level if node else None
        family = "arm64" if level and level.startswith(_ARM) else "amd64"
        self.arch = f"lx-{'ppc64le' if level.startswith(('power', 'ppc')) else family}" if level else "-"

    @property
    def load(self) -> str:
        load = self.vitals.get("load_average")
        return "-" if load is None else f"{load:.2f}"

    def values(self) -> dict[str, str]:
        """By the names in qhost's XML."""
        sockets = self.usage.topology["sockets"]
        threads = sum(len(core) for socket in sockets for core in socket)
        parts = [self.vitals.get(f"memory_{part}_bytes") for part in ("tasks", "other", "free")]
        known = [part for part in parts if part is not None]
        total, used = (sum(known), sum(known[:2])) if len(known) == 3 else (None, None)
        return {
            "arch_string": self.arch,
            "num_proc": str(threads),
            "m_socket": str(len(sockets)),
            "m_core": str(sum(map(len, sockets))),
            "m_thread": str(threads),
            "load_avg": self.load,
            "mem_total": formats.size(total),
            "mem_used": formats.size(used),
            "swap_total": "-",
            "swap_used": formats.size(self.vitals.get("memory_swapped_bytes")),
        }


def topology(usage: NodeUsage, busy: Collection[int] = ()) -> str:
    """As in `SCTTCTT`, with what is taken in lower case."""
    letters: list[str] = []
    for socket in usage.topology["sockets"]:
        letters += "s" if all(cpu in busy for core in socket for cpu in core) else "S"
        for core in socket:
            letters += "c" if any(cpu in busy for cpu in core) else "C"
            letters += ("t" if cpu in busy else "T" for cpu in core if len(core) > 1)
    return "".join(letters)


def workers(cluster: Cluster) -> list[Host]:
    # Of namesakes, the one that is alive.
    nodes = {node.name: node for node in sorted(cluster.nodes(), key=lambda node: node.state == "alive")}
    hosts = ((usage, nodes.get(usage.name)) for usage in cluster.usage())
    return [Host(usage, node) for usage, node in hosts if usage.cpus and (not node or node.role == "worker")]
