"""Cgroups for tasks, where systemd has delegated a cgroup v2 tree to the keeper.

    the unit's cgroup
      main/       the keeper and the zygote
      tasks/      limited to the memory on offer
        RANDOM/   one shepherd and the task that it runs

A shepherd lives in its cgroup, because moving a process costs more than running a short task.
"""

import contextlib
import logging
import os
from typing import Self

from msgspec import Struct, structs

from ...protocol.job import Outcome
from . import processes

log = logging.getLogger(__name__)

_MOUNTS = "/sys/fs/cgroup", "/sys/fs/cgroup/unified"  # the second where version 1 has the controllers
_ACCOUNTED_S = 0.05  # For a shorter task, the shepherd's own use would outweigh any gain over rusage.
_REUSABLE_PEAK_BYTES = 16 << 20


def write(path: str, value: object) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(f"{value}\n".encode())


def _counter(path: str, name: bytes) -> int:
    words = processes.read(path).split()
    return int(words[words.index(name) + 1]) if name in words else 0


def own_cgroup() -> str | None:
    """This process's folder in the version 2 tree."""
    lines = processes.read("/proc/self/cgroup").decode().splitlines()
    paths = [
        mount + line.removeprefix("0::") for line in lines if line.startswith("0::/") for mount in _MOUNTS
    ]
    return next((path for path in paths if os.path.exists(f"{path}/cgroup.controllers")), None)


class Cell(Struct):
    """One shepherd's cgroup."""

    path: str
    controllers: list[str]
    cpus: tuple[int, ...] = ()
    memory: int = 0
    peak_bytes: int = 0  # the kernel's figure cannot be reset, so only a higher one says anything new
    cpu_seconds: float = 0.0  # used before the present task

    @property
    def reusable(self) -> bool:
        return self.peak_bytes <= _REUSABLE_PEAK_BYTES

    @property
    def populated(self) -> bool:
        return bool(_counter(f"{self.path}/cgroup.events", b"populated"))

    @property
    def out_of_memory(self) -> bool:
        return bool(_counter(f"{self.path}/memory.events", b"oom_kill"))

    @property
    def reached_limit(self) -> bool:
        return bool(_counter(f"{self.path}/memory.events", b"oom"))

    def confine(self, cpus: tuple[int, ...], memory: int) -> None:
        if cpus != self.cpus and "cpuset" in self.controllers:
            write(f"{self.path}/cpuset.cpus", ",".join(map(str, cpus)))
        if memory != self.memory and "memory" in self.controllers:
            write(f"{self.path}/memory.max", memory or "max")
            with contextlib.suppress(FileNotFoundError):  # a kernel without swap
                write(f"{self.path}/memory.swap.max", 0 if memory else "max")
        self.cpus, self.memory, self.cpu_seconds = cpus, memory, self._cpu_seconds()

    def account(self, outcome: Outcome) -> Outcome:
        """Replace rusage, which knows only the largest process, by the cgroup's figures."""
        if outcome.started is None or outcome.ended is None or outcome.ended - outcome.started < _ACCOUNTED_S:
            self.cpu_seconds += outcome.cpu_seconds or 0
            return outcome
        before, self.cpu_seconds = self.cpu_seconds, self._cpu_seconds()
        peak = int(processes.read(f"{self.path}/memory.peak") or 0)
        own_peak = peak if peak > self.peak_bytes else min(peak, outcome.peak_memory_bytes or peak)
        self.peak_bytes = peak
        return structs.replace(
            outcome,
            cpu_seconds=max(self.cpu_seconds - before, outcome.cpu_seconds or 0),
            peak_memory_bytes=own_peak or outcome.peak_memory_bytes,
        )

    def kill(self) -> None:
        with contextlib.suppress(OSError):  # Before Linux 5.14, the sweep for strays does it.
            write(f"{self.path}/cgroup.kill", 1)

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def _cpu_seconds(self) -> float:
        return _counter(f"{self.path}/cpu.stat", b"usage_usec") / 1e6


class Cgroups(Struct):
    tasks: str  # the folder
    controllers: list[str]

    @classmethod
    def claim(cls, delegated: bool) -> Self | None:
        """Set up the keeper's cgroup, if it is delegated (by its marks, or as told) and holds nobody else."""
        if (root := own_cgroup()) is None:
            return None
        alone = processes.read(f"{root}/cgroup.procs").split() == [b"%d" % os.getpid()]
        if not alone or not (delegated or _is_marked_delegated(root)):
            return None
        available = processes.read(f"{root}/cgroup.controllers").decode().split()
        cgroups = cls(f"{root}/tasks", [name for name in ("cpuset", "memory") if name in available])
        try:
            os.makedirs(f"{root}/main", exist_ok=True)
            os.makedirs(cgroups.tasks, exist_ok=True)
            write(f"{root}/main/cgroup.procs", 0)
            for folder in (root, cgroups.tasks):
                write(
                    f"{folder}/cgroup.subtree_control", " ".join(f"+{name}" for name in cgroups.controllers)
                )
        except OSError as error:
            log.warning("running without cgroups, since %s cannot be set up: %s", root, error)
            return None
        return cgroups

    def limit_memory(self, offered: int) -> None:
        if "memory" in self.controllers:
            write(f"{self.tasks}/memory.max", offered or "max")

    def new_cell(self) -> Cell:
        cell = Cell(f"{self.tasks}/{os.urandom(6).hex()}", self.controllers)
        os.mkdir(cell.path)
        if "memory" in self.controllers:
            write(f"{cell.path}/memory.oom.group", 1)
        return cell


def _is_marked_delegated(path: str) -> bool:
    for name in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(path, name) == b"1"
    return False
