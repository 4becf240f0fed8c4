"""One job's kept output on this node: a header, then checksummed records. A cursor is a byte position."""

import contextlib
import os
import struct
import zlib
from typing import NamedTuple

from ...protocol.streams import Read
from . import processes
from .journal import write_all

GAP = 4  # added to a record's streams: its data says why output is missing from here on

_VERSION = 1
_MAGIC = b"\xc1COL"
_HEADER = struct.Struct(">4sBQ256s")  # magic, version, floor, owner; then its CRC-32
_START = _HEADER.size + 4
_FRAME = struct.Struct(">4sI")  # magic, CRC-32 of the label and the data
_LABEL = struct.Struct(">IIIB")  # length, task, attempt, stream
_OVERHEAD = _FRAME.size + _LABEL.size
_RECORD_BYTES = 256 << 10
_BLOCK_BYTES = 2 * (_RECORD_BYTES + _OVERHEAD)


class Block(NamedTuple):
    pieces: list[tuple[int, int, bytes]]
    cursor: int
    missing: str | None  # why something that the reader asked for is not among them


class LogFile:
    def __init__(self, descriptor: int, owner: str, floor: int, end: int) -> None:
        self.owner = owner
        self.floor = floor  # what lay below this cursor has been dropped
        self.end = end
        self._file = descriptor

    @classmethod
    def create(cls, path: str, owner: str) -> "LogFile":
        log = cls(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600), owner, 0, 0)
        try:
            log._write_header()
        except OSError:
            log.close()
            os.unlink(path)
            raise
        return log

    @classmethod
    def open(cls, path: str) -> "LogFile | None":
        """None if there is no such file, or its header is damaged or of another version."""
        try:
            with open(path, "r+b", buffering=0) as file:
                header = file.read(_START)
                if len(header) < _START or zlib.crc32(header[:-4]) != int.from_bytes(header[-4:]):
                    return None
                _, version, floor, owner = _HEADER.unpack_from(header)
                if version != _VERSION:
                    return None
                end = max(os.fstat(file.fileno()).st_size - _START, floor)
                return cls(os.dup(file.fileno()), owner.rstrip(b"\0").decode(errors="replace"), floor, end)
        except FileNotFoundError:
            return None

    def close(self) -> None:
        os.close(self._file)

    def append(self, task: int, attempt: int, stream: int, data: bytes) -> None:
        """All or nothing."""
        parts: list[bytes] = []
        for at in range(0, len(data), _RECORD_BYTES):
            part = data[at : at + _RECORD_BYTES]
            label = _LABEL.pack(len(part), task, attempt, stream)
            parts += _FRAME.pack(_MAGIC, zlib.crc32(part, zlib.crc32(label))), label, part
        records = b"".join(parts)
        try:
            write_all(self._file, records, _START + self.end)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, _START + self.end)
            raise
        self.end += len(records)

    def drop_before(self, cursor: int) -> None:
        """Free the space, and keep the cursors, so that a reader learns what it has missed."""
        self.floor = cursor
        self._write_header()
        if cursor == self.end:
            os.ftruncate(self._file, _START)
        else:
            processes.punch_hole(self._file, _START, cursor)

    def read(self, request: Read, cursor: int, until: int) -> Block:
        """Some of what lies between two cursors. Always advances."""
        block = os.pread(self._file, min(until - cursor, _BLOCK_BYTES), _START + cursor)
        pieces: list[tuple[int, int, bytes]] = []
        missing, at, view = None, 0, memoryview(block)
        while len(block) - at > _OVERHEAD:
            magic, checksum = _FRAME.unpack_from(block, at)
            length, task, attempt, stream = _LABEL.unpack_from(block, at + _FRAME.size)
            end = at + _OVERHEAD + length
            if magic != _MAGIC or end > len(block) or zlib.crc32(view[at + _FRAME.size : end]) != checksum:
                break
            if (
                stream & request.streams
                and request.task in (None, task)
                and request.attempt in (None, attempt)
            ):
                if stream & GAP:
                    missing = block[at + _OVERHEAD : end].decode(errors="replace")
                else:
                    pieces.append((task, stream, block[at + _OVERHEAD : end]))
            at = end
        if at:
            return Block(pieces, cursor + at, missing)
        following = block.find(_MAGIC, 1)
        after = cursor + following if following > 0 else min(until, cursor + _BLOCK_BYTES - len(_MAGIC))
        return Block([], after, "some of this output was damaged on its node, by a crash or by the disk")

    def _write_header(self) -> None:
        header = _HEADER.pack(_MAGIC, _VERSION, self.floor, self.owner.encode())
        write_all(self._file, header + zlib.crc32(header).to_bytes(4), 0)
