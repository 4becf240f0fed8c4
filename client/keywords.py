"""The job options as keyword arguments, for type checkers and editors."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, SupportsIndex, TypedDict

Word = str | bytes | PathLike[str] | PathLike[bytes]
Command = Sequence[Word | int | float]
Duration = float | timedelta | str  # seconds, or text such as "1h30m"
Count = int | str
JobRef = SupportsIndex  # a job's id, or its handle
Target = JobRef | tuple[JobRef, int] | tuple[JobRef, int, int]  # a job, one task, or first to last task
Action = Literal["cancel", "hold", "release", "retry", "retry_lost"]


class JobKeywords(TypedDict, total=False):
    """None is the same as leaving an option out. Text is read as on the command line."""

    name: str | None
    array: Iterable[int] | str | None
    each: Iterable[Word | int | float] | None
    each_node: bool
    nodes: Count | None
    limit: Count | None
    node: str | Iterable[str] | None
    prefer: str | Iterable[str] | Mapping[str, int] | None
    prefer_wait: Duration | None
    require: str | Iterable[str] | Mapping[str, str] | None
    cpus: float | str | None
    memory: Count | None
    gpus: Count | None
    resource: str | Iterable[str] | Mapping[str, int] | None
    binding: str | None
    unpinned: bool
    cpu_level: str | None
    time_limit: Duration | None
    retries: Count | None
    lost_after: Duration | None
    rerun_lost: Count | None
    priority: Count | None
    hold: bool
    after_ok: JobRef | Iterable[JobRef] | None
    after_any: JobRef | Iterable[JobRef] | None
    env: Mapping[str, Any] | Mapping[bytes, bytes] | Iterable[str | bytes] | None
    clean_env: bool
    cwd: Word | None
    umask: int | None
    output: Word | None
    error: Word | None
    append: bool
    queue_anyway: bool
    token: str | None
    script: str | bytes | None
    script_at: int
    variables: Mapping[str, str] | Mapping[bytes, bytes] | None
    warn_signal: int
    tags: Mapping[str, str] | None
    attached: bool
    input: Literal["none", "stream", "pty"]
    window: tuple[int, int]


Submission = (
    Command | tuple[Command, JobKeywords]
)  # for `submit_many`: a command, or one with its own options
