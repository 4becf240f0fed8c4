"""The job table's data, and the bookkeeping that every change to it shares."""

from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from ...protocol.views import Event
from . import cells
from .records import Cluster, Grant, Job, Node, Progress

K = TypeVar("K")


class Summary(msgspec.Struct):
    """Everything that is stored once."""

    cluster: Cluster = Cluster()
    last_job: int = 0
    last_grant: int = 0
    last_event: int = 0
    tally: list[int] = msgspec.field(default_factory=lambda: [0] * len(cells.NAMES))  # of every job ever


@dataclass(slots=True)
class Unsaved:
    """What has changed since the last checkpoint was cut."""

    last_grant: int  # as it was then. A later grant that has closed again is no change
    jobs: dict[int, Job] = field(default_factory=dict[int, Job])
    specs: set[int] = field(default_factory=set[int])
    environments: dict[bytes, bytes] = field(default_factory=dict[bytes, bytes])
    grants: set[int] = field(default_factory=set[int])
    nodes: set[str] = field(default_factory=set[str])


class State:
    """Equal on every voter at equal indexes, except for what awaits a checkpoint."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.time = 0.0
        self.nodes: dict[str, Node] = {}
        self.jobs: dict[int, Job] = {}  # unsettled: unfinished, or with a task that may be alive
        self.grants: dict[int, Grant] = {}
        self.grants_on: dict[str, dict[int, Grant]] = {}
        self.dependents: dict[int, dict[int, None]] = {}
        self.environments: dict[bytes, bytes] = {}
        self.jobs_of: dict[str, int] = {}
        self._environment_uses: dict[bytes, int] = {}

        self.retired: dict[int, Job] = {}  # settled, and not yet in the history
        self.tokens: dict[tuple[str, str], int] = {}  # of `jobs` and `retired`
        self.events: list[Event] = []  # not yet in the history
        self.unsaved = Unsaved(summary.last_grant)

        # Whoever applies a command takes these afterwards.
        self.touched: dict[int, Job] = {}
        self.to_stop: dict[int, Grant] = {}

    def admit(self, job: Job, environment: bytes | None) -> None:
        progress = job.progress
        self.jobs[progress.id] = job
        self.tokens[progress.user, job.spec.token] = progress.id
        self.jobs_of[progress.user] = self.jobs_of.get(progress.user, 0) + 1
        self._environment_uses[progress.environment] = self._environment_uses.get(progress.environment, 0) + 1
        if environment is not None:
            self.environments[progress.environment] = environment
        if progress.waiting_for:
            self.wait_for(progress, progress.waiting_for)

    def wait_for(self, progress: Progress, others: tuple[int, ...]) -> None:
        """Let the job wait for these, and no longer for any others."""
        for other in progress.waiting_for:
            if waiters := self.dependents.get(other):
                waiters.pop(progress.id, None)
                if not waiters:
                    del self.dependents[other]
        for other in others:
            self.dependents.setdefault(other, {})[progress.id] = None
        progress.waiting_for = others

    def retire(self, job: Job) -> None:
        progress = job.progress
        self.retired[progress.id] = self.jobs.pop(progress.id)
        _count_down(self.jobs_of, progress.user)
        job.environment = self.environments[progress.environment]
        if not _count_down(self._environment_uses, progress.environment):
            del self.environments[progress.environment]

    def hold_grant(self, grant: Grant) -> None:
        self.grants[grant.id] = self.grants_on.setdefault(grant.node, {})[grant.id] = grant
        for run in grant.runs:
            if not run.void:
                self.jobs[run.job].grants[grant.id] = grant

    def touch(self, job: Job) -> None:
        self.touched[job.progress.id] = self.unsaved.jobs[job.progress.id] = job

    def move(self, job: Job, start: int, stop: int, old: int, new: int) -> None:
        """Change tasks that all have the cell `old`."""
        progress, count = job.progress, stop - start
        progress.tasks.set(start, stop, new)
        old, new = old & cells.STATE, new & cells.STATE
        own, total = progress.tally, self.summary.tally
        own[old] -= count
        total[old] -= count
        own[new] += count
        total[new] += count
        if new == cells.QUEUED:
            progress.cursor = min(progress.cursor, start)
            job.requeues += 1
        self.touch(job)

    def note(self, kind: str, text: str, job: int | None = None, node: str | None = None) -> None:
        self.summary.last_event += 1
        self.events.append(Event(self.summary.last_event, self.time, kind, text, job, node))


def _count_down(counts: dict[K, int], key: K) -> int:
    counts[key] = left = counts[key] - 1
    if not left:
        del counts[key]
    return left
