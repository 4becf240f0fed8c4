"""One seed: a cluster forms, works under faults, and must then finish everything."""

import zlib
from dataclasses import dataclass

from covey.coordinator.jobs import cells
from covey.protocol import local
from covey.protocol.views import TaskPage

from ..ledger_faults import Violation, require
from ..world import Network, World
from .faults import Faults
from .gossip import GossipWorld
from .host import Host, make_offer
from .judge import Judge
from .workload import Workload

_PATIENCE_S = 150.0


class TracedWorld(World):
    def __init__(self, seed, tracing):
        super().__init__(seed)
        self._tracing = tracing

    def trace(self, what):
        if self._tracing:
            print(f"{self.now:9.4f} {what}")


class Cluster:
    def __init__(self, seed, size=None, trace=False):
        self.world = world = TracedWorld(seed, trace)
        random = world.random
        self.network = Network(world, random.choice((0.0002, 0.0002, 0.005)))
        self.sync = random.choice((0.0002, 0.01))
        self.ledger_tuning = {
            "fragment_bytes": random.choice((700, 1 << 20)),
            "tail_bytes": random.choice((0, 1 << 20)),
        }
        self.preparing_steps = random.choice((1, 500))
        self.gossip = GossipWorld(world, self.network)
        self.judge = Judge(world)
        self.hosts, self.ledgers, self.cuts = {}, {}, {}
        size = size or random.choice((1, 2, 3, 3, 3, 3, 3, 3, 4, 4, 4, 5, 7))
        self.names = [f"n{number + 1}" for number in range(size)]
        self.workload = Workload(self)
        self._forgets_early = world.chance(0.7)  # else a reinstalled host first takes over its name
        for name in self.names:
            world.after(random.uniform(0, 0.1), self.add(name, make_offer(random), size // 2 + 1).power_on)

    def add(self, name, offer, expect):
        host = Host(self, name, offer, expect)
        self.hosts[host.id] = host
        self.world.trace(f"{name} is {host.id}")
        return host

    def close(self):
        for host in self.hosts.values():
            host.folder.close()

    @property
    def present(self):
        return [host for host in self.hosts.values() if not host.scrapped]

    @property
    def leader(self):
        leading = [c for host in self.hosts.values() if (c := host.coordinator) and c.replica.leader]
        return max(leading, key=lambda coordinator: coordinator.replica.leader.turn.term, default=None)

    def redundant(self):
        """Whether there are three voters or more, all of them up to date, and no change is under way."""
        if not (leader := self.leader):
            return False
        standing, raft = leader.replica.standing, self.ledgers[leader.host.id].replica.raft
        return (
            len(standing.voters) in (3, 5)
            and standing.voters == standing.coordinators
            and raft.may_change_voters
            and all(
                (replica := (ledger := self.ledgers[voter.node]).replica)
                and ledger.saved.promise.identity == replica.raft.promise.identity == voter.identity
                and replica.raft.term == raft.term
                and min(replica.raft.commit, ledger.saved.last) >= raft.log.voters_index
                for voter in raft.log.voters
            )
        )

    def apply_cuts(self):
        self.network.heal()
        self.gossip.cuts.clear()
        for *sides, both_ways in self.cuts.values():
            self.network.cut(*([host.id for host in side] for side in sides), both_ways)
            self.gossip.partition(*([host.gossip for host in side] for side in sides), both_ways)

    def set_noise(self, loss, duplication, straggling):
        network, gossip = self.network, self.gossip
        network.loss, network.duplication, network.straggling = loss, duplication, straggling
        gossip.loss, gossip.duplication = loss, duplication

    def eventually(self, condition, rule, step=0.1):
        end = self.world.now + _PATIENCE_S
        while not condition():
            if self.world.now > end:
                raise Violation(f"{rule}: {self._backlog()}")
            self.world.run(step)

    def form(self):
        self.eventually(lambda: self.judge.books.table.summary.cluster.ready, "a cluster forms")

    def _backlog(self):
        table, leader = self.judge.books.table, self.leader
        jobs = {id: job.progress.tally for id, job in table.jobs.items()}
        requests = list(self.workload.unanswered.values())[:3]
        return f"leader {leader and leader.host}, jobs {jobs}, grants {list(table.grants)}, asked {requests}"

    # The end

    def finish(self):
        self.eventually(self._tidy_up, "all work ends once the faults stop", step=0.25)
        for plan in self.workload.acknowledged:
            self._check_ending(plan)
        self.eventually(self._quiet, "all work ends once the faults stop", step=0.02)
        self.eventually(self._voters_agree, "all voters reach the same table", step=0.02)
        expect = self.judge.books.table.summary.cluster.expect
        require(expect == len(self.names) // 2 + 1, "the cluster keeps its founders' settings")
        for node in self.leader.replica.standing.voters:
            self.judge.books.compare_store(self.hosts[node].folder.store)

    def _tidy_up(self):
        """Undo what people did that would keep work waiting for good. Gives whether all is done."""
        table, workload, leader = self.judge.books.table, self.workload, self.leader
        if any(
            isinstance(request, local.Control | local.Maintain) for request in workload.unanswered.values()
        ):
            return False
        for job in table.jobs.values():
            if job.progress.tally[cells.HELD] and (plan := self.judge.plans[job.spec.token]).id:
                workload.control(plan, "release")
        for id, node in table.nodes.items():
            if self.hosts[id].scrapped and (node.replaced or self._forgets_early):
                workload.ask("root", local.Maintain("forget", node.info.name))
            elif node.drained or (leader and id in leader.replica.leader.roster.set_aside):
                workload.ask("root", local.Maintain("resume", node.info.name))
        return self._quiet()

    def _quiet(self):
        table = self.judge.books.table
        return not (table.jobs or table.grants or self.judge.alive or self.workload.unanswered) and all(
            host.agent.in_session and not host.keeper.table.state().grants for host in self.present
        )

    def _check_ending(self, plan):
        size, listed = self.judge.books.job(plan.id).progress.tasks.size, []

        def check(page):
            require(len(page.tasks) == size and page.cursor is None, "every task is listed once")
            self.judge.check_ending(plan, page.tasks)
            listed.append(sorted(page.tasks, key=lambda task: task.index))
            require(listed[0] == listed[-1], "`tasks` and `results` say the same")

        for request in local.Tasks(plan.id), local.Results(plan.id):
            self.workload.ask(plan.user, request, TaskPage, check)

    def _voters_agree(self):
        voters = (
            [self.hosts[node].coordinator for node in self.leader.replica.standing.voters]
            if self.leader
            else []
        )
        return voters and all(voter and self.judge.books.compare(voter.replica) for voter in voters)


@dataclass(frozen=True)
class Summary:
    fingerprint: int
    seconds: float
    seen: dict


def simulate(seed, trace=False, only=()):
    """Raises if anything goes wrong. `only` names the kinds of fault, in place of the seed's own mix."""
    cluster = Cluster(seed, trace=trace)
    world, judge, faults = cluster.world, cluster.judge, Faults(cluster, only)
    try:
        if world.chance(0.85):
            cluster.form()
        else:
            world.run(world.random.random(), lambda: judge.books.terms)
            faults.strike()
        seconds = world.random.choice((2.0, 5.0, 10.0, 16.0))
        cluster.workload.run(seconds, world.random.randint(8, 30))
        faults.run(seconds)
        faults.stop()
        cluster.workload.stop()
        cluster.finish()
    finally:
        cluster.close()
    judge.seen.update(
        jobs=len(cluster.workload.acknowledged), tasks=len(judge.lives), terms=len(judge.books.terms)
    )
    history = repr([(life.plan.spec.token, life.index, life.host.id, life.code) for life in judge.lives])
    return Summary(zlib.crc32(f"{world.steps} {history}".encode()), world.now, dict(judge.seen))
