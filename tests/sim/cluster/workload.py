"""People at work: they submit all kinds of jobs, steer them, look at them, and look after the nodes."""

from copy import copy
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from covey.protocol import items, local
from covey.protocol.job import ALL_CPUS, JobSpec, Needs, Program
from covey.protocol.views import JobDetail, JobView, Receipt, TaskPage

from ..ledger_faults import require

USERS = ("ann", "bob")
_SECONDS = {b"short": (0.0005, 0.01), b"medium": (0.05, 0.6), b"long": (1.0, 4.0), b"endless": (8.0, 30.0)}


@dataclass(eq=False, slots=True)
class Plan:
    """A job as its owner meant it, how its tasks behave, and what the owner has asked for since."""

    spec: JobSpec
    user: str
    failing: float = 0.0  # the share of runs that exit with 1
    straggling: float = 0.0  # and that take far longer than the others
    grace: float = 0.001  # from SIGTERM to the end
    lacking: tuple[str, ...] = ()  # hosts without its directory
    id: int | None = None  # once acknowledged
    cancelled: bool = False
    released: bool = False
    retried: int = 0
    retried_lost: bool = False
    lives: dict = field(default_factory=dict)  # by index

    def behaviour(self, random):
        kind = b"endless" if random.random() < self.straggling else self.spec.program.argv[0]
        return random.uniform(*_SECONDS[kind]), int(random.random() < self.failing)


class Client:
    """One request. If its agent dies it asks again, of any agent."""

    def __init__(self, workload, user, request, result_type, then):
        self.caller = local.Caller(user, root=user == "root", operator=user == "root")
        self.asked = set()
        self._workload, self._request, self._type, self._then = workload, request, result_type, then
        self._agent = None
        workload.unanswered[self] = request
        self._ask()

    def _ask(self):
        cluster = self._workload.cluster
        agents = [host.agent for host in cluster.hosts.values() if host.agent]
        if cluster.cuts and self._workload.picky:
            cut_off = [host.agent for sides in cluster.cuts.values() for host in min(sides[:2], key=len)]
            agents = [agent for agent in agents if agent not in cut_off] or agents
        if not agents:
            self.agent_gone()
            return
        self._agent = agent = cluster.world.random.choice(agents)
        agent.clients[self] = None
        agent.process.after(0, lambda: agent.relay.ask(self, copy(self._request), 0, cluster.world.now))

    def agent_gone(self):
        self._workload.cluster.world.after(0.3, self._ask)

    def answer(self, reply, _):
        del self._agent.clients[self], self._workload.unanswered[self]
        if reply.error:
            self._workload.cluster.world.trace(f"{self._request} is refused: {reply.error.message}")
            require(reply.error.kind != "not_found" or not _names_a_job(self._request), "no job is lost")
        elif self._then:
            self._then(msgspec.msgpack.decode(reply.result, type=self._type))


def _names_a_job(request):
    return not isinstance(request, local.Maintain)


