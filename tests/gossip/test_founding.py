"""Founding and finding each other again, in the simulator."""

import pytest

from covey.agent.gossip import founding, report
from covey.agent.gossip.envelope import Unreadable
from covey.agent.gossip.messages import Vote
from tests.sim.gossip_world import World


def found_under_faults(seed):
    """Every host has the same configuration. Gives the cluster ids that any disk ever held."""
    world = World(seed, loss=0.15, duplication=0.05)
    world.delay_s = world.rng.choice([0.001, 0.02, 0.1])
    rng, size = world.rng, world.rng.randint(3, 7)
    hosts = [world.add(expect=size // 2 + 1) for _ in range(size)]
    ids = set()

    def split():
        world.cuts.clear()
        side = rng.sample(hosts, rng.randrange(size))
        world.partition(side, [host for host in hosts if host not in side], both_ways=rng.random() < 0.7)

    for _ in range(25):
        host = rng.choice(hosts)
        # Faults at random times rarely hit a ballot, so some wait for one.
        accepted = [each.disk.accepted for each in hosts]
        for _ in range(rng.choice([5, 50])):
            world.run(0.01)
            if accepted != [each.disk.accepted for each in hosts]:
                host = next((each for each in hosts if each.disk.proposed), host)
                break
        ids |= {each.disk.cluster_id for each in hosts}
        match rng.randrange(6):
            case 0:
                split()
            case 1:
                host.kill(powered=rng.random() < 0.5)
            case 2:
                host.pause(rng.uniform(0, 4))
            case _:
                if rng.random() < 0.2:
                    host.move()
                host.start()
    world.cuts.clear()
    world.loss = 0
    for host in hosts:
        if host.node is None:
            host.start()
    world.run(0.1)
    world.run_until(lambda: all(host.disk.cluster_id for host in hosts), 60, step=0.1)
    ids = (ids | {host.disk.cluster_id for host in hosts}) - {None}
    if len(ids) == 1:
        world.run_until(lambda: world.agree(hosts), 60, step=0.1)
        assert sum(host.disk.proposed in ids for host in hosts) == 1
    return ids


@pytest.mark.parametrize("seed", range(40))
def test_founding_under_faults_gives_one_cluster_and_one_founder(seed):
    assert len(found_under_faults(seed)) == 1


@pytest.mark.slow
def test_founding_under_faults_with_many_seeds():
    assert [seed for seed in range(40, 200) if len(found_under_faults(seed)) != 1] == []


def test_the_simulation_catches_a_candidate_that_forgets_its_word(monkeypatch):
    monkeypatch.setattr(founding, "Vote", lambda node, proposal, granted, *_: Vote(node, proposal, granted))
    assert any(len(found_under_faults(seed)) > 1 for seed in range(400))


def test_status_says_what_founding_awaits():
    world = World(1)
    first = world.add("first", expect=3).start()
    world.add("second", expect=3).start()
    world.add("plain").start()
    world.add("spot", expect=3, may_vote=False).start()
    world.add("laptop", expect=3, role="client").start()
    world.add("old", expect=3, jar_digest="b" * 64).start()
    world.run(10)
    assert not any(host.disk.cluster_id for host in world.hosts)
    assert first.says("waiting for 3 nodes to found the cluster; 2 so far (first, second)")
    assert first.says("old does not count, as its jar digest is bbbbbbbbbbbb")
    assert first.says("plain does not count, as it has no --expect")
    world.add("third", expect=3).start()
    world.run_until(lambda: world.agree(world.hosts), 3)
    assert report.problems(first.node) == []


def test_a_host_that_could_found_alone_joins_the_cluster_that_is_there():
    world = World(1)
    hosts = world.form(3)
    late = world.add(expect=1).start()
    world.run_until(lambda: world.agree([*hosts, late]), 3)


@pytest.mark.parametrize("seed", range(3))
def test_a_cluster_comes_back_from_a_power_cut_on_new_addresses(seed):
    world = World(seed)
    hosts = world.form(5)
    cluster_id = hosts[0].disk.cluster_id
    for host in hosts:
        host.kill(powered=False)
        host.move()
    for host in world.rng.sample(hosts, 5):
        host.start()
        world.run(world.rng.choice([0, 0.1, 5]))
    world.run_until(lambda: world.agree(hosts), 5)
    assert {host.disk.cluster_id for host in hosts} == {cluster_id}


def test_remembered_peers_replace_a_join_host_that_is_gone():
    world = World(1)
    seed = world.add(expect=1).start()
    hosts = [world.add(join=(seed.address,)).start() for _ in range(3)]
    world.run(4)
    for host in world.hosts:
        host.kill(powered=False)
    for host in hosts:
        host.start()
    world.run_until(lambda: world.agree(hosts), 5)


def test_a_seed_replays_a_run():
    assert found_under_faults(7) == found_under_faults(7)


def test_many_candidates_with_slow_calls_do_not_undo_each_others_ballots(monkeypatch):
    ballots, vote = set(), founding.Founding.vote

    def noting(self, proposal, settled):
        ballots.add(proposal.ballot)
        return vote(self, proposal, settled)

    monkeypatch.setattr(founding.Founding, "vote", noting)
    world = World(1)
    world.stream_delay = lambda: world.rng.uniform(0.2, 0.9)
    hosts = [world.add(expect=32).start() for _ in range(32)]
    world.run_until(lambda: all(host.disk.cluster_id for host in hosts), 60, step=0.1)
    assert len(ballots) <= 2


def test_a_sole_founder_forgets_the_neighbours_that_it_heard_before():
    world = World(1)
    host = world.add(expect=1).start()
    heard = Unreadable("cluster", founded=True, broadcast=True)
    host.node.unreadable(heard, ("10.0.0.99", 7700), world.now)
    assert "refused" in report.problems(host.node)[0]
    world.run(5)
    assert host.disk.cluster_id and report.problems(host.node) == []
