"""The job table's changes as checksummed rows, ready to be stored."""

import zlib
from dataclasses import dataclass, field
from typing import TypeGuard, TypeVar

import msgspec

from .state import State, Unsaved

T = TypeVar("T")
Row = tuple[int | float | str | bytes | None, ...]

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
    rows: dict[str, list[Row]]
    deleted: dict[str, list[int | str]]
    blocks_of: dict[int, int] = field(default_factory=dict[int, int])
    index: int = 0  # known once the entry that it was cut after has committed


def cut(state: State) -> Checkpoint:
    """Take everything that has changed. The work is in proportion to that, not to the table."""
    unsaved, state.unsaved = state.unsaved, Unsaved()
    rows: dict[str, list[Row]] = {"jobs": [], "specs": [], "items": [], "blocks": []}
    blocks_of: dict[int, int] = {}
    for job_id, job in unsaved.jobs.items():
        progress, spec = job.progress, job.spec
        blocks_of[job_id] = progress.blocks
        settled = None if job_id in state.jobs else progress.ended
        rows["jobs"].append((job_id, settled, progress.user, progress.name, pack(progress)))
        rows["blocks"] += [(job_id, block.number, block.first, pack(block)) for block in job.fresh]
        if job_id in unsaved.specs:
            if spec.items:
                rows["items"] += [(job_id, number, pack(lines)) for number, lines in enumerate(spec.items)]
                spec = msgspec.structs.replace(spec, items=())
            rows["specs"].append((job_id, progress.user, spec.token, progress.environment, pack(spec)))
    rows["environments"] = [(digest, pack(sealed)) for digest, sealed in unsaved.environments.items()]
    rows["events"] = [(event.number, event.job, pack(event)) for event in state.events]
    rows["grants"] = [(id, pack(state.grants[id])) for id in unsaved.grants if id in state.grants]
    rows["nodes"] = [(id, pack(state.nodes[id])) for id in unsaved.nodes if id in state.nodes]
    deleted: dict[str, list[int | str]] = {
        "grants": [id for id in unsaved.grants if id not in state.grants],
        "nodes": [id for id in unsaved.nodes if id not in state.nodes],
    }
    census = len(state.jobs), len(state.grants), len(state.nodes)
    return Checkpoint(pack(state.summary), state.summary.last_event, census, rows, deleted, blocks_of)


def release(state: State, checkpoint: Checkpoint) -> None:
    """Drop from memory what the history now holds."""
    state.events = [event for event in state.events if event.number > checkpoint.last_event]
    for job_id, blocks in checkpoint.blocks_of.items():
        job = state.jobs.get(job_id) or state.retired[job_id]
        job.fresh = [block for block in job.fresh if block.number >= blocks]
        if job_id in state.retired and job_id not in state.unsaved.jobs:
            del state.retired[job_id]
            state.tokens.pop((job.progress.user, job.spec.token), None)
