"""Ledgers under random faults, with safety checked at each step and progress at the end.

`python -m tests.sim.ledger_faults FIRST LAST` runs those seeds.
"""

import sys
import zlib
from collections import deque

from covey.coordinator.ledger.interface import Standing
from covey.coordinator.ledger.records import Voter, epoch_of, founded, recovery_term
from covey.coordinator.ledger.voters import wanted

from .ledger import SimLedger
from .world import Network, World

EMPTY = (0, 0)


class Violation(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


class DigestMachine:
    """Its state is the last index and a digest of every entry so far."""

    def __init__(self, cluster, ledger, saved):
        self.cluster = cluster
        self.ledger = ledger
        self.saved = self.state = saved
        self.standing = Standing()
        self.term = None
        self.pending = deque()

    @property
    def patience(self):
        return 0.0

    @property
    def checkpoint(self):
        return self.saved[0]

    def append(self, entry):
        self.pending.append((entry, self.cluster.superseded(self.term)))
        self.ledger.append(entry)

    def commit(self, index, entry):
        require(index > self.state[0], "indexes rise")
        require(entry in self.cluster.appended, "only whole, appended entries commit")
        self.state = (index, zlib.crc32(b"%d %s" % (index, entry), self.state[1]))
        if self.term is not None:
            mine, superseded = self.pending.popleft() if self.pending else (None, False)
            require(entry == mine, "a leader commits its own entries in order")
            require(not superseded, "a leader that has been succeeded commits nothing new")
            self.cluster.acknowledged(self.ledger, index)
        self.cluster.committed(self.ledger.replica.raft.term, self.state)

    def lead(self, term):
        require(self.term is None, "lead and depose alternate")
        self.term = term
        self.cluster.elected(term, self)

    def depose(self):
        require(self.term is not None, "lead and depose alternate")
        self.term = None
        self.pending.clear()

    def observe(self, standing):
        require(standing.leader != self.ledger.name or self.term == standing.term, "the standing is true")
        self.standing = standing

    def synced(self, seconds):
        pass

    def export_state(self):
        return self.checkpoint, self.saved

    def import_state(self, state):
        require(self.term is None, "a leader's state is not replaced")
        self.saved = self.state = state or EMPTY


class Cluster:
    """Ledgers, the agents that start them where the leader says, a stream of writes, and the checks."""

    def __init__(self, seed, size, delay=0.0002, sync=0.0002, pace=0.05, **tuning):
        self.world = World(seed)
        self.network = Network(self.world, delay)
        self.nodes = {}
        self.pace = pace
        self.down = set()
        self.appended = set()
        self.commits = 0
        self.leaders = {}  # by term
        self._digests = {}  # by epoch and index
        self._reached = {}  # the highest committed index, by term
        self.lost_disks = {}
        for number in range(size):
            SimLedger(self.world, self.network, self.nodes, f"n{number}", **tuning).disk.sync = sync
        self.start(self.nodes["n0"], founding=True)
        self.world.after(0, self._supervise)
        self.world.after(0, self._write)

    @property
    def running(self):
        return [node for node in self.nodes.values() if node.replica]

    @property
    def leader(self):
        """The latest one, if it still thinks that it leads."""
        node = self.leaders[max(self.leaders)] if self.leaders else None
        return node if node and node.replica and node.machine.term == max(self.leaders) else None

    def start(self, node, founding=False):
        node.start(DigestMachine(self, node, node.machine.saved if node.machine else EMPTY), founding)

    def stop(self, node, noticed=True):
        self.down.add(node.name)
        if node.replica:
            node.kill(noticed)

    def wipe(self, node, machine_too=True):
        if node.replica:
            node.kill()
        if node.saved:
            self.lost_disks[Voter(node.name, node.saved.promise.identity)] = node.saved
        node.saved = None
        if machine_too:
            node.machine = None

    def settled(self):
        """Whether there are enough voters, and all of them are well and know it."""
        if not (leader := self.leader) or not leader.replica.raft.may_change_voters:
            return False
        raft, live = leader.replica.raft, len(self.nodes) - len(self.down)
        voters = raft.log.voters
        return (
            len(voters) >= wanted(live)
            and len(voters) % 2
            and all(
                (node := self.nodes[voter.node]).replica
                and node.saved.promise.identity == node.replica.raft.promise.identity == voter.identity
                and node.replica.raft.term == raft.term
                and min(node.replica.raft.commit, node.saved.last) >= raft.log.voters_index
                for voter in voters
            )
        )

    def _supervise(self):
        world, leader = self.world, self.leader
        named = leader.machine.standing.coordinators if leader else None
        for name, node in self.nodes.items():
            if name in self.down:
                continue
            if named and name not in named and node.saved and world.chance(0.02):
                self.wipe(node)
            elif not node.replica and (node.saved or name in (named or ())):
                self.start(node)
        for node in self.running:
            if node.process.paused:
                continue
            if node.machine.term:
                node.set_candidates([name for name in self.nodes if name not in self.down])
            if world.chance(0.15) and node.machine.saved != node.machine.state:
                node.machine.saved = node.machine.state
                node.compact(node.machine.checkpoint)
        world.after(0.1, self._supervise)

    def _write(self):
        random = self.world.random
        for node in self.running:
            if node.machine.term and not node.process.paused and self.pace:
                for _ in range(random.randint(1, 3)):
                    entry = b"%d." % len(self.appended) * random.choice((1, 1, 1, 30))
                    self.appended.add(entry)
                    node.machine.append(entry)
        self.world.after(random.expovariate(1 / (self.pace or 0.1)), self._write)

    # The checks

    def superseded(self, term):
        return any(other > term and epoch_of(other) == epoch_of(term) for other in self.leaders)

    def elected(self, term, machine):
        require(term not in self.leaders, "a term has one leader")
        self.leaders[term] = machine.ledger
        for earlier, index in self._reached.items():
            if earlier < term and epoch_of(earlier) == epoch_of(term):
                require(machine.state[0] >= index, "a leader has every committed entry")

    def committed(self, term, state):
        index, digest = state
        require(self._digests.setdefault((epoch_of(term), index), digest) == digest, "all machines agree")
        self._reached[term] = max(self._reached.get(term, 0), index)

    def acknowledged(self, leader, index):
        self.commits += 1
        raft = leader.replica.raft

        def stored(voter):
            saved = self.lost_disks.get(voter) or self.nodes[voter.node].saved
            return not saved or saved.promise.identity != voter.identity or saved.last >= index

        sets = (raft.log.voters, raft.log.voters_at(index))
        require(any(2 * sum(map(stored, v)) > len(v) for v in sets), "a majority has synced what commits")


class Faults:
    def __init__(self, cluster):
        self.cluster = cluster
        self.world = cluster.world
        self.random = random = cluster.world.random
        kinds = [self.crash, self.power_cut, self.pause, self.partition, self.lossy, self.slow, self.full]
        kinds += [self.wipe, self.retire, self.recover, self.crash_on_election]
        # Each seed has its own mix, since an even mix of everything hides what needs one fault many times.
        self.kinds = random.sample(kinds, random.randint(2, len(kinds)))
        self.gap = random.choice((0.1, 0.4, 1.5))
        self.recovered = False

    def run(self, seconds):
        end = self.world.now + seconds
        while self.world.now < end:
            self.random.choice(self.kinds)()
            self.world.run(self.random.expovariate(1 / self.gap))

    def stop(self):
        network = self.cluster.network
        network.heal()
        network.loss = network.duplication = network.straggling = 0
        self.cluster.down.clear()
        for node in self.cluster.nodes.values():
            node.process.resume()
            node.disk.failing = False

    def _victim(self):
        leader = self.cluster.leader
        if leader and self.world.chance(0.5):
            return leader
        return self.random.choice(self.cluster.running or list(self.cluster.nodes.values()))

    def _later(self, action, *arguments):
        self.world.after(self.random.choice((0.01, 0.3, 1, 3, 14)) * self.random.random(), action, *arguments)

    def crash(self, node=None):
        node = node or self._victim()
        self.cluster.stop(node, noticed=self.world.chance(0.5))
        self._later(self.cluster.down.discard, node.name)

    def crash_on_election(self):
        """Strike while votes and a new leader's first entries are in flight."""
        self.crash(self.cluster.leader)
        terms = {node: node.replica.raft.term for node in self.cluster.running}
        if self.world.run(1, lambda: any(n.replica and n.replica.raft.term > t for n, t in terms.items())):
            self.world.run(
                self.random.uniform(0, 4) * (self.cluster.network.delay + self._victim().disk.sync)
            )
            node = self.random.choice(list(terms))
            if node.replica:
                node.kill()
                self.cluster.start(node)

    def power_cut(self):
        for node in self.cluster.running:
            self.crash(node)

    def pause(self):
        node = self._victim()
        node.process.pause()
        self._later(node.process.resume)

    def partition(self):
        names = list(self.cluster.nodes)
        side = list(dict.fromkeys([self._victim().name for _ in range(self.random.randint(1, 2))]))
        rest = [name for name in names if name not in side and self.world.chance(0.9)]
        sides = self.random.sample([side, rest], 2)
        self.cluster.network.heal()
        self.cluster.network.cut(*sides, both_ways=self.world.chance(0.6))
        self._later(self.cluster.network.heal)

    def lossy(self):
        network = self.cluster.network
        network.loss, network.duplication, network.straggling = (
            self.random.choice((0, 0.05, 0.3)) for _ in range(3)
        )

    def slow(self):
        disk = self._victim().disk
        if disk.sync < 0.05:
            self._later(setattr, disk, "sync", disk.sync)
            disk.sync = self.random.choice((0.05, 0.4))

    def full(self):
        disk = self._victim().disk
        disk.failing = True
        self._later(setattr, disk, "failing", False)

    def wipe(self):
        # Safety does not need this care, but progress does: a majority of the disks must survive.
        leader = self.cluster.leader
        if self.cluster.settled() and len(leader.replica.raft.log.voters) >= 3 and not self.retiring():
            self.cluster.wipe(self._victim(), machine_too=self.world.chance(0.5))

    def retire(self):
        # Retiring one voter of three just as another loses its disk gives up the majority too.
        leader, lost = self.cluster.leader, self.cluster.lost_disks
        if leader and not leader.process.paused and lost.keys().isdisjoint(leader.replica.raft.log.voters):
            leader.retire(self._victim().name)

    def retiring(self):
        return any(node.replica._policy._retired for node in self.cluster.running)

    def recover(self):
        node = self._victim()
        if not self.recovered and node.replica and self.world.chance(0.3):
            self.recovered = True
            node.kill()
            term = recovery_term(2e9, node.saved.promise.term)
            node.saved = founded(node.name, self.random.getrandbits(63), node.machine.checkpoint, term)
            self.cluster.start(node)
            node.disk.failing = False
            # Agents heed the highest term, and would otherwise obey an old leader and stop this coordinator.
            self.world.run(10, lambda: self.cluster.leader is node and node.machine.term > term)


def simulate(seed, seconds=20):
    """Raises if anything goes wrong. Gives a fingerprint of the run."""
    random = World(-seed).random
    cluster = Cluster(
        seed,
        size=random.choice((3, 3, 4, 5, 7, 8)),
        delay=random.choice((0.0002, 0.005, 0.03)),
        sync=random.choice((0.0002, 0.01)),
        pace=random.choice((0.03, 0.3)),
        fragment_bytes=40,
        tail_bytes=random.choice((0, 2000, 100_000)),
    )
    world = cluster.world
    world.run(random.choice((0, 0.2, 2)))
    faults = Faults(cluster)
    faults.run(seconds)
    faults.stop()

    def eventually(condition, rule):
        for _ in range(240):
            world.run(0.25)
            if condition():
                return
        raise Violation(rule)

    def agreed():
        voters = cluster.leader.machine.standing.voters
        return len({cluster.nodes[name].machine.state for name in voters}) == 1

    commits = cluster.commits
    eventually(lambda: cluster.commits > commits + 5 and cluster.settled(), "the cluster heals and commits")
    cluster.pace = 0
    eventually(lambda: cluster.settled() and agreed(), "all voters reach the same state")
    return cluster.leader.machine.state, len(cluster.leaders), world.steps


if __name__ == "__main__":
    failures = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            simulate(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {error!r}", flush=True)
    sys.exit(1 if failures else 0)
