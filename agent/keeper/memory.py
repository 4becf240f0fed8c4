"""Who is killed when memory runs out, and the sampling that enforces it where there are no cgroups."""

from typing import NamedTuple

from ...protocol.job import Allocation
from ...protocol.units import format_size
from . import processes
from .control import Settings


class Use(NamedTuple):
    grant: int
    allocation: Allocation
    size: int


def reason(limit: int) -> str:
    if limit:
        return f"out of memory: it went over its --memory of {format_size(limit)}"
    return "out of memory: its node ran out, and it had the most beyond its share; ask for --memory"


def entitlement(allocation: Allocation, settings: Settings) -> int:
    """What a task asked for, or else its CPUs' share of the node."""
    millicpus = len(allocation.cpus) * allocation.share
    return allocation.memory or settings.memory * millicpus // (1000 * max(len(settings.cpus), 1))


def oom_score(allocation: Allocation, settings: Settings) -> int:
    """The kernel adds this, in thousandths of all memory, to what a process uses, and kills the highest.

    That is then the one furthest above its entitlement, and always a task rather than a daemon.
    """
    return max(1000 - 1000 * entitlement(allocation, settings) // max(settings.memory, 1), 1)


def victims(uses: list[Use], settings: Settings) -> list[tuple[int, str]]:
    """The grants whose tasks must die, and why."""
    over = [use for use in uses if 0 < use.allocation.memory < use.size]
    if over:
        return [(use.grant, reason(use.allocation.memory)) for use in over]
    if 0 < settings.memory < sum(use.size for use in uses):
        excess, grant = max((use.size - entitlement(use.allocation, settings), use.grant) for use in uses)
        if excess > 0:
            return [(grant, reason(0))]
    return []


def measure(shepherds: list[tuple[int, int]], offered: int) -> list[int]:
    """The memory of the task under each (pid, limit). It reads much of /proc, so call it off the loop."""
    census = processes.Census()
    families = [census.descendants(pid) for pid, _ in shepherds]
    resident = [sum(each.resident_bytes for each in family) for family in families]
    crowded = sum(resident) > offered
    return [
        sum(map(_own_bytes, family)) if crowded or len(family) > 1 or 0 < limit < size else size
        for (_, limit), family, size in zip(shepherds, families, resident, strict=True)
    ]


def _own_bytes(process: processes.Process) -> int:
    """Counts shared pages once and files not at all. It is slow, so it is for when that matters."""
    words = processes.read(f"/proc/{process.pid}/smaps_rollup").split()
    if b"Pss_Anon:" in words:
        return sum(int(words[words.index(name) + 1]) << 10 for name in (b"Pss_Anon:", b"Pss_Shmem:"))
    present = processes.look_up(process.pid)
    return present.resident_bytes if present else 0
