"""Requests on a node's local socket.

A client sends maps such as `{"op": "show", "id": 1, "job": 7}` and may have many in flight. Each gets one
`Reply` with the same `id`. Every request is safe to repeat, so the agent sends it again to a new leader,
and a client to a restarted agent. `views.py` has the results.
"""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from . import limits
from .job import JobSpec

Amount = int | float | str  # a number in base units, or text as on the command line
# Bounds are part of the types, so that the agent refuses a request before it has built all of it.
Name = Annotated[str, Meta(max_length=limits.JOB_NAME_CHARS)]


class Caller(Struct, frozen=True):
    """Who is asking, as the kernel told the caller's own agent."""

    user: str
    root: bool  # may act on anybody's jobs
    operator: bool  # root or the daemon's own user: may drain, forget, back up and so on


class JobOptions(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A job as its submitter gave it. `options.py` turns it into a `JobSpec`."""

    token: str
    argv: list[bytes]
    cwd: bytes
    umask: int = 0o022
    name: str | None = None
    array: str | None = None
    each: list[bytes] | None = None  # blocks, see `items.py`
    each_node: bool = False
    nodes: Amount | None = None
    limit: Amount | None = None
    node: list[str] = []
    prefer: list[str] = []  # NAME or NAME=WEIGHT
    prefer_wait: Amount | None = None
    require: list[str] = []  # KEY=VALUE
    cpus: Amount | None = None
    memory: Amount | None = None
    gpus: Amount | None = None
    resource: list[str] = []  # NAME=COUNT
    binding: str | None = None
    unpinned: bool = False
    cpu_level: str | None = None
    time_limit: Amount | None = None
    retries: Amount | None = None
    lost_after: Amount | None = None
    rerun_lost: Amount | None = None
    priority: Amount | None = None
    hold: bool = False
    after_ok: list[int] = []
    after_any: list[int] = []
    env: list[bytes] = []  # KEY=VALUE, on top of the submitter's environment
    clean_env: bool = False
    output: bytes | None = None
    error: bytes | None = None
    queue_anyway: bool = False
    # The rest are as in `Program` and `JobSpec`.
    append: bool = False
    attached: bool = False
    input: Literal["none", "stream", "pty"] = "none"
    window: tuple[int, int] = (24, 80)
    script: bytes | None = None
    script_at: int = 0
    variables: list[tuple[bytes, bytes]] = []
    warn_signal: int = 0
    tags: dict[str, str] = {}


class Target(Struct, array_like=True):
    """A job, or those of its tasks whose indexes lie from `first` to `last`."""

    job: int
    first: int | None = None
    last: int | None = None


class Request(Struct, tag_field="op", kw_only=True, omit_defaults=True):
    id: int = 0


# Answered by the agent itself.


class Ping(Request, tag="ping"):
    """Gives nothing. A client that has long heard nothing asks whether the agent still runs."""


class Status(Request, tag="status"):
    """Gives the `status` map of docs/cli.md."""


class Nodes(Request, tag="nodes"):
    """Gives the `nodes` list of docs/cli.md."""

    name: Name | None = None


class OpenStream(Request, tag="open_stream"):
    """After a reply without error, this connection leads to that node's keeper: see `streams.py`."""

    node: Name  # an id


class Submit(Request, tag="submit"):
    """Validated by the agent and passed on as `Enqueue`."""

    jobs: list[JobOptions]
    environment: bytes = b""  # the submitter's, as in `JobSpec`


# Answered by the leader.


class Enqueue(Request, tag="enqueue"):
    """Takes all of the jobs or none. Gives a `Receipt` for each once they are durable."""

    jobs: list[JobSpec]


class Show(Request, tag="show"):
    """Gives a `JobDetail`."""

    job: int


class Jobs(Request, tag="jobs"):
    """Gives up to `limit` `JobView`s with ids above `after`, lowest first; fewer means no more."""

    which: Literal["unfinished", "ended", "all"] = "unfinished"
    user: Name | None = None
    name: Name | None = None
    after: int = 0
    limit: int = limits.PAGE_ROWS
    newest: bool = False  # highest first, and below `after` unless that is 0
    detail: bool = False  # `JobDetail`s instead


class Overview(Request, tag="overview"):
    """Gives `JobRow`s, which are cheap enough to list a whole queue with.

    `unfinished`: up to `OVERVIEW_ROWS` with ids above `after`, lowest first; fewer means no more.
    `given`: those of `jobs` that are on record, whoever owns them.
    `ended`: the `PAGE_ROWS` that ended last.
    `unstarted`: those of them that failed to start in the last `within` seconds.
    `dismiss`: those of the caller's `jobs` that `unstarted` gave, and which this leader now leaves out of it.
    """

    which: Literal["unfinished", "given", "ended", "unstarted", "dismiss"] = "unfinished"
    user: Name | None = None
    name: Name | None = None
    after: int = 0
    placed: bool = False  # only those of which a node has a task
    jobs: Annotated[list[int], Meta(max_length=limits.PAGE_ROWS)] = []
    within: float = 0.0
    tag: Name = ""  # the one whose value the rows carry


class Tasks(Request, tag="tasks"):
    """Gives a `TaskPage` in order of index, or just the task with `index`."""

    job: int
    cursor: int = 0
    index: int | None = None
    limit: int = limits.PAGE_ROWS


class Results(Request, tag="results"):
    """Gives a `TaskPage` of tasks in the order in which they finished, as soon as there is one."""

    job: int
    cursor: int = 0


class Watch(Request, tag="watch"):
    """Gives a `JobView` once the job has ended, has had more than `nodes` nodes, or `timeout` has passed."""

    job: int
    nodes: int | None = None
    timeout: float | None = None


class Wait(Request, tag="wait"):
    """Gives `[id, state]` of the ended jobs, once all have ended (or `any` has) or `timeout` has passed.

    If many ended long ago, it gives `WAIT_ROWS` of them at once. Ask again for the rest.
    """

    jobs: Annotated[list[int], Meta(max_length=limits.UNFINISHED_JOBS)]
    any: bool = False
    timeout: float | None = None


class Why(Request, tag="why"):
    """Gives an `Explanation`."""

    job: int


class Control(Request, tag="control"):
    """Acts on every target that it can. Gives a `Failure` or None for each."""

    action: Literal["cancel", "hold", "release", "retry", "retry_lost"]
    targets: Annotated[list[Target], Meta(max_length=limits.JOBS_PER_REQUEST)]
    token: Name = ""  # tells a repeated retry from a second one


class Events(Request, tag="events"):
    """Gives up to `limit` `Event`s after that number, or the latest. `follow` waits until there is one."""

    after: int | None = None
    job: int | None = None
    limit: int = limits.PAGE_ROWS
    follow: bool = False


class Usage(Request, tag="usage"):
    """Gives a `NodeUsage` for each node."""


class Totals(Request, tag="totals"):
    """Gives a `TotalsView`, at no cost for the queue's length."""


class Maintain(Request, tag="maintain"):
    action: Literal["drain", "resume", "forget"]
    node: Name
    deadline: Amount | None = None  # how long a drain lets tasks run on


class Jar(Request, tag="jar"):
    action: Literal["allow", "revoke"]
    digest: Name


class Rules(Request, tag="rules"):
    """Stores the submission rules' script, unless None; empty removes it. Gives the one in force."""

    script: bytes | None = None


class Backup(Request, tag="backup"):
    """Gives a `BackupPart`. Without `handle` it starts a new backup."""

    handle: Name | None = None
    offset: Annotated[int, Meta(ge=0, le=1 << 62)] = 0


Relayed = (
    Show
    | Jobs
    | Overview
    | Tasks
    | Results
    | Watch
    | Wait
    | Why
    | Control
    | Events
    | Usage
    | Totals
    | Maintain
    | Jar
    | Rules
    | Backup
)
ClientRequest = Ping | Status | Nodes | OpenStream | Submit | Relayed
LeaderRequest = Enqueue | Relayed


class Failure(Struct):
    kind: str  # see `errors.py`
    message: str


class Reply(Struct, tag="reply", omit_defaults=True):
    id: int
    result: Raw = Raw(b"\xc0")  # msgpack, which the agent passes on unread
    error: Failure | None = None
