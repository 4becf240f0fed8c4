"""Reading the stored job table. Each query touches a page of rows at most, or one index."""

import json
import sqlite3
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from ...protocol.job import JobSpec
from ...protocol.views import Event
from .checkpoint import DamagedError, unpack
from .records import BLOCK_TASKS, Block, Progress

T = TypeVar("T")

_progress = msgspec.msgpack.Decoder(Progress)
_spec = msgspec.msgpack.Decoder(JobSpec)
_block = msgspec.msgpack.Decoder(Block)
_event = msgspec.msgpack.Decoder(Event)
_bytes = msgspec.msgpack.Decoder(bytes)


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def _all(self, decoder: msgspec.msgpack.Decoder[T], query: str, *values: object) -> list[T]:
        return [unpack(data, decoder) for (data,) in self.database.execute(query, values).fetchall()]

    def unsettled(self) -> Iterator[tuple[JobSpec, Progress]]:
        with_items = {id for (id,) in self.database.execute("SELECT DISTINCT id FROM items")}
        rows = self.database.execute(
            "SELECT specs.data, jobs.data FROM jobs JOIN specs USING (id) WHERE settled IS NULL ORDER BY id"
        )
        for spec_data, progress_data in rows:
            spec, progress = unpack(spec_data, _spec), unpack(progress_data, _progress)
            yield self.with_items(spec, progress.id) if progress.id in with_items else spec, progress

    def progress(self, jobs: list[int]) -> list[Progress]:
        query = "SELECT data FROM jobs WHERE id IN (SELECT value FROM json_each(?))"
        return self._all(_progress, query, json.dumps(jobs))

    def specs(self, jobs: list[int]) -> dict[int, JobSpec]:
        """Without their --each lines."""
        query = "SELECT id, data FROM specs WHERE id IN (SELECT value FROM json_each(?))"
        return {id: unpack(data, _spec) for id, data in self.database.execute(query, (json.dumps(jobs),))}

    def with_items(self, spec: JobSpec, job: int) -> JobSpec:
        return msgspec.structs.replace(spec, items=self.items(job, 0, 1 << 31))

    def items(self, job: int, first_block: int, last_block: int) -> tuple[bytes, ...]:
        query = "SELECT data FROM items WHERE id = ? AND number BETWEEN ? AND ? ORDER BY number"
        return tuple(self._all(_bytes, query, job, first_block, last_block))

    def environment(self, digest: bytes) -> bytes:
        if not (found := self._all(_bytes, "SELECT data FROM environments WHERE digest = ?", digest)):
            raise DamagedError("an environment is missing")
        return found[0]

    def any_environments(self) -> list[bytes]:
        return self._all(_bytes, "SELECT data FROM environments LIMIT 1")

    def tokens(self, user: str, tokens: list[str]) -> dict[str, int]:
        query = f"SELECT token, id FROM specs WHERE user = ? AND token IN ({','.join('?' * len(tokens))})"
        return dict(self.database.execute(query, (user, *tokens)).fetchall())

    def settled(
        self, after: int, newest: bool, user: str | None, name: str | None, limit: int
    ) -> list[Progress]:
        return self._all(
            _progress,
            f"""SELECT data FROM jobs WHERE id {"<" if newest else ">"} ?1 AND settled IS NOT NULL
                AND (?2 IS NULL OR user = ?2) AND (?3 IS NULL OR name = ?3)
                ORDER BY id {"DESC" if newest else "ASC"} LIMIT ?4""",
            after,
            user,
            name,
            limit,
        )

    def ended_last(self, user: str | None, since: float, limit: int) -> list[Progress]:
        return self._all(
            _progress,
            """SELECT data FROM jobs WHERE id IN (SELECT id FROM jobs
                WHERE settled >= ?1 AND (?2 IS NULL OR user = ?2) ORDER BY settled DESC LIMIT ?3)""",
            since,
            user,
            limit,
        )

    def blocks_at(self, job: int, start: int, stop: int) -> list[Block]:
        query = "SELECT data FROM blocks INDEXED BY positions WHERE id = ? AND first > ? AND first < ?"
        return self._all(_block, query, job, start - BLOCK_TASKS, stop)

    def blocks_from(self, job: int, number: int) -> Iterator[Block]:
        query = "SELECT data FROM blocks WHERE id = ? AND number >= ? ORDER BY number LIMIT 64"
        while blocks := self._all(_block, query, job, number):
            yield from blocks
            number = blocks[-1].number + 1

    def events(self, after: int | None, job: int | None, limit: int) -> list[Event]:
        order = "DESC" if after is None else "ASC"
        query = f"""SELECT data FROM events WHERE number > ?1 AND (?2 IS NULL OR job = ?2)
            ORDER BY number {order} LIMIT ?3"""
        return self._all(_event, query, after or 0, job, limit)
