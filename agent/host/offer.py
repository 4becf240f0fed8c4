"""What this node offers to tasks, from the daemon's options and the host."""

import logging
from collections.abc import Iterable
from pathlib import Path

from ...protocol.errors import UsageError
from ...protocol.needs import parse_labels, parse_memory, parse_resources
from ...protocol.node import Offer
from ...protocol.units import format_cpu_list, format_size, parse_cpu_list
from .allowance import allowed_cpus, allowed_memory, reachable_cpus
from .cpu_level import read_level
from .gpus import find_gpus
from .sysfs import REAL_ROOT, all_cpus, read_topology

log = logging.getLogger(__name__)


def build_offer(
    *,
    cpuset: str | None = None,
    memory: int | str | None = None,
    labels: Iterable[str] = (),
    resources: Iterable[str] = (),
    sysroot: str | Path | None = None,
    only_user: str | None = None,
) -> Offer:
    """Raises UsageError."""
    root = Path(sysroot or REAL_ROOT)
    topology = read_topology(root)
    online = all_cpus(topology)
    level, flags = read_level(root)
    return Offer(
        topology=topology,
        cpus=allowed_cpus(online, root) if cpuset is None else _cpus(cpuset, online, root),
        memory=allowed_memory(root) if memory is None else _memory(memory, root),
        cpu_level=level,
        cpu_flags=flags,
        gpus=find_gpus(),
        labels=parse_labels(labels, "--label"),
        resources=parse_resources(resources),
        only_user=only_user,
    )


def _cpus(text: str, online: tuple[int, ...], root: Path) -> tuple[int, ...]:
    """The list may go beyond the daemon's affinity, which is how isolated CPUs are offered."""
    cpus = parse_cpu_list(text, "--cpuset")
    reachable = reachable_cpus(online, root)
    advice = f"choose from {format_cpu_list(reachable)}"
    if not cpus:
        raise UsageError(f"--cpuset: the list is empty; {advice}, or use --client for a node without tasks")
    if absent := set(cpus).difference(online):
        raise UsageError(f"--cpuset: this host has no online CPU {format_cpu_list(absent)}; {advice}")
    if barred := set(cpus).difference(reachable):
        raise UsageError(f"--cpuset: the daemon's cgroup bars CPU {format_cpu_list(barred)}; {advice}")
    return cpus


def _memory(value: int | str, root: Path) -> int:
    memory, allowed = parse_memory(value), allowed_memory(root)
    if memory > allowed:
        log.warning(
            "--memory offers %s and this host allows %s, so tasks may run out within their reservations",
            format_size(memory),
            format_size(allowed),
        )
    return memory
