"""The keeper's journal: one file of checksummed records, rewritten whenever it fills up.

The file is written out in zeros ahead of use. A sync then has no size to record, which makes it several
times faster, and running tasks can record their outcomes on a full disk.
"""

import logging
import os
import struct
import zlib
from collections.abc import Callable

import msgspec

from ...protocol.errors import ProtocolError
from .actions import Record

log = logging.getLogger(__name__)

_VERSION = 1
_MAGIC = b"\xc1CJ"
_HEADER = struct.Struct(">3sBII")  # magic, version, length, CRC-32 of version and body
_ROOM_BYTES = 1 << 20
_encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(list[Record])


def _pack(records: list[Record]) -> bytes:
    body = _encode(records)
    return _HEADER.pack(_MAGIC, _VERSION, len(body), zlib.crc32(body, _VERSION)) + body


def read(path: str) -> list[Record]:
    """All whole records. A torn or damaged one is skipped."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except FileNotFoundError:
        return []
    records: list[Record] = []
    at = 0
    while 0 <= (at := data.find(_MAGIC, at)) <= len(data) - _HEADER.size:
        _, version, length, checksum = _HEADER.unpack_from(data, at)
        body = data[at + _HEADER.size : at + _HEADER.size + length]
        if not body or zlib.crc32(body, version) != checksum:
            log.warning("dropped a torn or damaged record at byte %d of %s", at, path)
            at += 1
            continue
        if version != _VERSION:
            raise ProtocolError(f"{path} has format {version}; run the covey that wrote it, or a later one")
        records += _decoder.decode(body)
        at += _HEADER.size + length
    return records


def write_all(descriptor: int, data: bytes, at: int) -> None:
    """A short write is followed by another, which raises the reason."""
    written = os.pwrite(descriptor, data, at)
    while written < len(data):
        written += os.pwrite(descriptor, memoryview(data)[written:], at + written)


class Journal:
    def __init__(self, path: str, snapshot: Callable[[], list[Record]]) -> None:
        """`snapshot` gives records that say all that was stored so far, or is being stored."""
        self.trouble: str | None = None
        self._path = path
        self._snapshot = snapshot
        self._file: int | None = None
        self._end = self._size = 0
        self.rewrite()

    def store(self, records: list[Record], sync: bool) -> bool:
        data = _pack(records) if records else b""
        if self._file is None or self._end + len(data) > self._size:
            return self.rewrite()
        try:
            write_all(self._file, data, self._end)
            self._end += len(data)
            if sync:
                os.fdatasync(self._file)
        except OSError:
            return self.rewrite()  # After a failed sync, nothing in the old file can be relied on.
        return True

    def rewrite(self) -> bool:
        if self._file is not None:
            os.close(self._file)
            self._file = None
        data = _pack(self._snapshot())
        self._end, self._size = len(data), 2 * len(data) + _ROOM_BYTES
        draft = f"{self._path}.new"
        try:
            with open(draft, "wb", buffering=0) as file:
                write_all(file.fileno(), data.ljust(self._size, b"\0"), 0)
                os.fsync(file.fileno())
                os.rename(draft, self._path)
                _sync_folder(os.path.dirname(self._path))
                self._file = os.dup(file.fileno())
        except OSError as error:
            self.trouble = f"its keeper cannot write {self._path}: {error.strerror}"
            return False
        self.trouble = None
        return True


def _sync_folder(path: str) -> None:
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
