"""A voter's ledger on disk: checksummed records in SQLite, one row and one sync for each write.

SQLite drops a torn tail from its write-ahead log, but it treats damage in the middle of that log in the same
way, and would silently forget acknowledged writes. So a small second file, the mark, holds the number of the
last record that was synced. It is also the evidence that this ledger has been started.
"""

import logging
import os
import sqlite3
from collections import deque
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from .files import DATABASE, EMBEDDED_MARK, DamagedError, Mark, stamped, sync_path, unstamped
from .records import Entry, Record

_SETUP = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA page_size = 1024;  -- most writes are small, and a sync of one block is quicker
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = OFF;
    PRAGMA cache_size = -512;
    PRAGMA wal_autocheckpoint = 512;
    PRAGMA journal_size_limit = 8388608;
    CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY, body BLOB NOT NULL);
    DELETE FROM records WHERE number < 0;  -- changes nothing, but fails if the file cannot be changed
"""
_INSERT = "INSERT OR REPLACE INTO records VALUES (?, ?)"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode
_logger = logging.getLogger(__name__)


class Store:
    """Blocking, and for one thread at a time. A disk that fails raises OSError."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / DATABASE
        self._database: sqlite3.Connection | None = None
        self._mark = Mark(folder / EMBEDDED_MARK)
        self._number: int = 0
        self._rows: deque[int] = deque()  # the last index of each stored record, oldest first

    def load(self) -> Record | None:
        """Open the ledger and give all of it, or None if it is empty. A damaged one is set aside."""
        try:
            return self.read()
        except DamagedError as error:
            _logger.error("the ledger in %s is damaged (%s), and is set aside", self._folder, error)
            self._set_aside()
            return self.read()

    def read(self) -> Record | None:
        self.close()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._number = 0
        self._rows.clear()
        with _translated(self._path):
            self._database = sqlite3.connect(
                self._path, isolation_level=None, check_same_thread=False, timeout=0
            )
            self._database.executescript(_SETUP)
            if (verdict := self._database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise DamagedError(" ".join(verdict.split()))
            saved: Record | None = None
            for number, body in self._database.execute("SELECT number, body FROM records ORDER BY number"):
                if saved and number != self._number + 1:
                    raise DamagedError(f"record {self._number + 1} is missing")
                saved = merge(saved, record := _open_record(number, body))
                self._number = number
                self._rows.append(record.last)
        if (mark := self._mark.read()) and self._number < mark[0]:
            raise DamagedError(f"the records after {self._number} are missing")
        if saved is None:
            return None
        if saved.first != saved.base.index + 1:
            raise DamagedError(f"the entries before {saved.first} are missing")
        self._mark.write(self._number)
        return saved

    def is_light(self, record: Record) -> bool:
        """Whether writing it is one small insertion."""
        small = len(record.entries) <= 256 and sum(len(entry.data) for entry in record.entries) <= 64 << 10
        return small and not self._obsolete(record)

    def write(self, record: Record) -> None:
        if (database := self._database) is None:
            raise RuntimeError("the store is not open")
        number, obsolete = self._number + 1, self._obsolete(record)
        row = (number, stamped(number, _encode(record)))
        with _translated(self._path):
            if obsolete:
                with database:
                    database.execute("BEGIN")
                    oldest_kept = number - len(self._rows) + obsolete
                    database.execute("DELETE FROM records WHERE number < ?", (oldest_kept,))
                    database.execute(_INSERT, row)
            else:
                database.execute(_INSERT, row)
        self._number = number
        for _ in range(obsolete):
            self._rows.popleft()
        self._rows.append(record.last)
        self._mark.write(self._number)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
        self._database = None
        self._mark.close()

    def _obsolete(self, record: Record) -> int:
        """How many of the oldest records hold nothing that is needed after this one."""
        base = record.base.index
        if record.first <= base + 1:
            return len(self._rows)
        return next((count for count, last in enumerate(self._rows) if last > base), len(self._rows))

    def _set_aside(self) -> None:
        """Keep the latest damaged ledger for a post-mortem."""
        self.close()
        (self._folder / EMBEDDED_MARK).touch(0o600)
        for suffix in ("", "-wal"):
            aside = self._folder / f"damaged.db{suffix}"
            aside.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                (self._folder / f"{DATABASE}{suffix}").rename(aside)
        sync_path(self._folder)
        self._number = 0
        self._mark.write(self._number)


def merge(saved: Record | None, record: Record) -> Record:
    """The ledger after one more write. It takes over `saved`."""
    first, entries = record.first, list[Entry]()
    if saved and saved.first <= record.first <= saved.last + 1:
        first, entries = saved.first, saved.entries
        del entries[record.first - first :]
    entries += record.entries
    compacted = max(record.base.index + 1 - first, 0)
    del entries[:compacted]
    return Record(record.promise, record.base, first + compacted, entries)


def _open_record(number: int, stored: object) -> Record:
    stamp, payload = unstamped(stored)
    if stamp != number:
        raise DamagedError(f"record {stamp} stands in the place of {number}")
    return _decode(payload)


@contextmanager
def _translated(path: Path) -> Generator[None]:
    try:
        yield
    except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema
        raise DamagedError("its schema is unreadable") from error
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            raise OSError("another process has the ledger open") from error
        # SQLite calls a file read-only whose header is damaged in one place.
        damaged = code in _DAMAGE or (code == sqlite3.SQLITE_READONLY and os.access(path, os.W_OK))
        raise (DamagedError if damaged else OSError)(str(error)) from error
