"""The job table on disk: one SQLite file that is its checkpoint, its history and its snapshot."""

import json
import sqlite3
from collections.abc import Generator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import cast

import msgspec

from ...protocol.errors import ProtocolError
from .checkpoint import WIDTHS, Checkpoint, DamagedError, Value, pack, unpack
from .history import History
from .records import Grant, Job, Node
from .state import Summary
from .table import Table

FORMAT = 1
HISTORY_JOBS = 100_000
HISTORY_BYTES = 256 << 20
HISTORY_JOBS_MIN = 100  # kept whatever their size
HISTORY_EVENTS = 100_000
# One statement for many rows: each statement has to win the interpreter's lock from the event loop again.
_ROWS_A_STATEMENT = 1024

_SCHEMA = f"""
BEGIN;
CREATE TABLE head (id INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE jobs (id INTEGER PRIMARY KEY, settled REAL, user TEXT, name TEXT, data BLOB);
CREATE INDEX unsettled ON jobs (id) WHERE settled IS NULL;
CREATE INDEX ended ON jobs (settled, user) WHERE settled IS NOT NULL;
CREATE TABLE specs (id INTEGER PRIMARY KEY, user TEXT, token TEXT, environment BLOB, data BLOB);
CREATE INDEX tokens ON specs (token);
CREATE TABLE items (id INTEGER, number INTEGER, data BLOB, UNIQUE (id, number));
CREATE TABLE blocks (id INTEGER, number INTEGER, first INTEGER, data BLOB, UNIQUE (id, number));
CREATE INDEX positions ON blocks (id, first);
CREATE TABLE environments (digest BLOB PRIMARY KEY, data BLOB);
CREATE TABLE events (number INTEGER PRIMARY KEY, job INTEGER, data BLOB);
CREATE TABLE grants (id INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE nodes (id TEXT PRIMARY KEY, data BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Head(msgspec.Struct):
    index: int
    cluster_id: str
    summary: bytes
    census: tuple[int, int, int]


_head = msgspec.msgpack.Decoder(Head)
_summary = msgspec.msgpack.Decoder(Summary)
_grant = msgspec.msgpack.Decoder(Grant)
_node = msgspec.msgpack.Decoder(Node)


def as_damage(error: Exception) -> DamagedError | None:
    """Tell a file that SQLite cannot read from a disk that is full or failing."""
    if isinstance(error, UnicodeDecodeError):  # SQLite's message quotes a damaged schema
        return DamagedError("its schema is unreadable")
    if isinstance(error, sqlite3.DatabaseError):
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return DamagedError(str(error))
    return error if isinstance(error, DamagedError) else None


@contextmanager
def noticing_damage() -> Generator[None]:
    try:
        yield
    except (UnicodeDecodeError, sqlite3.DatabaseError) as error:
        raise as_damage(error) or error from None


def connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        with noticing_damage():
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise ProtocolError(f"{path} has format {version}, from a later covey; upgrade this node")
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            database.execute(f"PRAGMA journal_size_limit = {16 << 20}")
            if not version:
                database.executescript(_SCHEMA)
    except BaseException:
        database.close()
        raise
    return database


class Store:
    """Blocking, and for one thread at a time."""

    def __init__(self, database: sqlite3.Connection, cluster_id: str) -> None:
        self.database = database
        self.cluster_id = cluster_id
        self._unpruned = HISTORY_BYTES

    def head(self) -> Head | None:
        with noticing_damage():
            row = self.database.execute("SELECT data FROM head").fetchone()
        return unpack(row[0], _head) if row else None

    def load(self) -> tuple[Table, int]:
        """The table at the last checkpoint, and that checkpoint's index."""
        if (head := self.head()) is None:
            return Table(Summary()), 0
        table, history = Table(unpack(head.summary, _summary)), History(self.database)
        with noticing_damage():
            for spec, progress in history.unsettled():
                known = progress.environment in table.environments
                table.admit(Job(spec, progress), None if known else history.environment(progress.environment))
            nodes = [
                unpack(data, _node) for (data,) in self.database.execute("SELECT data FROM nodes ORDER BY id")
            ]
            grants = [unpack(data, _grant) for (data,) in self.database.execute("SELECT data FROM grants")]
        if (len(table.jobs), len(grants), len(nodes)) != head.census:
            raise DamagedError("records are missing")
        table.nodes = {node.info.id: node for node in nodes}
        for grant in grants:
            table.hold_grant(grant)
        return table, head.index

    def save(self, checkpoint: Checkpoint) -> None:
        head = Head(checkpoint.index, self.cluster_id, checkpoint.summary, checkpoint.census)
        with noticing_damage(), self.database:
            self.database.execute("BEGIN")
            self._insert("head", [0, pack(head)])
            for table, rows in checkpoint.rows.items():
                self._insert(table, rows)
            for table, ids in checkpoint.deleted.items():
                self._delete(table, ids)
            self.database.execute(
                "DELETE FROM events WHERE number <= ?", (checkpoint.last_event - HISTORY_EVENTS,)
            )
            self._prune(checkpoint)

    def _insert(self, table: str, values: list[Value]) -> None:
        at, width = 0, WIDTHS[table]
        while at < len(values):
            # Powers of two, so that the few statements stay prepared.
            count = min(_ROWS_A_STATEMENT, 1 << ((len(values) - at) // width).bit_length() - 1)
            blanks = ",".join([f"({','.join('?' * width)})"] * count)
            self.database.execute(f"REPLACE INTO {table} VALUES {blanks}", values[at : at + count * width])
            at += count * width

    def _delete(self, table: str, ids: list[int | str]) -> None:
        if ids:
            self.database.execute(
                f"DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))", (json.dumps(ids),)
            )

    def _prune(self, checkpoint: Checkpoint) -> None:
        """Drop the jobs that ended first. Counting is slow, so it waits for a twentieth of a limit."""
        self._unpruned += len(checkpoint.rows["specs"]) // WIDTHS["specs"] * (HISTORY_BYTES // HISTORY_JOBS)
        for table, values in checkpoint.rows.items():
            self._unpruned += sum(map(len, cast(list[bytes], values[WIDTHS[table] - 1 :: WIDTHS[table]])))
        if self._unpruned < HISTORY_BYTES // 20:
            return
        self._unpruned = 0
        count, size = self.database.execute(
            """SELECT (SELECT count(*) FROM jobs WHERE settled IS NOT NULL),
                page_size * (page_count - freelist_count)
            FROM pragma_page_size, pragma_page_count, pragma_freelist_count"""
        ).fetchone()
        if count <= HISTORY_JOBS and size <= HISTORY_BYTES:
            return
        (doomed,) = self.database.execute(
            """SELECT json_group_array(id) FROM (
                SELECT id, row_number() OVER newest AS rank, sum(bytes) OVER newest AS total FROM (
                    SELECT id, settled, length(jobs.data) + length(specs.data)
                        + (SELECT total(length(data)) FROM blocks WHERE blocks.id = jobs.id)
                        + (SELECT total(length(data)) FROM items WHERE items.id = jobs.id)
                        + (SELECT length(data) FROM environments WHERE digest = environment) / uses AS bytes
                    FROM jobs JOIN specs USING (id)
                    JOIN (SELECT environment, count(*) AS uses FROM specs GROUP BY environment)
                        USING (environment)
                    WHERE settled IS NOT NULL)
                WINDOW newest AS (ORDER BY settled DESC, id DESC))
            WHERE rank > ? OR (total > ? AND rank > ?)""",
            (HISTORY_JOBS, HISTORY_BYTES, HISTORY_JOBS_MIN),
        ).fetchone()
        ids: list[int | str] = json.loads(doomed)
        for table in "jobs", "specs", "items", "blocks":
            self._delete(table, ids)
        if ids:
            self.database.execute(
                "DELETE FROM environments WHERE digest NOT IN (SELECT environment FROM specs)"
            )

    def export(self, path: Path) -> int:
        """Copy the last checkpoint to a new file, and give its index."""
        path.touch(0o600)
        with noticing_damage(), closing(sqlite3.connect(path)) as copy:
            self.database.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
        return head.index if (head := self.head()) else 0
