"""Turns the scheduler's placements into grants."""

from collections.abc import Hashable
from typing import Literal

from msgspec import Struct

from ..protocol import grants, items
from ..protocol.binding import parse as parse_binding
from ..protocol.job import Allocation, JobSpec, Outcome
from .figures import Meters
from .health import FailureWatch
from .jobs import cells, commands, indexes
from .jobs.attempts import BACKOFF_S_MAX
from .jobs.describe import some_of
from .jobs.records import Grant, Job
from .placement.scheduler import Demand, Placement, Scheduler, Targets
from .roster import Roster
from .turn import Turn
from .vault import Vault

GRANT_S = 0.2  # the work that one grant of short tasks should hold
GRANT_TASKS = 1000
GRANT_BYTES = 1 << 20
_GROWTH = 16  # tasks trusted to be short for each that has proved so
_WIDTH = 16  # the most hosts that a blocked array reserves
_PACES_KEPT = 4096
_JOBS_LOADED_A_TURN = 2000

Span = tuple[int, int, int]  # job, first position, count


class _Pace(Struct, gc=False):
    seconds: float
    proved: int


def kind_of(job: Job) -> Hashable:
    """Tasks of one kind are expected to behave alike: those of one array, or one user's single commands."""
    progress = job.progress
    return (
        progress.id if progress.tasks.size > 1 else (progress.user, progress.name, job.spec.program.argv[0])
    )


def demand_for(spec: JobSpec, user: str) -> Demand:
    return Demand(0, user, spec.needs, spec.priority, gang=spec.gang, time_limit=spec.program.time_limit)


