"""Holds the cluster to its promises, by what the tasks really did."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from covey.coordinator.jobs import cells, indexes
from covey.protocol.job import ALL_CPUS, Allocation, Ending

from ..ledger_faults import require
from .books import Books


@dataclass(eq=False, slots=True)
class Life:
    """One process of one task."""

    plan: Any
    index: int
    attempt: int
    host: Any
    allocation: Allocation
    alive: bool = True
    code: int | None = None  # if it exited by itself
    unwatched: bool = False  # its keeper died, so its outcome may be gone


class Judge:
    def __init__(self, world):
        self.books = Books(world, self)
        self.plans = {}  # by token
        self.alive = {}
        self.lives = []
        self.evicting = set()  # names of nodes that were drained with a deadline
        self.disowned = set()  # ids of nodes that an operator called gone for good, truly or not
        self.seen = Counter()
        self._world = world

    def plan_of(self, run):
        return self.plans[run.program.argv[1].decode()]

    def started(self, host, grant, run, at):
        plan = self.plan_of(run)
        life = Life(plan, run.indexes[at], run.attempt, host, grant.allocation)
        self._world.trace(f"{host} starts {run.job}.{life.index}, attempt {run.attempt}, of grant {grant.id}")
        job = self.books.job(run.job)
        require(job and job.spec.token == plan.spec.token, "only a job that is on record runs")
        require(grant.environments[run.environment] == plan.spec.environment, "a task has its environment")
        require(
            run.items[at:][:1] == [b"line %d" % life.index][: len(plan.spec.items)], "a task has its line"
        )
        require(not plan.spec.held or plan.released or plan.retried, "a held job does not start")
        self._check_repeat(life, plan.lives.setdefault(life.index, []))
        self._check_place(life, job)
        self._check_turn(life)
        plan.lives[life.index].append(life)
        self.lives.append(life)
        self.alive[life] = None
        self._check_room(host)
        return life

    def _accounted(self, life):
        """Whether nobody has told covey to take it for dead."""
        return not life.plan.retried_lost and life.host.id not in self.disowned

    def _check_repeat(self, life, earlier):
        plan, spec = life.plan, life.plan.spec
        allowed = (1 + spec.retries + spec.rerun_lost) * (1 + plan.retried)
        require(len(earlier) < allowed, "a task runs no more often than its owner asked")
        for old in earlier:
            self.seen["further attempt"] += 1
            require(old.attempt != life.attempt, "each run of a task has its own attempt number")
            if self._accounted(old) and self._accounted(life):
                require(not old.alive, "the old attempt is dead before the new one starts")
                require(old.attempt < life.attempt, "attempts come in order")

    def _check_place(self, life, job):
        spec, host, allocation = life.plan.spec, life.host, life.allocation
        needs, offer = spec.needs, host.info.offer
        fits = (not needs.hosts or host.name in needs.hosts) and set(needs.labels) <= set(offer.labels)
        require(fits, "a task starts only on a host that it asked for")
        millicpus = 1000 * len(offer.cpus) if needs.millicpus == ALL_CPUS else needs.millicpus
        got = len(allocation.cpus) * allocation.share, allocation.memory, len(allocation.gpus)
        require(got == (millicpus, needs.memory, needs.gpus), "a task gets what it asked for")
        require(allocation.resources == needs.resources, "a task gets what it asked for")
        if spec.each_node:
            require(job.progress.targets[life.index - 1] == host.id, "each node runs its own task")
        if spec.gang:
            gated = any(grant.gated for grant in job.grants.values())
            mine = cells.attempts(job.progress.tasks.get(life.index)) == life.attempt
            require(
                not (gated and mine and self._accounted(life)), "a gang starts once all its hosts are ready"
            )

    def _check_turn(self, life):
        plan, spec = life.plan, life.plan.spec
        # A task that was cancelled on a silent node has ended for covey, and may yet be alive.
        if spec.limit and not plan.cancelled and self._accounted(life):
            running = sum(other.plan is plan and self._accounted(other) for other in self.alive)
            require(running < spec.limit, "a job keeps to its limit")
        for id in (*spec.after_ok, *spec.after_any):
            other = self.plans[self.books.job(id).spec.token]
            if not other.retried and not other.cancelled:
                alive = any(each.plan is other and self._accounted(each) for each in self.alive)
                require(
                    self.books.job(id).progress.concluded and not alive, "a job waits for its dependencies"
                )
            if id in spec.after_ok:
                good = sum(any(each.code == 0 for each in lives) for lives in other.lives.values())
                require(good == self.books.job(id).progress.tasks.size, "--after-ok waits for success")

    def _check_room(self, host):
        offer, used = host.info.offer, Counter()
        for allocation in (life.allocation for life in self.alive if life.host is host):
            used.update(dict.fromkeys(allocation.cpus, allocation.share), memory=allocation.memory)
            used.update(
                [*allocation.gpus, *(name for name, count in allocation.resources for _ in range(count))]
            )
        room = Counter(dict.fromkeys(offer.cpus, 1000) | dict.fromkeys(offer.gpus, 1) | dict(offer.resources))
        room["memory"] = offer.memory
        require(used <= room, "no CPU or other resource is promised twice")

    def killed(self, life, ending):
        plan, spec = life.plan, life.plan.spec
        self.seen[f"killed: {ending.name}"] += 1
        asked = {
            Ending.CANCELLED: plan.cancelled or plan.retried_lost,
            Ending.EVICTED: spec.gang or life.host.name in self.evicting or life.host.id in self.disowned,
            Ending.LEASE_EXPIRED: spec.rerun_lost,
            Ending.TIME_LIMIT: spec.program.time_limit,
        }
        require(asked[ending], f"covey's own troubles kill no work ({ending.name})")

    def ended(self, life, code):
        life.alive, life.code = False, code
        del self.alive[life]

    def keeper_died(self, host):
        for life in self.lives:
            life.unwatched |= life.host is host

    # What covey says of tasks

    def _life(self, plan, index, attempt):
        return next((life for life in plan.lives.get(index, ()) if life.attempt == attempt), None)

    def recorded(self, job, block):
        plan = self.plans[job.spec.token]
        numbers = indexes.between(job.progress.parts, block.first, block.first + len(block.outcomes))
        for index, outcome in zip(numbers, block.outcomes, strict=True):
            self.seen[f"outcome: {outcome.ending.name}"] += 1
            life = self._life(plan, index, block.attempt)
            if block.state == cells.SUCCEEDED or outcome.ending is Ending.EXITED:
                true = life and (life.code, life.host.id) == (outcome.exit_code, block.node)
                require(true and (block.state == cells.SUCCEEDED) == (life.code == 0), "results are true")
            elif life and block.state != cells.CANCELLED and self._accounted(life):
                require(not life.alive, "a task that is on record as dead is dead")

    def shown(self, plan, task):
        """A client was told this."""
        if task.state == "succeeded":
            life = self._life(plan, task.index, task.attempt)
            require(life and life.code == 0 and life.host.name == task.node, "results are true")
        require(task.item in (None, b"line %d" % task.index), "a task is shown with its line")

    def check_ending(self, plan, tasks):
        """Once all is quiet, a task whose outcome nothing could destroy is on record as it really ended."""
        spec = plan.spec
        untouched = not (plan.cancelled or plan.retried or spec.gang or spec.rerun_lost)
        for task in tasks:
            self.shown(plan, task)
            require(task.state not in ("queued", "held", "running"), "no task stays between states")
            last = (plan.lives.get(task.index) or [None])[-1]
            if untouched and last and last.code is not None and not last.unwatched and self._accounted(last):
                true = task.attempt > last.attempt or task.exit_code == last.code
                require(true, "the true result replaces `lost`")