class Workload:
    def __init__(self, cluster):
        self.cluster, self.world, self.judge = cluster, cluster.world, cluster.judge
        self.random = random = cluster.world.random
        self.acknowledged = []
        self.unanswered = {}
        self.stopped = False
        self.picky = self.world.chance(0.7)  # they ask no node that is cut off
        # Each seed has its own mix, since an even mix of everything hides what needs one thing many times.
        shapes = [self._single, self._array, self._each, self._each_node, self._gang]
        self._shapes = random.sample(shapes, random.randint(1, len(shapes)))
        self._kinds = random.sample(list(_SECONDS), random.randint(1, len(_SECONDS)))
        rates = (
            "retries",
            "rerun_lost",
            "after",
            "needs",
            "lacking",
            "failing",
            "limit",
            "time_limit",
            "held",
        )
        self._rates = {name: random.choice((0, 0.2, 0.6)) for name in rates}
        others = [self.cancel, self.hold, self.release, self.retry, self.drain, self.resubmit, self.read]
        self._acts = [self.submit] * 3 + random.sample(others, random.randint(1, len(others)))

    def run(self, seconds, count):
        self.submit()
        for _ in range(count):
            self.later(self.random.uniform(0, seconds), self.random.choice(self._acts))

    def later(self, delay, act, *arguments):
        self.world.after(delay, lambda: self.stopped or act(*arguments))

    def stop(self):
        self.stopped = True
        for host in self.cluster.present:
            for runner in host.runners.values():
                runner.hurry()

    def ask(self, user, request, result_type=object, then=None):
        self.world.trace(f"{user} asks {request}")
        Client(self, user, request, result_type, then)

    def _sometimes(self, option):
        return self.world.chance(self._rates[option])

    # Submitting

    def submit(self):
        user, shape = self.random.choice(USERS), self.random.choice(self._shapes)
        kind = self.random.choice(self._kinds)
        count = self.random.randint(1, 12 if kind == b"short" else 2) if shape == self._single else 1
        needs = self._needs() if self._sometimes("needs") else Needs()
        self.enqueue([self._plan(user, kind, needs, **shape(kind)) for _ in range(count)])

    def submit_urgent(self):
        """A job that is likely to start at once, and to outlast a fault."""
        plan = self._plan(USERS[0], b"endless", Needs(millicpus=100))
        plan.spec = replace(plan.spec, priority=9, lost_after=3.5, rerun_lost=self.random.randrange(2))
        self.enqueue([plan])
        return plan

    def enqueue(self, plans):
        def acknowledged(receipts):
            for plan, id in zip(plans, [each.id for each in receipts], strict=True):
                job = self.judge.books.job(id)
                require(job and job.spec.token == plan.spec.token, "an acknowledged job is committed")
                require(plan.id in (None, id), "a token makes one job")
                if plan.id is None:
                    plan.id = id
                    self.acknowledged.append(plan)

        self.judge.plans.update((plan.spec.token, plan) for plan in plans)
        self.ask(plans[0].user, local.Enqueue([plan.spec for plan in plans]), list[Receipt], acknowledged)

    def resubmit(self):
        if self.judge.plans:
            self.enqueue([self.random.choice(list(self.judge.plans.values()))])

    def _plan(self, user, kind, needs, **shape):
        random, sometimes, names = self.random, self._sometimes, self.cluster.names
        token = f"{random.getrandbits(40):x}"
        limit = random.choice((0.009, 2.0, 6.0)) if sometimes("time_limit") else None
        spec = JobSpec(
            *(token, kind.decode(), Program((kind, token.encode()), b"/", time_limit=limit)),
            *(b"A=%d\0" % random.randrange(3), needs),
            priority=random.choice((0, 0, 5)),
            held=sometimes("held") and self.world.chance(0.3),
            retries=random.randint(1, 2) * sometimes("retries"),
            lost_after=random.choice((3.5, 3.5, 10.0)),
            rerun_lost=random.randint(1, 2) * sometimes("rerun_lost"),
            **shape,
        )
        if self.acknowledged and sometimes("after"):
            spec = replace(spec, **{random.choice(("after_ok", "after_any")): (self._pick().id,)})
        if (spec.array or spec.items) and sometimes("limit"):
            spec = replace(spec, limit=random.randint(1, 3))
        return Plan(
            *(spec, user, random.choice((0.1, 0.7)) * sometimes("failing")),
            *(random.choice((0, 0, 0.03)), random.choice((0.001, 0.001, 3.0))),
            tuple(random.sample(names, random.randint(1, len(names)))) if sometimes("lacking") else (),
        )

    def _needs(self):
        random, name = self.random, self.random.choice(self.cluster.names)
        return random.choice(
            (
                *(Needs(millicpus=2000), Needs(millicpus=400), Needs(millicpus=ALL_CPUS)),
                *(Needs(memory=3 << 30), Needs(gpus=1), Needs(resources=(("licence", 1),))),
                *(Needs(hosts=(name,)), Needs(prefer=((name, 1),)), Needs(labels=(("rack", "a"),))),
            )
        )

    def _size(self, kind):
        return self.random.randint(2, {b"short": 80, b"medium": 8, b"long": 3, b"endless": 2}[kind])

    def _single(self, kind):
        return {}

    def _array(self, kind):
        return {"array": ((self.random.choice((1, 7)), self._size(kind), self.random.choice((1, 3))),)}

    def _each(self, kind):
        return {"items": tuple(items.pack([b"line %d" % (at + 1) for at in range(self._size(kind))]))}

    def _each_node(self, kind):
        return {"each_node": True}

    def _gang(self, kind):
        return {"gang": self.random.randint(1, min(3, len(self.cluster.names)))}

    # Steering

    def _pick(self):
        """Mostly a job that is in motion."""
        table = self.judge.books.table
        placed = [plan for plan in self.acknowledged if (job := table.jobs.get(plan.id)) and job.grants]
        return self.random.choice(
            self.random.choice((placed, placed, self.acknowledged[-3:], ())) or self.acknowledged
        )

    def control(self, plan, action, first=None, last=None, then=None):
        plan.cancelled |= action == "cancel"
        plan.released |= action == "release"
        plan.retried += action.startswith("retry")
        plan.retried_lost |= action == "retry_lost"
        token = f"{self.random.getrandbits(40):x}"
        request = local.Control(action, [local.Target(plan.id, first, last)], token)
        self.ask(plan.user, request, list[local.Failure | None], then)

    def _steer(self, action, plan=None):
        if self.acknowledged:
            first = self.random.randint(0, 10)
            span = (first, first + self.random.choice((0, 5, 40))) if self.world.chance(0.3) else ()
            self.control(plan := plan or self._pick(), action, *span)
        return plan

    def cancel(self):
        if (plan := self._steer("cancel")) and self.world.chance(0.3):
            self.later(self.random.choice((0.001, 1.0, 6.0)), self._steer, "retry", plan)

    def hold(self):
        if plan := self._steer("hold"):
            self.later(self.random.choice((0.001, 1.0)), self._steer, "release", plan)

    def release(self):
        self._steer("release")

    def retry(self):
        self._steer(self.random.choice(("retry", "retry", "retry_lost")))

    def fret(self, plan):
        """Its node has just fallen silent."""
        actions = self.random.choice(
            ((), ("cancel",), ("cancel", "retry"), ("retry_lost",), ("hold", "retry"))
        )
        delay = 0.0
        for action in actions if plan.id else ():
            delay += self.random.choice((0.1, plan.spec.lost_after + 2))
            self.later(delay, self._steer, action, plan)

    def drain(self):
        name, deadline = self.random.choice(self.cluster.names), self.random.choice((None, 0, 1.0))
        if deadline is not None:
            self.judge.evicting.add(name)
        self.ask("root", local.Maintain("drain", name, deadline))
        self.later(self.random.uniform(0, 3), self.ask, "root", local.Maintain("resume", name))

    # Reading

    def read(self):
        if not self.acknowledged:
            return
        plan, known = self._pick(), {plan.id for plan in self.acknowledged}

        def listed(views):
            require(known <= {view.id for view in views}, "no job is lost")

        def shown(view):
            succeeded = sum(any(life.code == 0 for life in lives) for lives in plan.lives.values())
            require(min(view.counts.values()) >= 0, "counts are not negative")
            require(view.counts["succeeded"] <= succeeded, "results are true")

        def paged(page):
            for task in page.tasks:
                self.judge.shown(plan, task)

        for request in (
            (local.Jobs("all", detail=self.world.chance(0.5)), list[JobView], listed),
            (local.Show(plan.id), JobDetail, shown),
            (local.Watch(plan.id, timeout=self.random.choice((None, 0.5))), JobView, shown),
            (local.Tasks(plan.id), TaskPage, paged),
            (local.Results(plan.id), TaskPage, paged),
            *((local.Why(plan.id),), (local.Wait([plan.id]),), (local.Usage(),), (local.Events(),)),
        ):
            self.ask(plan.user, *request)
