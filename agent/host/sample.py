"""Measures the host and covey's tasks on it. Everything here blocks, so the agent calls it on a thread."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from ...protocol.node import Usage, Utilization
from ...protocol.vitals import Vitals

# The keeper's own helpers work for tasks, but their memory is there without any.
_TASK_STARTERS = ("covey-zygote", "covey-shepherd")


class Sample(NamedTuple):
    vitals: Vitals  # only what is measured here
    memory_total: int
    disk: os.statvfs_result | OSError


class TreeUse(NamedTuple):
    physical_bytes: int = 0
    virtual_bytes: int = 0
    cpu_seconds: float = 0.0  # so far, with that of processes that have been reaped


class ProcessTree:
    """The descendants of one process.

    A process can leave a tree but never enter one, so a stranger is looked at once in its life.
    """

    def __init__(self, root: int) -> None:
        self.root = root
        self._known: dict[tuple[int, int], psutil.Process | None] = {}  # None for a stranger

    def measure(self) -> TreeUse:
        physical = virtual = 0
        seconds = 0.0
        for process in self._members():
            with contextlib.suppress(psutil.Error), process.oneshot():
                times = process.cpu_times()
                seconds += times.children_user + times.children_system
                if process.pid == self.root:
                    continue
                seconds += times.user + times.system
                if process.name() not in _TASK_STARTERS:
                    memory = process.memory_info()
                    physical += memory.rss
                    virtual += memory.vms
        return TreeUse(physical, virtual, seconds)

    def _members(self) -> list[psutil.Process]:
        """Parents come first, so that a child reaped meanwhile is not counted twice."""
        with os.scandir("/proc") as entries:
            # The inode tells a process from an earlier one with the same id.
            present = {(int(entry.name), entry.inode()) for entry in entries if entry.name.isdecimal()}
        self._known = {key: process for key, process in self._known.items() if key in present}

        children: dict[int | None, list[tuple[tuple[int, int], psutil.Process]]] = {}
        # In this order, a parent that ends meanwhile has handed its children on before their turn comes.
        for key in sorted(present.difference(self._known)):
            self._known[key] = None
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(key[0])
                parent = None if process.pid == self.root else process.ppid()
                children.setdefault(parent, []).append((key, process))

        parents: list[int | None] = [None, *(process.pid for process in self._known.values() if process)]
        for parent in parents:
            for key, process in children.pop(parent, ()):
                del self._known[key]  # so that it moves behind its parent
                self._known[key] = process
                parents.append(process.pid)
        return [process for process in self._known.values() if process]


class Sampler:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._agent = psutil.Process()
        self._tree: ProcessTree | None = None
        self._last: tuple[float, float, float] | None = None  # when, and the host's and tasks' CPU time

    def sample(self, keeper_pid: int | None) -> Sample:
        """Utilization is a rate, so it is unknown in the first sample of each keeper."""
        if keeper_pid != (self._tree and self._tree.root):
            self._tree = None if keeper_pid is None else ProcessTree(keeper_pid)
            self._last = None
        tasks = self._tree.measure() if self._tree else TreeUse()
        now, times = time.monotonic(), psutil.cpu_times()
        idle = times.idle + times.iowait
        total = sum(times) - times.guest - times.guest_nice  # guests are in user and nice too

        memory, swapped = psutil.virtual_memory(), psutil.swap_memory().used
        used = memory.total - memory.available
        held = min(tasks.physical_bytes, used)  # a shared page counts once for each process

        utilization = None
        if self._last is not None and (elapsed := now - self._last[0]) > 0:
            node_cpus = max(0.0, total - idle - self._last[1]) / elapsed
            task_cpus = min(node_cpus, max(0.0, tasks.cpu_seconds - self._last[2]) / elapsed)
            utilization = Utilization(
                node=Usage(used, used + swapped, round(node_cpus, 3)),
                tasks=Usage(held, tasks.virtual_bytes, round(task_cpus, 3)),
            )
        self._last = (now, total - idle, tasks.cpu_seconds)

        disk = self._disk()
        sized = None if isinstance(disk, OSError) or not disk.f_blocks else disk
        vitals = Vitals(
            sampled=time.time(),
            load_average=os.getloadavg()[0],
            cpu_idle_seconds=round(idle, 2),
            cpu_total_seconds=round(total, 2),
            process_cpu_seconds=round(time.process_time(), 3),
            open_files=self._agent.num_fds(),
            memory_tasks_bytes=held,
            memory_other_bytes=used - held,
            memory_free_bytes=memory.available,
            memory_swapped_bytes=swapped,
            disk_free_bytes=sized.f_bavail * sized.f_frsize if sized else None,
            disk_total_bytes=sized.f_blocks * sized.f_frsize if sized else None,
            utilization=utilization,
        )
        return Sample(vitals, memory.total, disk)

    def _disk(self) -> os.statvfs_result | OSError:
        try:
            return os.statvfs(self._folder)
        except OSError as error:
            return error
