"""Finding damage anywhere in the stored job table, and cutting it out of the history."""

import json
import sqlite3
from collections.abc import Iterator

from .checkpoint import DamagedError, is_intact
from .store import noticing_damage

_TABLES = ("head", "jobs", "specs", "items", "blocks", "environments", "events", "grants", "nodes")
_OF_A_JOB = ("jobs", "specs", "items", "blocks")
_SMALL = "typeof(data) = 'blob' AND length(data) BETWEEN 1 AND 8192"
_PAGE_ROWS = 512


def verify(database: sqlite3.Connection) -> None:
    """Read everything. Raises `DamagedError`."""
    with noticing_damage():
        if (verdict := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise DamagedError(" ".join(verdict.split()))
        for table in _TABLES:
            for _ in _damaged_rows(database, table):
                raise DamagedError(f"a record of its {table} fails its checksum")


def salvage(database: sqlite3.Connection) -> int:
    """Drop damaged events, and finished jobs with a damaged part. Gives the number of those jobs."""
    with noticing_damage(), database:
        database.execute("BEGIN")
        database.execute("REINDEX")
        damaged = {table: json.dumps(list(_damaged_rows(database, table))) for table in _TABLES}
        listed = "IN (SELECT value FROM json_each(?))"
        owners = [f"SELECT id FROM {table} WHERE rowid {listed}" for table in _OF_A_JOB]
        owners.append(
            f"SELECT id FROM specs JOIN environments e ON digest = environment WHERE e.rowid {listed}"
        )
        doomed = database.execute(
            f"SELECT id FROM jobs WHERE settled IS NOT NULL AND id IN ({' UNION '.join(owners)})",
            [damaged[table] for table in (*_OF_A_JOB, "environments")],
        ).fetchall()
        for table in _OF_A_JOB:
            database.executemany(f"DELETE FROM {table} WHERE id = ?", doomed)
        for table in "environments", "events":  # loading notices an environment that is still needed
            database.execute(f"DELETE FROM {table} WHERE rowid {listed}", [damaged[table]])
    return len(doomed)


def _damaged_rows(database: sqlite3.Connection, table: str) -> Iterator[int]:
    # Small rows come a page to a result row: each result has to win the interpreter's lock again.
    page = f"""SELECT group_concat(row), group_concat(hex(data)), max(row) FROM (
        SELECT rowid AS row, data FROM {table} WHERE rowid > ? AND {_SMALL}
        ORDER BY rowid LIMIT {_PAGE_ROWS})"""
    rows, texts, last = database.execute(page, (-1,)).fetchone()
    while last is not None:
        for row, text in zip(rows.split(","), texts.split(","), strict=True):
            if not is_intact(bytes.fromhex(text)):
                yield int(row)
        rows, texts, last = database.execute(page, (last,)).fetchone()
    for row, data in database.execute(f"SELECT rowid, CAST(data AS BLOB) FROM {table} WHERE NOT ({_SMALL})"):
        if not is_intact(data):
            yield row
