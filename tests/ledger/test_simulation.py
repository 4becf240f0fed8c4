"""Seeded runs of the shipped state machines. Times here are simulated, so they do not vary."""

import inspect
import sys
import textwrap

import pytest

from covey.coordinator.ledger.raft import Raft, SafetyError
from covey.coordinator.ledger.records import Base
from covey.coordinator.ledger.replica import Offer, Replica
from covey.coordinator.ledger.replication import Replication
from covey.coordinator.ledger.timing import HEARTBEAT_S
from tests.sim.ledger_faults import Cluster, Violation, simulate

LINKS = {"fast": {"delay": 0.0002, "sync": 0.0002}, "slow": {"delay": 0.005, "sync": 0.01}}


@pytest.mark.parametrize("seed", range(30))
def test_faults_break_no_rule(seed):
    simulate(seed)


@pytest.mark.slow
def test_faults_break_no_rule_on_many_seeds():
    for seed in range(30, 130):
        try:
            simulate(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


def test_a_seed_replays():
    assert simulate(3, seconds=5) == simulate(3, seconds=5) != simulate(4, seconds=5)


BUGS = {
    "acknowledge before the sync": (
        Raft.take_messages,
        "min(self._agreed, self.log.durable)",
        "self._agreed",
    ),
    "count the leader's unsynced copy": (Replication.count, "self._log.durable", "self._log.last"),
    "vote for a shorter log": (Raft._on_canvass, "or theirs < mine", ""),
    "accept an old term": (Raft.receive, "message.term < self.term", "False"),
    "commit beyond what agrees": (Raft._on_append, "min(append.commit, self._agreed)", "append.commit"),
    "skip the check of the previous entry": (
        Raft._on_append,
        "log.holds(index, append.previous_term)",
        "index <= log.last",
    ),
    "count a wiped voter": (Replication._voting, "follower.identity in (None, voter.identity)", "True"),
    "keep the ledger of an old epoch": (Raft._enter_term, "if outdated", "if False"),
    "lead before the past is applied": (Replica.advance, "self._applied >= raft.leading.opening", "0"),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches_a_planted_bug(bug, monkeypatch):
    method, right, wrong = BUGS[bug]
    source, module = textwrap.dedent(inspect.getsource(method)), sys.modules[method.__module__]
    assert right in source
    exec(source.replace(right, wrong), vars(module), scope := {})
    monkeypatch.setattr(f"{method.__module__}.{method.__qualname__}", scope[method.__name__])
    with pytest.raises((Violation, SafetyError)):
        for seed in range(300):
            simulate(seed)


def formed(seed=0, size=3, **options):
    cluster = Cluster(seed, size, **options)
    assert cluster.world.run(10, cluster.settled)
    cluster.world.run(1)
    return cluster


def followers(cluster):
    return [cluster.nodes[n] for n in cluster.leader.machine.standing.voters if n != cluster.leader.name]


@pytest.mark.parametrize(("size", "voters"), [(1, 1), (2, 1), (3, 3), (6, 3), (7, 5), (12, 5)])
def test_voters_grow_with_the_cluster(size, voters):
    standing = formed(size=size).leader.machine.standing
    assert len(standing.voters) == len(standing.coordinators) == voters


@pytest.mark.parametrize(
    ("fault", "link", "limit"),
    [("killed", "fast", 0.06), ("killed", "slow", 0.2), ("frozen", "fast", 0.4), ("frozen", "slow", 0.55)],
)
def test_failover_is_quick_and_takes_one_election(fault, link, limit):
    for seed in range(10):
        cluster = formed(seed, **LINKS[link])
        old = cluster.leader
        term = old.machine.term
        cluster.stop(old) if fault == "killed" else old.process.pause()
        assert cluster.world.run(limit, lambda: cluster.leader not in (None, old))  # noqa: B023
        assert cluster.leader.machine.term == term + 1


def test_frequent_stalls_cause_no_election():
    cluster = formed(pace=1, **LINKS["slow"])
    world = cluster.world
    for _ in range(2000):
        process = world.random.choice(cluster.running).process
        process.pause()
        world.run(min(world.random.expovariate(1 / 0.06), 0.4))
        process.resume()
        world.run(world.random.expovariate(1 / 0.1))
    assert len(cluster.leaders) == 1


def test_a_pause_of_the_whole_cluster_causes_no_election():
    cluster = formed()
    for node in cluster.running:
        node.process.pause()
    cluster.world.run(30)
    for node in cluster.running:
        node.process.resume()
    cluster.world.run(5)
    assert cluster.leader and len(cluster.leaders) == 1


def test_a_follower_that_hears_nothing_deposes_nobody():
    cluster = formed()
    deaf = followers(cluster)[0]
    cluster.network.cut(list(cluster.nodes), [deaf.name], both_ways=False)
    cluster.world.run(20)
    cluster.network.heal()
    assert cluster.world.run(5, cluster.settled)
    assert len(cluster.leaders) == 1


def test_a_leader_that_hears_nothing_is_succeeded():
    cluster = formed()
    old = cluster.leader
    cluster.network.cut(list(cluster.nodes), [old.name], both_ways=False)
    assert cluster.world.run(3, lambda: cluster.leader not in (None, old))
    assert old.machine.term is None


def test_a_voter_is_replaced_after_ten_seconds_and_not_before():
    cluster = formed(size=4)
    gone = followers(cluster)[0]
    cluster.stop(gone)
    cluster.world.run(9.5)
    assert gone.name in cluster.leader.machine.standing.voters
    assert cluster.world.run(1.5, cluster.settled)
    assert gone.name not in cluster.leader.machine.standing.coordinators


def test_a_huge_entry_delays_no_heartbeat_and_fills_no_window():
    cluster = formed(pace=0, **LINKS["slow"])
    cluster.appended.add(entry := bytes(40 << 20))
    cluster.leader.machine.append(entry)
    log, leading = cluster.leader.replica.raft.log, cluster.leader.replica.raft.leading

    def committed():
        assert all(log.size(f.durable, f.sent) < 5 << 20 for f in leading.followers.values())
        return cluster.commits

    assert cluster.world.run(3, committed)
    assert len(cluster.leaders) == 1


def test_a_commit_costs_one_message_each_way_and_one_sync_of_delay():
    cluster = formed(pace=0, **LINKS["slow"])
    cluster.world.run(cluster.leader.replica.deadline() - cluster.world.now + 0.02)
    sent = cluster.network.sent
    cluster.appended.add(b"x")
    cluster.leader.machine.append(b"x")
    cluster.world.run(1.5 * (0.005 + 0.01 + 0.005))
    assert cluster.commits == 1
    cluster.world.run(0.015)
    assert cluster.network.sent - sent == 2
    leader = cluster.leader.replica.raft

    def copies():
        return sum(follower.durable == leader.log.last for follower in leader.leading.followers.values())

    assert copies() == 1
    cluster.world.run(HEARTBEAT_S + 0.03)
    assert copies() == 2


def test_after_a_failed_import_commits_resume_from_the_checkpoint():
    cluster = formed()
    node = followers(cluster)[0]
    cluster.world.run(5, lambda: node.machine.state != node.machine.saved)
    raft = node.replica.raft
    assert node.replica.begin_import(Offer(raft.term, Base(raft.commit + 9, raft.term, raft.log.voters)))
    node.machine.state = node.machine.saved
    node.replica.imported(False)
    cluster.pace = 0
    cluster.world.run(1)
    assert node.machine.state == cluster.leader.machine.state


def test_the_log_levels_off_while_a_follower_is_away():
    cluster = formed(pace=0.005, tail_bytes=10_000)
    away = followers(cluster)[0]
    cluster.stop(away)
    cluster.world.run(8)
    leader = cluster.leader
    leader.machine.saved = leader.machine.state
    leader.compact(leader.machine.checkpoint)
    log = leader.replica.raft.log
    assert log.last > 2000 and log.last - log.base.index < 50
    cluster.down.clear()
    assert cluster.world.run(2, lambda: away.machine.state == leader.machine.state)
