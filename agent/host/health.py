"""Judges a node's disk, memory and clock. Reads none of them itself."""

import os
from collections import deque
from pathlib import Path

from ...protocol.units import format_duration, format_size

# A supply is short below 2% of its size or below its floor, whichever is less. So neither a large disk with
# gigabytes left nor a small tmpfs is short. It is no longer short at twice that.
SHORT_SHARE = 0.02
DISK_FLOOR_BYTES = 512 << 20
INODE_FLOOR = 1000
MEMORY_FLOOR_BYTES = 256 << 20
MEMORY_PATIENCE_S = 5.0  # a spike is left to the kernel
CLOCK_SKEW_S = 5.0


class Shortage:
    def __init__(self, floor: int, patience_s: float = 0.0) -> None:
        self._floor = floor
        self._patience_s = patience_s
        self._low_since: float | None = None
        self._short = False

    def enough(self, total: int) -> int:
        """What ends a shortage."""
        return 2 * min(self._floor, int(total * SHORT_SHARE))

    def update(self, free: int, total: int, now: float) -> bool:
        if free >= self.enough(total) // (1 if self._short else 2):
            self._low_since = None
        elif self._low_since is None:
            self._low_since = now
        self._short = self._low_since is not None and now - self._low_since >= self._patience_s
        return self._short


class Pressure:
    """Gives the reason why a node should get no more tasks. A reason stays the same while it holds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._space = Shortage(DISK_FLOOR_BYTES)
        self._inodes = Shortage(INODE_FLOOR)
        self._memory = Shortage(MEMORY_FLOOR_BYTES, MEMORY_PATIENCE_S)

    def of_disk(self, disk: os.statvfs_result | OSError, now: float) -> str | None:
        if isinstance(disk, OSError):
            return f"its folder {self._folder} cannot be reached ({disk.strerror}); check the disk"
        name = f"the disk of {self._folder}"
        if disk.f_flag & os.ST_RDONLY:
            return f"{name} is read-only; check the kernel's log and mount it again"
        total = disk.f_blocks * disk.f_frsize
        if self._space.update(disk.f_bavail * disk.f_frsize, total, now):
            return f"{name} is nearly full; make room until {format_size(self._space.enough(total))} is free"
        if self._inodes.update(disk.f_favail, disk.f_files, now):
            return f"{name} is nearly out of inodes; delete small files"
        return None

    def of_memory(self, free: int, total: int, now: float) -> str | None:
        if not self._memory.update(free, total, now):
            return None
        enough = format_size(self._memory.enough(total))
        return f"it is nearly out of memory; it takes tasks again once {enough} is available"


class ClockOffset:
    """A delayed answer looks like skew, so of the last few readings the one nearest to zero counts."""

    def __init__(self) -> None:
        self._readings = deque[float](maxlen=3)

    def add(self, seconds: float | None) -> None:
        if seconds is None:
            self._readings.clear()
        else:
            self._readings.append(seconds)

    @property
    def seconds(self) -> float | None:
        return round(min(self._readings, key=abs), 3) if len(self._readings) > 1 else None


def clock_problem(offset: float | None) -> str | None:
    """Skew misdates tasks and files but breaks no promise. The wrong clock may be the leader's, too, so
    this is reported and keeps no work from the node.
    """
    if offset is None or not CLOCK_SKEW_S <= abs(offset) < float("inf"):
        return None
    side = "ahead of" if offset > 0 else "behind"
    return f"its clock is {format_duration(abs(offset))} {side} the coordinator's; run NTP on both"
