"""What the job table holds. These are also the stored forms, so fields may only be added, at the end."""

from msgspec import Struct

from ...protocol.job import Allocation, JobSpec, Outcome, TaskState
from ...protocol.node import NodeInfo
from ...protocol.views import TaskView
from . import cells
from .indexes import Parts
from .ranges import Ranges

BLOCK_TASKS = 1000


class Cluster(Struct, frozen=True):
    founded: bool = False
    expect: int = 1
    allow_watchdog: bool = False
    ready: bool = False
    digest: str | None = None  # the one that a majority of the voters last ran
    allowed: tuple[str, ...] = ()
    rules: bytes = b""
    forgotten: tuple[str, ...] = ()
    shutdown: bool = False


class Node(Struct, frozen=True):
    info: NodeInfo
    keeper: str | None = None  # the one that its grants were sent to
    drained: bool = False
    drain_deadline: float | None = None
    away_since: float | None = None
    replaced: bool = False  # a reinstalled host has taken its name


class Block(Struct, frozen=True, array_like=True, gc=False):
    """The outcomes of neighbouring tasks of one grant."""

    job: int
    number: int  # counts up within the job
    first: int
    node: str
    node_name: str
    attempt: int
    cpus: tuple[int, ...]
    cores: tuple[tuple[int, int], ...]
    outcomes: list[Outcome]  # at most BLOCK_TASKS
    state: int  # what they made of the tasks


class Progress(Struct, array_like=True, gc=False):
    """The part of a job that changes, and enough of the rest to list it."""

    id: int
    key: str
    user: str
    name: str
    priority: int
    parts: Parts
    environment: bytes  # a digest
    submitted: float
    tasks: Ranges  # of cells
    tally: list[int]  # tasks by state
    targets: tuple[str, ...] = ()  # --each-node: the node of each position
    waiting_for: tuple[int, ...] = ()
    held: bool = False  # as a whole; each task also has a mark of its own
    started: float | None = None
    ended: float | None = None
    cursor: int = 0  # no position below this is queued
    blocks: int = 0
    sites: dict[str, tuple[str, int]] = {}  # node: its name, and where the output there ends
    declined: tuple[tuple[str, str], ...] = ()
    avoid: tuple[str, ...] = ()
    backoff: list[tuple[float, int, int]] = []  # a heap of (due, start, stop)
    gang_again: bool = False
    failure: TaskView | None = None
    reason: str | None = None  # for the tasks that ended without an outcome
    retry_token: str = ""

    @property
    def unfinished(self) -> int:
        return sum(self.tally[: cells.SILENT])

    @property
    def concluded(self) -> bool:
        """It has ended, and nothing of it can still be alive."""
        return self.ended is not None and not self.tally[cells.SILENT]

    @property
    def final_state(self) -> TaskState:
        if self.tally[cells.SUCCEEDED] == self.tasks.size:
            return "succeeded"
        present = {name for name, count in zip(cells.NAMES, self.tally, strict=True) if count}
        return "failed" if "failed" in present else "lost" if "lost" in present else "cancelled"


class Run(Struct, array_like=True, gc=False):
    """Neighbouring tasks of one job, in a grant."""

    job: int
    first: int
    count: int
    attempt: int
    leased: bool
    void: bool = False  # the job has moved on, and whatever the node reports of these tasks is ignored


class Grant(Struct, array_like=True, gc=False):
    id: int
    node: str
    user: str
    allocation: Allocation
    runs: list[Run]  # what has no outcome yet
    lost_after: float
    time_limit: float | None
    since: float  # when the first of those tasks began, as far as is known
    gated: bool = False  # of a gang that has not been told to start
    done: int = 0
    lost: bool = False
    evicted: str | None = None


class Job(Struct, eq=False, gc=False):
    """Never stored as a whole."""

    spec: JobSpec
    progress: Progress
    grants: dict[int, Grant] = {}  # those with a run of it that is not void
    environment: bytes | None = None  # sealed; kept here from its end until the history has it
    fresh: list[Block] = []  # not yet in the history
    requeues: int = 0  # goes up whenever a task becomes queued again
