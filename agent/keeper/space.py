"""How much output a node keeps."""

import contextlib
import os
from typing import NamedTuple

from msgspec import Struct


class Bounds(Struct, frozen=True):
    task_bytes: int = 4 << 30
    job_bytes: int = 16 << 30
    node_bytes: int = 64 << 30  # or half of the file system
    node_files: int = 200_000
    free_bytes: int = 4 << 30  # left to others; or a tenth of the file system
    # On a disk that others have filled, this much is still kept of each task, and in all.
    task_bytes_min: int = 1 << 20
    node_bytes_min: int = 256 << 20
    # For an attached job: how far its reader may lag, what it may read again, and how long it may be away.
    lag_bytes: int = 4 << 20
    reread_bytes: int = 64 << 20
    absence_s: float = 60.0


class Stored(NamedTuple):
    modified: float
    key: str
    size: int


class Space:
    """An estimate of what the logs take, which each `survey` corrects."""

    def __init__(self, folder: str, bounds: Bounds) -> None:
        self.used = 0
        self.files = 0
        self._folder = folder
        self._bounds = bounds

    def allowance(self) -> int:
        """The most that all logs may take now."""
        bounds, disk = self._bounds, os.statvfs(self._folder)
        size, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        fits = min(size // 2, self.used + free - min(bounds.free_bytes, size // 10))
        return min(bounds.node_bytes, max(fits, min(bounds.node_bytes_min, (self.used + free) // 2)))

    def survey(self) -> list[Stored]:
        """All logs, oldest first. It takes a while, so call it off the event loop."""
        found: list[Stored] = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    found.append(Stored(status.st_mtime, entry.name, status.st_blocks * 512))
        return sorted(found)
