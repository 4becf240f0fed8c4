"""The host's CPUs, from `sys` and `proc` under a root that is `/` unless `--sysroot` names another."""

import os
import re
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

from ...protocol.errors import UsageError
from ...protocol.topology import Topology
from ...protocol.units import cpus_in_mask, parse_cpu_list, quote

REAL_ROOT = Path("/")


def read(path: Path) -> str | None:
    """None for a file that this kernel, container or capture does not show."""
    try:
        return path.read_text(encoding="utf-8-sig", errors="surrogateescape").strip().strip("\0").strip()
    except OSError:
        return None


def read_cpu_list(path: Path) -> tuple[int, ...] | None:
    text = read(path)
    return None if text is None else parse_cpu_list(text, str(path))


def read_topology(root: Path = REAL_ROOT) -> Topology:
    system = root / "sys/devices/system"
    online = _online(root, system / "cpu")

    def siblings(cpu: int, *names: str) -> tuple[int, ...] | None:
        folder = system / f"cpu/cpu{cpu}/topology"
        found = (_read_cpus(folder / f"{name}_list", folder / name) for name in names)
        return next(filter(None, found), None)

    # Sibling sets say who belongs together. The kernel's ids do not: they repeat, or are -1.
    def socket_of(cpu: int) -> Hashable:
        return siblings(cpu, "package_cpus", "core_siblings") or read(
            system / f"cpu/cpu{cpu}/topology/physical_package_id"
        )

    def core_of(cpu: int) -> Hashable:
        return siblings(cpu, "core_cpus", "thread_siblings") or cpu

    sockets = tuple(_grouped(cpus, core_of) for cpus in _grouped(online, socket_of))
    return Topology(sockets, _numa(system / "node", online))


def all_cpus(topology: Topology) -> tuple[int, ...]:
    return tuple(sorted(cpu for socket in topology.sockets for core in socket for cpu in core))


def _online(root: Path, folder: Path) -> tuple[int, ...]:
    if listed := read_cpu_list(folder / "online"):
        return listed
    # Old kernels mark single CPUs only, and not one that cannot be switched off.
    if marked := tuple(cpu for cpu, path in _numbered(folder, "cpu") if read(path / "online") != "0"):
        return marked
    if root == REAL_ROOT:  # a sandbox without sysfs
        return tuple(sorted(os.sched_getaffinity(0)))
    if (cpuinfo := read(root / "proc/cpuinfo")) is None:
        raise UsageError(
            f"--sysroot: {root} describes no CPUs; give a folder with sys/devices/system/cpu or proc/cpuinfo"
        )
    numbers = re.findall(r"^processor\s*:\s*([0-9]+)\s*$", cpuinfo, re.MULTILINE)
    return parse_cpu_list(",".join(numbers), str(root / "proc/cpuinfo")) or (0,)


def _numa(folder: Path, online: tuple[int, ...]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    unclaimed = set(online)
    nodes: list[tuple[int, tuple[int, ...]]] = []
    for node, path in _numbered(folder, "node"):
        if cpus := unclaimed.intersection(_read_cpus(path / "cpulist", path / "cpumap") or ()):
            unclaimed -= cpus  # faulty firmware lists a CPU under several nodes
            nodes.append((node, tuple(sorted(cpus))))
    return tuple(sorted(nodes, key=lambda node: node[1])) or ((0, online),)


def _read_cpus(as_list: Path, as_mask: Path) -> tuple[int, ...] | None:
    if cpus := read_cpu_list(as_list):
        return cpus
    if not (mask := read(as_mask)):
        return None
    if not re.fullmatch(r"[0-9a-fA-F]{1,8}(,[0-9a-fA-F]{1,8})*", mask):
        raise UsageError(f"{as_mask}: {quote(mask)} is not a mask of CPUs; copy the file again")
    return cpus_in_mask(int("".join(word.zfill(8) for word in mask.split(",")), 16))


def _numbered(folder: Path, prefix: str) -> list[tuple[int, Path]]:
    numbers = ((path.name.removeprefix(prefix), path) for path in folder.glob(f"{prefix}[0-9]*"))
    return sorted((int(number), path) for number, path in numbers if number.isdecimal())


def _grouped(cpus: Iterable[int], key: Callable[[int], Hashable]) -> tuple[tuple[int, ...], ...]:
    """Ascending CPUs give groups in the order of their lowest."""
    groups: dict[Hashable, list[int]] = {}
    for cpu in cpus:
        groups.setdefault(key(cpu), []).append(cpu)
    return tuple(map(tuple, groups.values()))