class Dispatcher:
    def __init__(
        self, turn: Turn, scheduler: Scheduler, roster: Roster, vault: Vault, meters: Meters
    ) -> None:
        self._turn, self._table, self._scheduler = turn, turn.table, scheduler
        self._roster, self._vault, self._meters = roster, vault, meters
        self.failures = FailureWatch()
        self.paused = False
        self.busy = False
        self._unloaded = sorted(self._table.jobs, reverse=True)
        self._since: dict[int, float] = {}  # the jobs that may start tasks, and since when
        self._wakes: dict[int, float] = {}
        self._declines_checked: dict[int, int] = {}
        self._targets: dict[int, tuple[Targets, int]] = {}  # with `Job.requeues`, as it was then
        self._paces: dict[Hashable, _Pace] = {}

    def demand(self, job: Job) -> Demand:
        progress, spec = job.progress, job.spec
        only = (self._targets_of(job), progress.tally[cells.QUEUED]) if spec.each_node else None
        return Demand(
            progress.id,
            progress.user,
            spec.needs,
            spec.priority,
            self._since.get(progress.id, self._turn.now),
            spec.gang,
            spec.program.time_limit,
            progress.declined,
            progress.avoid,
            only,
            tasks=1 if spec.gang else min(progress.tally[cells.QUEUED], spec.limit or _WIDTH, _WIDTH),
        )

    def _targets_of(self, job: Job) -> Targets:
        progress = job.progress
        targets, requeues = self._targets.get(progress.id, (None, 0))
        if not targets or (requeues, len(targets.positions)) != (job.requeues, progress.tally[cells.QUEUED]):
            targets = Targets(
                (progress.targets[at], at)
                for start, stop, cell in progress.tasks.runs(0, progress.tasks.size)
                if cell & cells.STATE == cells.QUEUED
                for at in range(start, stop)
            )
            self._targets[progress.id] = targets, job.requeues
        return targets

    def refresh(self, job: Job) -> None:
        """Tell the scheduler what the job wants now."""
        progress, spec = job.progress, job.spec
        id, queued = progress.id, progress.tally[cells.QUEUED]
        if progress.backoff:
            self._plan_wake(id, progress.backoff[0][0])
        if queued < (spec.gang or 1) or progress.waiting_for:
            if not job.grants or not progress.unfinished:
                self._since.pop(id, None)
                self._declines_checked.pop(id, None)
                self._targets.pop(id, None)
            self._scheduler.withdraw(id)
        elif 0 < spec.limit <= len(job.grants):
            self._scheduler.withdraw(id)
        elif not (progress.declined and self._fail_if_all_declined(job)):
            self._since.setdefault(id, self._turn.now)
            self._scheduler.want(self.demand(job))

    def node_dropped(self, node: str) -> None:
        self.failures.forget(node)
        self._declines_checked.clear()
        for job in [
            job for job in self._table.jobs.values() if job.progress.declined or job.progress.targets
        ]:
            # An earlier one may have ended it, through --after-ok.
            if node in job.progress.targets and job.progress.id in self._table.jobs:
                at = job.progress.targets.index(node)
                self._turn.do(commands.Steer(job.progress.id, "fail", at, at + 1, "its node was forgotten"))
            self.refresh(job)

    def _fail_if_all_declined(self, job: Job) -> bool:
        progress = job.progress
        if self._declines_checked.get(progress.id) == len(progress.declined):
            return False
        self._declines_checked[progress.id] = len(progress.declined)
        declined = dict(progress.declined)
        willing = [node for node in self._scheduler.eligible(self.demand(job)) if node not in declined]
        if len(willing) >= (job.spec.gang or 1):
            return False
        by_reason: dict[str, list[str]] = {}
        for node, reason in progress.declined:
            by_reason.setdefault(reason, []).append(progress.sites[node][0])
        text = "; ".join(
            f"{some_of(names)} declined it: {reason}" for reason, names in list(by_reason.items())[:5]
        )
        self._declines_checked.pop(progress.id)
        self._scheduler.withdraw(progress.id)
        self._turn.do(commands.Steer(progress.id, "fail", 0, progress.tasks.size, text))
        return True

    def _plan_wake(self, job: int, due: float) -> None:
        # No back-off is that long, so this clock is behind the one that timed it.
        stepped = due - self._turn.wall > BACKOFF_S_MAX
        until = due + BACKOFF_S_MAX if stepped else due

        def wake() -> None:
            if self._wakes.get(job) == due:
                del self._wakes[job]
                if job in self._table.jobs:
                    self._turn.do(commands.Wake(job, max(until, self._turn.wall)))

        if due < self._wakes.get(job, float("inf")):
            self._wakes[job] = due
            self._turn.after(0 if stepped else max(due - self._turn.wall, 0.02), wake)

    def learn(self, kind: Hashable, outcomes: list[Outcome]) -> None:
        """Keep a running average of how long tasks of this kind take."""
        spans = [
            end - start for o in outcomes if (start := o.started) is not None and (end := o.ended) is not None
        ]
        if not spans:
            return
        seconds = max(sum(spans) / len(spans), 1e-4)
        if pace := self._paces.pop(kind, None):
            seconds = max((pace.seconds + seconds) / 2, min(seconds, GRANT_S))
        self._paces[kind] = _Pace(min(seconds, 2 * GRANT_S), len(spans) + (pace.proved if pace else 0))
        if len(self._paces) > _PACES_KEPT:
            del self._paces[next(iter(self._paces))]

    def distrust(self, job: Job) -> None:
        """A task that was thought short is not."""
        self._paces.pop(kind_of(job), None)

    def place(self, most: int) -> dict[int, Job]:
        """Grant what fits, up to `most` times. Gives the jobs that changed since the last call."""
        changed = self._refresh_changed({})
        for _ in range(min(len(self._unloaded), _JOBS_LOADED_A_TURN)):
            if job := self._table.jobs.get(self._unloaded.pop()):
                self.refresh(job)
        self.busy = bool(self._unloaded)
        if not self.busy and not self.paused:
            for _ in range(most):
                if (placement := self._scheduler.next(self._turn.now)) is None:
                    break
                self._grant(placement)
                self._refresh_changed(changed)
            else:
                self.busy = True
        return self._refresh_changed(changed)

    def _refresh_changed(self, changed: dict[int, Job]) -> dict[int, Job]:
        while batch := self._turn.changed:
            self._turn.changed = {}
            changed.update(batch)
            for job in batch.values():
                self.refresh(job)
        return changed

    def _grant(self, placement: Placement) -> None:
        job = self._table.jobs[placement.job]
        if job.spec.gang:
            hosts = [
                grants.GangHost(self._roster.name(node), allocation) for node, allocation in placement.slots
            ]
            for rank, (node, allocation) in enumerate(placement.slots):
                self._assign(node, allocation, [(placement.job, rank, 1)], hosts)
        else:
            ((node, allocation),) = placement.slots
            self._assign(node, allocation, self._pack(job, node), [])

    def _pack(self, job: Job, node: str) -> list[Span]:
        """The tasks for one grant: one, or a run of those that have proved short."""
        progress, spec = job.progress, job.spec
        if spec.each_node:
            return [(progress.id, self._targets_of(job).take(node), 1)]
        start, stop = _first_queued(job)
        waiting = progress.tally[cells.QUEUED] + self._scheduler.waiting_alike(progress.id) - 1
        room = self._room(job) if waiting > 1 and node not in self.failures.streaks else 1
        if room > 1:
            # Leave every other slot its share, so that a short queue still spreads out.
            slots = max(self._scheduler.slots(self.demand(job)), 1)
            room = min(room, -(-waiting // min(slots, spec.limit or slots)))
        spans = [(progress.id, start, min(stop - start, room))]
        if room > 1 and progress.tasks.size == 1 and _packs_with_others(spec):
            seconds = GRANT_S
            size = _weight(self._table.environments[progress.environment], spec)
            for other in map(
                self._table.jobs.__getitem__, self._scheduler.alike(progress.id, node, room - 1)
            ):
                pace = self._paces.get(kind_of(other))
                if pace is None or other.progress.tasks.size > 1 or not _packs_with_others(other.spec, spec):
                    break
                seconds -= pace.seconds
                same = other.progress.environment == progress.environment
                size += _weight(
                    b"" if same else self._table.environments[other.progress.environment], other.spec
                )
                if seconds < 0 or size > GRANT_BYTES:
                    break
                spans.append((other.progress.id, 0, 1))
        return spans

    def _room(self, job: Job) -> int:
        if (pace := self._paces.get(kind_of(job))) is None:
            return 1
        room = min(int(GRANT_S / pace.seconds), pace.proved * _GROWTH, GRANT_TASKS)
        if lines := job.spec.items:
            block = lines[job.progress.cursor // items.BLOCK_LINES]
            room = min(room, GRANT_BYTES * items.BLOCK_LINES // (len(block) + 1))
        return max(room, 1)

    def _assign(
        self, node: str, allocation: Allocation, spans: list[Span], gang: list[grants.GangHost]
    ) -> None:
        table, turn = self._table, self._turn
        # Ids start above those of earlier epochs, of which a recovered ledger may know nothing.
        id = max(table.summary.last_grant, turn.term >> 32 << 32) + 1
        turn.do(commands.Assign(id, node, allocation, spans))
        grant = table.grants[id]
        self.book(grant)
        environments: dict[bytes, int] = {}
        runs: list[grants.Run] = []
        for run in grant.runs:
            job = table.jobs[run.job]
            progress, spec, stop = job.progress, job.spec, run.first + run.count
            runs.append(
                grants.Run(
                    run.job,
                    progress.key,
                    progress.user,
                    spec.program,
                    environments.setdefault(progress.environment, len(environments)),
                    indexes.between(progress.parts, run.first, stop),
                    run.attempt,
                    items.select(spec.items, run.first, stop) if spec.items else [],
                    spec.lost_after if run.leased else None,
                )
            )
            self._meters.queue_wait.observe(max(turn.wall - progress.submitted, 0.0), run.count)
        opened = [self._vault.open(table.environments[digest]) for digest in environments]
        binding = _binding_type(table.jobs[spans[0][0]].spec.needs.binding)
        turn.send(self._roster.sessions[node], grants.Grant(id, allocation, opened, runs, binding, gang))

    def book(self, grant: Grant) -> None:
        started = self._turn.now - max(self._turn.wall - grant.since, 0.0)
        self._scheduler.book(grant.id, grant.node, grant.user, grant.allocation, started, grant.time_limit)


def _first_queued(job: Job) -> tuple[int, int]:
    progress = job.progress
    for start, stop, cell in progress.tasks.runs(progress.cursor, progress.tasks.size):
        if cell & cells.STATE == cells.QUEUED:
            progress.cursor = start
            return start, stop
    raise RuntimeError(f"job {progress.id} was placed, and has no queued task")


def _packs_with_others(spec: JobSpec, first: JobSpec | None = None) -> bool:
    """A grant has one patience and one time limit, and somebody at a terminal should wait for nobody."""
    first = first or spec
    same = (spec.lost_after, spec.program.time_limit) == (first.lost_after, first.program.time_limit)
    return same and not (spec.gang or spec.each_node or spec.rerun_lost or spec.program.attached)


def _weight(environment: bytes, spec: JobSpec) -> int:
    return len(environment) + sum(map(len, spec.program.argv)) + len(spec.program.script or b"")


def _binding_type(binding: str | None) -> Literal["set", "env", "pe"] | None:
    return parse_binding(binding).type if binding else None
