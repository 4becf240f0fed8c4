"""Every fault at once, in the simulator."""

import pytest

from covey.agent.gossip import report, table
from tests.sim.gossip_world import World


def survive(seed):
    world = World(seed, duplication=0.05)
    rng = world.rng
    hosts = world.form(rng.randint(2, 9))
    cluster_id, twins = hosts[0].disk.cluster_id, []
    for _ in range(25):
        host = rng.choice(hosts)
        match rng.randrange(10):
            case 0:
                side = rng.sample(world.hosts, rng.randrange(len(world.hosts)))
                world.partition(side, [each for each in world.hosts if each not in side], rng.random() < 0.5)
            case 1:
                world.cuts.clear()
                world.loss = rng.choice([0, 0.3, 0.6])
            case 2:
                host.kill(powered=rng.random() < 0.5)
            case 3:
                host.pause(rng.uniform(0, 8))
            case 4 if host.node:
                host.node.leave(world.now)
                host.wake()
                world.run(0.08)
                host.kill()
            case 5:
                twins.append(world.add(host.name, id=rng.choice([host.id, None]), disk=host.disk).start())
            case 6 if host.node:
                host.node.set_health(rng.choice([None, "unwell"]), world.now)
                host.node.wall_offset += rng.uniform(-1, 1)
            case 7:
                host.move()
                host.start()
            case _:
                host.clock_offset = rng.uniform(-0.5, 0.5)
                host.start()
        world.run(rng.choice([0.01, 0.3, 2]))
        for each in world.hosts:
            if each.node:
                report.members(each.node), report.problems(each.node)

    world.cuts.clear()
    world.loss = 0
    for host in hosts:
        if host.node is None:
            host.start()

    # Of each set of twins, exactly one ends up inside.
    def inside():
        return [each for each in hosts + twins if each.node.identity.settled]

    names = sorted(host.name for host in hosts)
    world.run(8)  # the longest pause
    world.run_until(
        lambda: sorted(each.name for each in inside()) == names and world.agree(inside()), 90, 0.1
    )
    assert {each.disk.cluster_id for each in inside()} == {cluster_id}
    world.run(3)
    members, deaths = inside(), len(world.deaths)
    world.run(3)
    assert inside() == members and world.agree(members)
    assert not [death for death in world.deaths[deaths:] if death[1] in members]


@pytest.mark.parametrize("seed", [*range(10), 29, 35, 139])
def test_members_agree_again_once_the_faults_stop(seed):
    survive(seed)


@pytest.mark.slow
def test_many_seeds():
    for seed in range(10, 70):
        survive(seed)


def test_a_node_that_was_cut_off_for_longer_than_the_dead_are_kept_finds_back(monkeypatch):
    monkeypatch.setitem(table.KEPT_S, "dead", 5)
    world = World(1)
    first = world.add(expect=1).start()
    one, other = (world.add(join=(first.address,)).start() for _ in range(2))
    world.run(2)
    first.kill()
    world.partition([one], [other])
    world.run(30)
    assert one.state_of(other) is None
    world.cuts.clear()
    world.run_until(lambda: world.agree([one, other]), 5)
