"""The ledger's entries. A command is a decision that the leader has checked, so applying it cannot fail."""

from typing import Literal

import msgspec
from msgspec import Struct

from ...protocol.errors import ProtocolError
from ...protocol.job import Allocation, JobSpec, Outcome
from .records import Cluster, Node

FORMAT = 1


class _Command(Struct, array_like=True, frozen=True, gc=False):
    pass


class SetCluster(_Command, tag=1, frozen=True):
    cluster: Cluster


class SetNode(_Command, tag=2, frozen=True):
    node: Node


class DropNode(_Command, tag=3, frozen=True):
    """The node holds no grant."""

    node: str


class Note(_Command, tag=4, frozen=True):
    kind: str
    text: str
    node: str | None = None  # a name


class Add(_Command, tag=5, frozen=True):
    job: int
    key: str
    user: str
    spec: JobSpec  # with its environment taken out
    digest: bytes
    environment: bytes | None  # sealed; None if an unsettled job has the same
    targets: tuple[str, ...]
    waiting_for: tuple[int, ...]


class Revive(_Command, tag=6, frozen=True):
    """Brings a settled job back from the leader's history, which other voters may have pruned."""

    spec: JobSpec
    progress: bytes
    environment: bytes


class Assign(_Command, tag=7, frozen=True):
    grant: int
    node: str
    allocation: Allocation
    runs: list[tuple[int, int, int]]  # job, first position, count; of its first run of queued cells


class Open(_Command, tag=8, frozen=True):
    """Every host of the gang is ready, so it starts."""

    job: int


class Disband(_Command, tag=9, frozen=True):
    """A gang that has not started lost a host, so all of it is queued again."""

    job: int


class Record(_Command, tag=10, frozen=True):
    grant: int
    outcomes: list[Outcome]  # of its next tasks
    keep: int | None  # how many more it still runs; the rest are handed back
    closed: bool


class Lose(_Command, tag=11, frozen=True):
    """The grant's node has been silent for longer than its patience and any lease."""

    grant: int


class Evict(_Command, tag=12, frozen=True):
    grant: int
    reason: str


Action = Literal["cancel", "hold", "release", "retry", "retry_lost", "fail"]


class Steer(_Command, tag=13, frozen=True):
    job: int
    action: Action
    start: int
    stop: int
    text: str = ""  # the reason for a cancel or a failure, the token of a retry


class Wake(_Command, tag=14, frozen=True):
    """Queues the tasks whose back-off ends by `until`."""

    job: int
    until: float


Command = (
    SetCluster | SetNode | DropNode | Note | Add | Revive | Assign | Open | Disband | Record | Lose | Evict
) | (Steer | Wake)


class Entry(Struct, array_like=True):
    time: float  # the leader's wall clock
    commands: list[Command]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Entry).decode


def encode(entry: Entry) -> bytes:
    return bytes([FORMAT]) + _encode(entry)


def decode(data: bytes) -> Entry:
    if data[0] != FORMAT:
        raise ProtocolError(f"the ledger has an entry of format {data[0]}; upgrade covey on this node")
    return _decode(memoryview(data)[1:])
