"""What the leader tells clients. They read these as plain maps, and every key is always there."""

from collections.abc import Sequence

from msgspec import Struct

from .job import Needs, TaskState
from .node import Utilization
from .topology import Topology


class Receipt(Struct, gc=False):
    id: int  # of a job that is durable


class Site(Struct):
    """A node that has been granted tasks of a job."""

    id: str
    name: str
    output_end: int  # the cursor after the output of the job's finished tasks there


class TaskView(Struct, gc=False):
    index: int
    item: bytes | None
    state: TaskState
    reason: str | None = None
    node: str | None = None
    attempt: int = 0
    exit_code: int | None = None
    signal: int | None = None
    cpus: tuple[int, ...] = ()
    cores: tuple[tuple[int, int], ...] = ()
    started: float | None = None
    ended: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    node_id: str | None = None
    output: tuple[int, int] | None = None  # as in `Outcome`


class JobView(Struct, kw_only=True):
    id: int
    name: str
    user: str
    state: TaskState  # until it ends: running if any task is, else queued if any is, else held
    counts: dict[str, int]  # every state is a key
    submitted: float
    started: float | None
    ended: float | None
    priority: int
    key: str  # names the job's output on its nodes
    sites: list[Site]  # empty in listings
    failure: TaskView | None  # the first task that ended without success; None in listings


class JobDetail(JobView, kw_only=True):
    """Only the owner and root see the command and the paths; for others they are None."""

    needs: Needs
    array: tuple[tuple[int, int, int], ...]  # (first, count, step); empty for a single task
    limit: int
    gang: int
    time_limit: float | None
    retries: int
    lost_after: float
    rerun_lost: int
    after_ok: tuple[int, ...]
    after_any: tuple[int, ...]
    waiting_for: tuple[int, ...]
    tags: dict[str, str]
    argv: tuple[bytes, ...] | None
    cwd: bytes | None
    output: bytes | None
    error: bytes | None
    running: list[tuple[int, str, float]]  # index, node and start of each running task
    queued: list[tuple[int, int, int]]  # indexes as (first, count, step)
    held: list[tuple[int, int, int]]


class JobRow(Struct, array_like=True, gc=False):
    """The one view that travels as an array, so a new field goes at the end."""

    id: int
    name: str
    user: str
    priority: int
    submitted: float
    millicpus: int
    tag: str
    array: bool
    blocked: bool  # waits for other jobs
    on_hold: bool  # as a whole, even if all of it runs
    ended: bool
    running: Sequence[tuple[int, str, float]]  # these three are as in `JobDetail`
    queued: Sequence[tuple[int, int, int]]
    held: Sequence[tuple[int, int, int]]


class TaskPage(Struct):
    tasks: list[TaskView]
    cursor: int | None  # for the next page; None after the last


class Explanation(Struct):
    summary: str
    nodes: dict[str, list[str]]


class Event(Struct, gc=False):
    number: int
    time: float
    kind: str
    text: str
    job: int | None = None
    node: str | None = None


class Holding(Struct):
    job: int
    name: str
    user: str
    index: int
    cpus: tuple[int, ...]
    share: int
    memory: int


class NodeUsage(Struct):
    """What is reserved on a node, beside what is measured there."""

    name: str
    topology: Topology
    cpus: tuple[int, ...]
    memory: int
    gpus: int
    utilization: Utilization | None
    holdings: list[Holding]
    labels: tuple[tuple[str, str], ...] = ()
    resources: tuple[tuple[str, int], ...] = ()


class TotalsView(Struct):
    jobs: int  # unfinished, or with a lost task that may still be alive
    tasks: dict[str, int]  # by state, of every job ever


class BackupPart(Struct):
    handle: str
    size: int
    data: bytes
