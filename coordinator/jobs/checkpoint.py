"""The job table's changes as checksummed rows, ready to be stored."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeGuard, TypeVar

import msgspec

from .state import State, Unsaved

T = TypeVar("T")
K = TypeVar("K", int, str)
Value = int | float | str | bytes | None
# The columns of each table. The last is the checksummed record.
WIDTHS = {
    "head": 2,
    "jobs": 5,
    "specs": 5,
    "items": 3,
    "blocks": 4,
    "environments": 2,
    "events": 3,
    "grants": 2,
    "nodes": 2,
}

_encode = msgspec.msgpack.Encoder().encode


class DamagedError(Exception):
    """Stored state does not read back as it was written."""


def pack(value: object) -> bytes:
    body = _encode(value)
    return zlib.crc32(body).to_bytes(4) + body


def is_intact(data: object) -> TypeGuard[bytes]:
    return isinstance(data, bytes) and zlib.crc32(memoryview(data)[4:]).to_bytes(4) == data[:4]


def unpack(data: object, decoder: msgspec.msgpack.Decoder[T]) -> T:
    if not is_intact(data):
        raise DamagedError("a record fails its checksum")
    return decoder.decode(memoryview(data)[4:])


@dataclass(slots=True)
class Checkpoint:
    summary: bytes
    last_event: int
    census: tuple[int, int, int]  # unsettled jobs, grants and nodes, so that a missing row is noticed
    rows: dict[str, list[Value]]  # one after another, as a statement takes them
    deleted: dict[str, list[int | str]]
    blocks_of: dict[int, int] = field(default_factory=dict[int, int])
    index: int = 0  # known once the entry that it was cut after has committed


def cut(state: State) -> Checkpoint:
    """Take everything that has changed. The work is in proportion to that, not to the table."""
    unsaved, state.unsaved = state.unsaved, Unsaved(state.summary.last_grant)
    rows: dict[str, list[Value]] = {table: [] for table in WIDTHS}
    jobs, specs, blocks, events = rows["jobs"], rows["specs"], rows["blocks"], rows["events"]
    blocks_of: dict[int, int] = {}
    for job_id, job in unsaved.jobs.items():
        progress, spec = job.progress, job.spec
        blocks_of[job_id] = progress.blocks
        settled = None if job_id in state.jobs else progress.ended
        jobs += job_id, settled, progress.user, progress.name, pack(progress)
        for block in job.fresh:
            blocks += job_id, block.number, block.first, pack(block)
        if job_id in unsaved.specs:
            if spec.items:
                for number, lines in enumerate(spec.items):
                    rows["items"] += job_id, number, pack(lines)
                spec = msgspec.structs.replace(spec, items=())
            specs += job_id, progress.user, spec.token, progress.environment, pack(spec)
    for event in state.events:
        events += event.number, event.job, pack(event)
    for digest, sealed in unsaved.environments.items():
        rows["environments"] += digest, pack(sealed)
    deleted = {
        "grants": _sort_out(unsaved.grants, state.grants, rows["grants"]),
        "nodes": _sort_out(unsaved.nodes, state.nodes, rows["nodes"]),
    }
    census = len(state.jobs), len(state.grants), len(state.nodes)
    return Checkpoint(pack(state.summary), state.summary.last_event, census, rows, deleted, blocks_of)


def _sort_out(changed: set[K], records: Mapping[K, object], rows: list[Value]) -> list[int | str]:
    """Add a row for each record that still exists, and give the ids of the others."""
    gone: list[int | str] = []
    for id in sorted(changed):
        if (record := records.get(id)) is None:
            gone.append(id)
        else:
            rows += id, pack(record)
    return gone


def release(state: State, checkpoint: Checkpoint) -> None:
    """Drop from memory what the history now holds."""
    del state.events[: len(state.events) - (state.summary.last_event - checkpoint.last_event)]
    for job_id, blocks in checkpoint.blocks_of.items():
        job = state.jobs.get(job_id) or state.retired[job_id]
        del job.fresh[: len(job.fresh) - (job.progress.blocks - blocks)]
        if job_id in state.retired and job_id not in state.unsaved.jobs:
            del state.retired[job_id]
            state.tokens.pop((job.progress.user, job.spec.token), None)
