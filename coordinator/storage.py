"""The job table's file, worked on by one thread so that the event loop never waits for the disk."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from .jobs.checkpoint import DamagedError
from .jobs.history import History
from .jobs.store import Store, connect

T = TypeVar("T")
FILE_NAME = "jobs.sqlite"

log = logging.getLogger(__name__)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def install(source: Path | None, path: Path) -> None:
    """Put `source`, or nothing, in the place of a closed file."""
    # The old log goes first, since SQLite would apply it to whatever file it finds.
    for suffix in "-wal", "-shm":
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    sync(path.parent)
    if source:
        sync(source)
        source.replace(path)
    else:
        path.unlink(missing_ok=True)
    sync(path.parent)


def move(path: Path, target: Path) -> None:
    """Rename a closed file, if it exists, together with its log."""
    install(None, target)
    for suffix in "-wal", "":
        if (part := Path(f"{path}{suffix}")).exists():
            part.replace(f"{target}{suffix}")
    install(None, path)


def set_aside(path: Path, error: Exception) -> None:
    log.error("%s is damaged (%s); it is set aside, and the other voters will supply a new one", path, error)
    move(path, Path(f"{path}.damaged"))


class Storage:
    def __init__(self, folder: Path, cluster_id: str) -> None:
        self.path = folder / FILE_NAME
        self._cluster_id = cluster_id
        self._thread = ThreadPoolExecutor(1, "store")
        try:
            self._open()
        except DamagedError as error:
            set_aside(self.path, error)
            self._open()

    def _open(self) -> None:
        self.store = Store(connect(self.path), self._cluster_id)
        try:
            self.index = head.index if (head := self.store.head()) else 0
        except DamagedError:
            self.store.database.close()
            raise
        self.history = History(connect(self.path))  # the event loop's own connection

    async def call(self, work: Callable[[Store], T]) -> T:
        """A full or failing disk raises OSError."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: work(self.store))
        except sqlite3.OperationalError as error:
            raise OSError(str(error)) from error

    async def replace(self, source: Path | None) -> None:
        """Nothing may read the history meanwhile."""

        def swap(store: Store) -> None:
            self.history.database.close()
            store.database.close()
            try:
                install(source, self.path)
            finally:
                self._open()

        await self.call(swap)
