"""What both engines keep in a node's folder, and the checksummed form of it."""

import asyncio
import os
import shutil
import struct
import zlib
from contextlib import suppress
from pathlib import Path

from ...protocol.errors import RefusedError
from ...protocol.launch import Launch

VERSION = 1
DATABASE = "log.db"
EMBEDDED_MARK = "mark"
ETCD_MARK = "etcd.mark"
_STAMP = struct.Struct(">BQ")  # format version, record number
_CHECKSUM_BYTES = 4


class DamagedError(Exception):
    """The files no longer hold what was written."""


def folder_of(launch: Launch) -> Path:
    return Path(launch.folder) / "ledger"


def may_found(launch: Launch, checkpoint: int) -> bool:
    """Whether the node is told to found, and has no trace of having had a ledger."""
    marked = any((folder_of(launch) / mark).exists() for mark in (EMBEDDED_MARK, ETCD_MARK))
    return launch.founding is not None and checkpoint == 0 and not marked


def fresh_scratch(launch: Launch) -> Path:
    """An empty folder for snapshots on their way."""
    scratch = folder_of(launch) / "transfers"
    shutil.rmtree(scratch, ignore_errors=True)
    folder_of(launch).mkdir(mode=0o700, parents=True, exist_ok=True)
    scratch.mkdir(mode=0o700, exist_ok=True)
    return scratch


def remove_soon(path: Path) -> None:
    """Delete a file from the scratch folder, off the loop, since a large one takes a while."""

    def remove() -> None:
        with suppress(OSError):  # the next start clears what is left
            path.unlink()

    asyncio.get_running_loop().run_in_executor(None, remove)


def private(name: str, flags: int) -> int:
    """An opener for files that only their owner may read."""
    return os.open(name, flags, 0o600)


class Mark:
    """How far this node has seen its ledger get, in a few bytes of fixed length.

    It is overwritten in place and synced only when opened, so after a power cut it may be old or torn.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def read(self) -> tuple[int, memoryview] | None:
        with suppress(FileNotFoundError, DamagedError):
            return unstamped(self._path.read_bytes())
        return None

    def write(self, number: int, payload: bytes = b"") -> None:
        data = stamped(number, payload)
        if self._descriptor is not None:
            os.pwrite(self._descriptor, data, 0)
            return
        self._descriptor = private(str(self._path), os.O_WRONLY | os.O_CREAT)
        try:
            os.pwrite(self._descriptor, data, 0)
            os.ftruncate(self._descriptor, len(data))
            for path in (self._path, *self._path.parents[:2]):
                sync_path(path)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def stamped(number: int, payload: bytes) -> bytes:
    body = _STAMP.pack(VERSION, number) + payload
    return body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES)


def unstamped(stored: object) -> tuple[int, memoryview]:
    if not isinstance(stored, bytes) or len(stored) < _STAMP.size + _CHECKSUM_BYTES:
        raise DamagedError("a record is cut short")
    body = memoryview(stored)[:-_CHECKSUM_BYTES]
    if zlib.crc32(body) != int.from_bytes(stored[-_CHECKSUM_BYTES:]):
        raise DamagedError("a record fails its checksum")
    version, number = _STAMP.unpack_from(body)
    if version != VERSION:
        raise RefusedError(
            f"the ledger has format {version} and this covey reads {VERSION}; run the covey that wrote it"
        )
    return number, body[_STAMP.size :]
