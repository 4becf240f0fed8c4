"""Requests that add jobs or steer them."""

import msgspec
from msgspec.structs import replace

from ...protocol import limits, local
from ...protocol.errors import CoveyError, DeniedError, NotFoundError, RefusedError
from ...protocol.job import JobSpec
from ...protocol.views import Explanation
from ..dispatch import demand_for
from ..jobs import attempts, cells, commands, indexes, steering
from ..jobs.describe import some_of
from ..jobs.records import Job, Progress
from ..jobs.table import broken_dependency
from ..placement.scheduler import Scheduler
from ..roster import Roster
from ..tracking import Tracker
from ..turn import Turn
from ..vault import Vault
from .catalog import Catalog
from .privacy import may_touch

_REASONS_SHOWN = 8


class ImpossibleError(RefusedError):
    """No node that has joined so far could run the job."""


class JobRequests:
    def __init__(
        self,
        turn: Turn,
        catalog: Catalog,
        vault: Vault,
        scheduler: Scheduler,
        roster: Roster,
        tracker: Tracker,
    ) -> None:
        self._turn, self._table, self._catalog, self._vault = turn, turn.table, catalog, vault
        self._scheduler, self._roster, self._tracker = scheduler, roster, tracker

    def known(self, user: str, specs: list[JobSpec]) -> dict[str, int]:
        """The jobs that these tokens have made already."""
        tokens = self._table.tokens
        found = self._catalog.history.tokens(user, [spec.token for spec in specs])
        return found | {spec.token: id for spec in specs if (id := tokens.get((user, spec.token)))}

    def enqueue(self, user: str, specs: list[JobSpec]) -> list[int]:
        known = self.known(user, specs)
        new = list({spec.token: spec for spec in reversed(specs) if spec.token not in known}.values())[::-1]
        self._check_room(user, len(new))
        if sum(len(spec.after_ok) + len(spec.after_any) for spec in new) > limits.DEPENDENCIES_PER_REQUEST:
            raise RefusedError(
                f"these jobs have over {limits.DEPENDENCIES_PER_REQUEST:,} dependencies in all; "
                "submit fewer at once, or let them wait for one job that waits for the rest"
            )
        wanted = list({id: None for spec in new for id in (*spec.after_ok, *spec.after_any)})
        others = self._catalog.lookup(wanted)
        for id in wanted:
            if id not in others:
                raise self._catalog.missing(id)
        shapes = [(spec.needs, spec.gang, spec.each_node, spec.queue_anyway) for spec in new]
        examples = dict(zip(shapes, new, strict=True))
        targets = {shape: self._check_fit(user, spec) for shape, spec in examples.items()}
        for spec, shape in zip(new, shapes, strict=True):
            known[spec.token] = self._add(user, spec, targets[shape], others)
        return [known[spec.token] for spec in specs]

    def _check_room(self, user: str, count: int) -> None:
        if count and self._roster.cluster.shutdown:
            raise RefusedError("the cluster has shut down, because its watchdog client has gone")
        for whose, held, limit in (
            (f"{user} has", self._table.jobs_of.get(user, 0), limits.UNFINISHED_JOBS_PER_USER),
            ("the cluster has", len(self._table.jobs), limits.UNFINISHED_JOBS),
        ):
            if held + count > limit:
                raise RefusedError(
                    f"{whose} {held:,} unfinished jobs, and the limit is {limit:,}; "
                    "wait for some to end, or submit many tasks as one job with --array or --each"
                )

    def _check_fit(self, user: str, spec: JobSpec) -> tuple[str, ...]:
        """Refuses what no node could run. Gives the nodes of an --each-node job."""
        demand = demand_for(spec, user)
        if (spec.each_node or not spec.queue_anyway) and (reasons := self._scheduler.impossible(demand)):
            way_out = (
                ""
                if spec.each_node
                else "\nChange the request, or use --queue-anyway to wait for such a node."
            )
            raise ImpossibleError(_spell_out(reasons) + way_out)
        if not spec.each_node:
            return ()
        nodes = sorted(filter(self._roster.usable, self._scheduler.eligible(demand)), key=self._roster.name)
        if not nodes:
            raise ImpossibleError(
                "none of the nodes that could run the job takes work now; see `covey status`"
            )
        return tuple(nodes)

    def _add(self, user: str, spec: JobSpec, targets: tuple[str, ...], others: dict[int, Progress]) -> int:
        id = self._table.summary.last_job + 1
        digest, sealed = self._vault.seal(spec.environment)
        after = spec.after_ok + spec.after_any
        awaited = [others[other] for other in dict.fromkeys(after)] if after else ()
        self._turn.do(
            commands.Add(
                id,
                f"{id}-{self._turn.term:x}",
                user,
                replace(spec, environment=b""),
                digest,
                None if digest in self._table.environments else sealed,
                targets,
                tuple(other.id for other in awaited if not other.concluded) if after else (),
            )
        )
        for other in awaited:
            if other.concluded and (reason := broken_dependency(spec, other)):
                self._turn.do(
                    commands.Steer(id, "cancel", 0, self._table.jobs[id].progress.tasks.size, reason)
                )
                break
        return id

    def control(self, caller: local.Caller, request: local.Control) -> list[local.Failure | None]:
        failures: list[local.Failure | None] = []
        for number, target in enumerate(request.targets):
            try:
                self._steer(caller, request, target, number)
                failures.append(None)
            except CoveyError as error:
                failures.append(local.Failure(error.kind, str(error)))
        return failures

    def _steer(self, caller: local.Caller, request: local.Control, target: local.Target, number: int) -> None:
        progress, action = self._catalog.progress(target.job), request.action
        if not may_touch(caller, progress):
            raise DeniedError(
                f"job {progress.id} belongs to {progress.user}; only they and root may change it"
            )
        start, stop = _span(progress, target)
        retry = action in ("retry", "retry_lost")
        if not retry and progress.id not in self._table.jobs:
            return
        job = self._catalog.job(progress.id)
        if job.spec.gang:
            start, stop = 0, progress.tasks.size
        if retry:
            token, _, done = progress.retry_token.rpartition(" ")
            if not (request.token and token == request.token and number <= int(done)):
                self._check_retry(progress, bool(job.spec.gang), action, start, stop)
                self._check_dependencies(job)
                if action == "retry":
                    self._check_dead(progress, start, stop)
                self._revive(progress.id)
                self._turn.do(commands.Steer(progress.id, action, start, stop, f"{request.token} {number}"))
        else:
            self._turn.do(commands.Steer(progress.id, action, start, stop, f"cancelled by {caller.user}"))
            if action == "hold":
                for node in dict.fromkeys(grant.node for grant in job.grants.values()):
                    self._tracker.recall(node, job)

    def _check_retry(
        self, progress: Progress, gang: bool, action: commands.Action, start: int, stop: int
    ) -> None:
        states = {cell & cells.STATE for _, _, cell in progress.tasks.runs(start, stop)}
        lost = not states.isdisjoint((cells.SILENT, cells.LOST))
        if gang and progress.unfinished:
            raise RefusedError(f"the tasks of job {progress.id} start together; retry it once all have ended")
        if states.isdisjoint(steering.CHANGES[action]) or (gang and lost and action == "retry"):
            if lost:
                raise RefusedError(
                    f"job {progress.id} has lost tasks, which may still be alive; "
                    f"`covey retry --lost {progress.id}` runs them again all the same"
                )
            raise RefusedError(f"job {progress.id} has no failed or cancelled task to retry")
        if not set(progress.targets[start:stop]) <= self._table.nodes.keys():
            raise RefusedError(f"a node of job {progress.id} has been forgotten; submit the job again")

    def _check_dependencies(self, job: Job) -> None:
        id, after_ok = job.progress.id, [] if job.progress.started else list(job.spec.after_ok)
        for other in self._catalog.lookup(after_ok).values():
            if other.concluded and broken_dependency(job.spec, other):
                raise RefusedError(
                    f"job {id} is to run after job {other.id} has succeeded, which ended as "
                    f"{other.final_state}; run `covey retry {other.id}` first"
                )

    def _check_dead(self, progress: Progress, start: int, stop: int) -> None:
        for run in attempts.unconfirmed(self._table, progress.id):
            shared = progress.tasks.runs(max(start, run.first), min(stop, run.first + run.count))
            if any(cell & cells.STATE == cells.CANCELLED for _, _, cell in shared):
                raise RefusedError(
                    f"job {progress.id} was cancelled while its node was silent, and may still be alive; "
                    f"`covey retry --lost {progress.id}` runs it again all the same"
                )

    def _revive(self, id: int) -> None:
        if id in self._table.jobs:
            return
        job, history = self._catalog.job(id), self._catalog.history
        spec = job.spec if id in self._table.retired else history.with_items(job.spec, id)
        sealed = job.environment or history.environment(job.progress.environment)
        self._turn.do(commands.Revive(spec, msgspec.msgpack.encode(job.progress), sealed))


def _span(progress: Progress, target: local.Target) -> tuple[int, int]:
    if target.first is None:
        return 0, progress.tasks.size
    last = target.first if target.last is None else target.last
    start, stop = (
        indexes.count_below(progress.parts, target.first),
        indexes.count_below(progress.parts, last + 1),
    )
    if start >= stop:
        which = str(last) if last == target.first else f"from {target.first} to {last}"
        raise NotFoundError(f"job {progress.id} has no task {which}; `covey tasks {progress.id}` lists them")
    return start, stop


def _spell_out(explanation: Explanation) -> str:
    alike: dict[str, list[str]] = {}
    for name, reasons in explanation.nodes.items():
        alike.setdefault("; ".join(reasons), []).append(name)
    lines = [f"  {some_of(names)}: {reasons}" for reasons, names in alike.items() if reasons]
    if len(lines) > _REASONS_SHOWN:
        lines[_REASONS_SHOWN:] = [f"  and {len(lines) - _REASONS_SHOWN} more kinds of node"]
    return "\n".join([explanation.summary, *lines])
