"""What the daemon itself may use: its affinity, and the limits of its cgroups in either version."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from .sysfs import REAL_ROOT, read, read_cpu_list

_CPUSET_FILES = ("cpuset.cpus.effective", "cpuset.effective_cpus", "cpuset.cpus", "cpus")


def reachable_cpus(online: tuple[int, ...], root: Path = REAL_ROOT) -> tuple[int, ...]:
    """Those in the daemon's cpuset. The kernel lets a task be pinned to any of them."""
    for folder in _cgroups(root, "cpuset"):
        for name in _CPUSET_FILES:
            if cpus := set(read_cpu_list(folder / name) or ()).intersection(online):
                return tuple(sorted(cpus))
    return online


def allowed_cpus(online: tuple[int, ...], root: Path = REAL_ROOT) -> tuple[int, ...]:
    """Those in its cpuset and affinity, and no more of them than its quota can keep busy."""
    cpus = reachable_cpus(online, root)
    if root == REAL_ROOT:
        affinity = os.sched_getaffinity(0)
        cpus = tuple(sorted(affinity.intersection(cpus) or affinity.intersection(online))) or cpus
    return cpus[: max(1, min(_quotas(root), default=len(cpus)))]


def allowed_memory(root: Path = REAL_ROOT) -> int:
    names = ("memory.max", "memory.limit_in_bytes")
    texts = (read(folder / name) for folder in _cgroups(root, "memory") for name in names)
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text and text.isdecimal())])


def _quotas(root: Path) -> Iterator[int]:
    """In whole CPUs."""
    for folder in _cgroups(root, "cpu"):
        text = read(folder / "cpu.max") or (
            f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        )
        if match := re.fullmatch(r"([0-9]+) ([1-9][0-9]*)", text):
            yield int(match[1]) // int(match[2])


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders that may hold this controller's limits, from the daemon's own cgroup upwards.

    A container often has only its own cgroup mounted, under the host's path. Going up finds that too.
    """
    paths: dict[str, str] = {}  # by controller, which is empty for version 2
    if controller == "cpuset" and (path := read(root / "proc/self/cpuset")):
        paths = {"": path, controller: path}
    for line in (read(root / "proc/self/cgroup") or "").splitlines():
        if len(fields := line.split(":", 2)) == 3:
            paths.update(dict.fromkeys(fields[1].split(","), fields[2]))

    for line in (read(root / "proc/mounts") or "").splitlines():
        match line.split():
            case [_, mount, "cgroup2", *_]:
                path = paths.get("")
            case [_, mount, kind, options, *_] if kind == controller or (
                kind == "cgroup" and controller in options.split(",")
            ):
                path = paths.get(controller)
            case _:
                continue
        own = PurePosixPath((path or "").lstrip("/"))
        if path and ".." not in own.parts:  # with "..", the daemon is outside what this mount shows
            mount = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount)
            yield from (root / mount.lstrip("/") / level for level in (own, *own.parents))
