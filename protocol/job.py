"""A validated job, and how its tasks end."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

TaskState = Literal["queued", "held", "running", "succeeded", "failed", "cancelled", "lost"]
ALL_CPUS = 0


class Needs(Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """What one task asks of a host: its shape. Host names are case-folded, and tuples have a fixed order."""

    millicpus: int = 1000  # whole CPUs in thousands, a share of one below 1000, or ALL_CPUS
    memory: int = 0
    gpus: int = 0
    resources: tuple[tuple[str, int], ...] = ()
    binding: str | None = None  # canonical text, with its type: "set linear:2"
    cpu_level: str | None = None  # archspec's name
    labels: tuple[tuple[str, str], ...] = ()
    hosts: tuple[str, ...] = ()  # hard affinity
    prefer: tuple[tuple[str, int], ...] = ()  # soft affinity, heaviest first
    prefer_wait: float = 2.0


class Program(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a node needs to start a task, less the environment."""

    argv: tuple[bytes, ...]
    cwd: bytes
    umask: int = 0o022
    output: bytes | None = None  # with %j, %t, %a, %n and %%; None: kept by the node
    error: bytes | None = None  # None: wherever `output` goes
    append: bool = False  # add to output files instead of emptying them
    time_limit: float | None = None
    unpinned: bool = False
    attached: bool = False  # `covey run` reads the output, so a slow reader slows the task and loses nothing
    input: Literal["none", "stream", "pty"] = "none"
    window: tuple[int, int] = (24, 80)  # rows and columns of a pty
    script: bytes | None = None  # saved in a private file, whose path replaces argv[script_at]
    script_at: int = 0
    variables: tuple[tuple[bytes, bytes], ...] = ()  # more environment, filled in per task: see docs/tasks.md
    warn_signal: int = 0  # sent in place of SIGTERM when the task is ended


class JobSpec(Struct, frozen=True, omit_defaults=True, gc=False):
    token: str
    name: str
    program: Program
    environment: bytes = b""  # KEY=VALUE entries, each ended by NUL
    needs: Needs = Needs()
    array: tuple[tuple[int, int, int], ...] = ()  # (first, count, step), ascending and without overlap
    items: tuple[bytes, ...] = ()  # --each lines, in the blocks of `items.py`; tasks count from 1
    each_node: bool = False  # tasks count from 1
    gang: int = 0  # --nodes; tasks count from 0, as ranks do
    limit: int = 0  # most tasks at once; 0: no limit
    priority: int = 0
    held: bool = False
    retries: int = 0
    lost_after: float = 60.0
    rerun_lost: int = 0
    after_ok: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    queue_anyway: bool = False
    tags: tuple[tuple[str, str], ...] = ()  # notes for front ends, such as a Grid Engine queue name


class Allocation(Struct, frozen=True, omit_defaults=True, gc=False):
    """The part of a node that one grant holds."""

    cpus: tuple[int, ...]
    share: int = 1000  # thousandths of each of those CPUs
    memory: int = 0
    gpus: tuple[str, ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    cores: tuple[tuple[int, int], ...] = ()  # logical (socket, core) of those CPUs


class Ending(IntEnum):
    EXITED = 0  # by itself, with an exit code or a signal; the only ending that can be a success
    NOT_STARTED = 1  # exit code 126 or 127 as a shell gives, or 125 when covey could not set it up
    CANCELLED = 2
    TIME_LIMIT = 3
    OUT_OF_MEMORY = 4
    EVICTED = 5  # by a drain, a stopping node, or the failure of another task of its gang
    DECLINED = 6  # the node lacks the directory or the user; costs no attempt
    LOST = 7  # its keeper died or its host rebooted; known to be dead
    LEASE_EXPIRED = 8  # killed because its node was cut off; --rerun-lost only


class Outcome(Struct, frozen=True, array_like=True, gc=False):
    """How one attempt ended. By then none of its processes is left."""

    ending: Ending
    exit_code: int | None = None
    signal: int | None = None
    started: float | None = None  # epoch seconds
    ended: float | None = None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    reason: str | None = None
    output: tuple[int, int] | None = None  # cursors around its kept output; None if it printed nothing

    @property
    def succeeded(self) -> bool:
        return self.ending is Ending.EXITED and self.exit_code == 0
