"""What calls return. Each wraps the map that came over the wire, so making one costs next to nothing."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    from ..protocol.job import TaskState
    from ..protocol.node import Liveness, Role

ENDED = ("succeeded", "failed", "cancelled", "lost")


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return os.fsdecode(value)
    if isinstance(value, Record):
        return value.as_dict()
    if isinstance(value, list):
        return [_plain(each) for each in value]  # pyright: ignore[reportUnknownVariableType]
    return value


class Record:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.__dict__ = fields

    def as_dict(self) -> dict[str, Any]:
        """As `--json` prints it: bytes become text by surrogateescape."""
        return {key: _plain(value) for key, value in self.__dict__.items()}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.__dict__ == self.__dict__

    def __repr__(self) -> str:
        fields = ", ".join(f"{key}={value!r}" for key, value in self.__dict__.items() if value is not None)
        return f"{type(self).__name__}({fields})"


class Task(Record):
    """One task's latest attempt. Times are epoch seconds."""

    index: int
    item: str | None  # its `each` line; `os.fsencode` gives the exact bytes
    state: TaskState
    reason: str | None
    node: str | None
    attempt: int
    exit_code: int | None
    signal: int | None
    cpus: list[int]
    cores: list[list[int]]
    started: float | None
    ended: float | None
    cpu_seconds: float | None
    peak_memory_bytes: int | None
    node_id: str | None
    output: list[int] | None  # where its output lies in its node's log

    def __init__(self, fields: dict[str, Any]) -> None:
        if fields["item"] is not None:
            fields["item"] = os.fsdecode(fields["item"])
        self.__dict__ = fields


class Site(Record):
    """A node that has been granted tasks of a job."""

    id: str
    name: str
    output_end: int


class JobInfo(Record):
    id: int
    name: str
    user: str
    state: TaskState
    counts: dict[str, int]
    submitted: float
    started: float | None
    ended: float | None
    priority: int
    key: str
    sites: list[Site]  # empty in listings
    failure: Task | None  # the first task that ended without success; None in listings

    def __init__(self, fields: dict[str, Any]) -> None:
        if fields["sites"]:
            fields["sites"] = [Site(site) for site in fields["sites"]]
        if fields["failure"]:
            fields["failure"] = Task(fields["failure"])
        self.__dict__ = fields

    @property
    def done(self) -> bool:
        return self.state in ENDED

    @property
    def succeeded(self) -> bool:
        return self.state == "succeeded"


class JobDetail(JobInfo):
    """The command and the paths are None unless the caller is the owner or root."""

    needs: dict[str, Any]  # those fields of `protocol.job.Needs` that differ from their defaults
    array: list[list[int]]  # [first, count, step]; empty for a single task
    limit: int
    gang: int
    time_limit: float | None
    retries: int
    lost_after: float
    rerun_lost: int
    after_ok: list[int]
    after_any: list[int]
    waiting_for: list[int]
    tags: dict[str, str]
    argv: list[bytes] | None
    cwd: bytes | None
    output: bytes | None
    error: bytes | None
    running: list[list[Any]]  # [index, node, start]
    queued: list[list[int]]  # [first, count, step]
    held: list[list[int]]


class Output(Record):
    """Bytes that a task printed."""

    task: int
    stream: Literal["stdout", "stderr"]
    node: str
    data: bytes


class Explanation(Record):
    summary: str
    nodes: dict[str, list[str]]


class Status(Record):
    cluster: str
    coordinator: str | None
    voters: list[str]
    health: Literal["ok", "degraded", "down"]
    problems: list[str]
    cloud_hash: str
    common_knowledge: bool
    node: str  # the one that answered
    ready: bool  # a coordinator takes submissions


class Node(Record):
    name: str
    address: str
    state: Liveness
    reason: str | None
    role: Role
    healthy: bool
    drained: bool
    cpu_level: str | None
    jar_digest: str
    voter: bool
    coordinator: bool
    heartbeat: dict[str, Any]


class NodeUsage(Record):
    """What is reserved on a node, beside what is measured there. The maps are as in `protocol/views.py`."""

    name: str
    topology: dict[str, Any]
    cpus: list[int]
    memory: int
    gpus: int
    utilization: dict[str, Any] | None
    holdings: list[dict[str, Any]]
    labels: list[tuple[str, str]]
    resources: list[tuple[str, int]]


class Event(Record):
    number: int
    time: float
    kind: str
    text: str
    job: int | None
    node: str | None


class Handle:
    """Names a job. It can stand wherever a job's id can."""

    def __init__(self, id: int) -> None:
        self.id = id

    def __index__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<job {self.id}>"
