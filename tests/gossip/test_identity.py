"""Restarts, twins and other clusters, in the simulator."""

import pytest

from covey.agent.gossip import report
from covey.protocol.cluster import View
from tests.sim.gossip_world import World


def copy_of(world, first, **options):
    return world.add("copy", id=first.id, disk=first.disk, **options)


def namesake_of(world, first, **options):
    return world.add(first.name.upper(), **options)


def rows(host):
    return [(member.name, member.state) for member in report.members(host.node)]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    ("make_twin", "words"), [(copy_of, "same node id"), (namesake_of, "already has that name")]
)
def test_a_twin_is_refused_and_disturbs_nothing(size, make_twin, words):
    world = World(size)
    hosts = world.form(size)
    digest = hosts[0].node.table.digest
    twin = make_twin(world, hosts[0], clock_offset=-1000.0).start()  # its clock says that it was first
    for step in range(300):
        world.run(0.05)
        assert not twin.node.identity.settled
        assert world.agree(hosts)
        if step == 100:
            twin.pause(5)
    assert hosts[0].node.table.digest == digest
    assert words in report.own_refusal(twin.node)
    assert all(host.says(words) and (twin.name, "refused") in rows(host) for host in hosts)

    hosts[0].kill()
    world.run(5)
    hosts[0].start()
    world.run(40)
    assert world.agree(hosts) and not twin.node.identity.settled

    hosts[0].kill(powered=size == 1)
    world.run_until(lambda: world.agree([twin, *hosts[1:]]), 40, step=0.1)
    assert not any(host.says(words) for host in [twin, *hosts[1:]])


@pytest.mark.parametrize("make_twin", [copy_of, namesake_of])
@pytest.mark.parametrize("seed", range(3))
def test_of_twins_that_settled_apart_the_first_stays(make_twin, seed):
    world = World(seed)
    hosts = world.form(4)
    world.partition(hosts[:2], hosts[2:])
    twin = make_twin(world, hosts[0])
    world.partition(hosts[:2], [twin])
    world.run(10)
    twin.start()
    world.run_until(lambda: world.agree([twin, *hosts[2:]]), 5)
    world.cuts.clear()
    world.run_until(lambda: world.agree(hosts) and not twin.node.identity.settled, 20)
    world.run(10)
    assert world.agree(hosts) and report.own_refusal(twin.node)


@pytest.mark.parametrize("moved", [False, True])
def test_a_restart_is_no_twin(moved):
    world = World(1)
    hosts = world.form(4)
    for _ in range(3):
        if moved:
            hosts[0].move()
        hosts[0].start()
        world.run_until(lambda: world.agree(hosts), 5 if moved else 0.5)
        assert hosts[1].node.table.records[hosts[0].id].address == hosts[0].address
    assert not any(report.problems(host.node) for host in hosts)


def test_a_reinstalled_host_takes_over_its_name():
    world = World(1)
    old, *hosts = world.form(3)
    old.kill()
    new = world.add(old.name)
    new.address, world.at_address[old.address] = old.address, new
    new.start()
    world.run_until(lambda: new.node.identity.settled, 0.5)
    world.run_until(lambda: world.agree([new, *hosts]), 5)
    assert rows(hosts[0]) == [("n1", "alive"), ("n2", "alive"), ("n3", "alive")]


def test_two_founded_clusters_never_merge_even_through_a_newcomer():
    world = World(1)
    ours, theirs = ([world.add(expect=2) for _ in range(3)] for _ in range(2))
    world.partition(ours, theirs)
    for host in world.hosts:
        host.start()
    world.run(3)
    world.cuts.clear()
    newcomers = [world.add().start() for _ in range(4)]
    world.run(20)
    for side in ours, theirs:
        assert world.agree(
            side + [host for host in newcomers if host.disk.cluster_id == side[0].disk.cluster_id]
        )
        assert side[0].says("separately founded")
    assert all(host.disk.cluster_id for host in newcomers)


def test_a_node_with_another_jar_is_refused_but_still_finds_the_leader():
    world = World(1)
    hosts = world.form(3)
    hosts[0].node.set_view(View(4, hosts[0].id, (), (), ("a" * 64,)))
    odd = world.add("odd", jar_digest="b" * 64, join=(hosts[0].address,)).start()
    excused = world.add("excused", jar_digest="c" * 64, skip_jar_check=True).start()
    world.run(5)
    for host in hosts[0], odd:
        assert {("odd", "refused"), ("excused", "alive")} <= set(rows(host))
        assert host.says("bbbbbbbbbbbb and the cluster accepts aaaaaaaaaaaa")
    assert hosts[0].node.refused["jar_digest"] > 0
    assert odd.node.leader.node == hosts[0].id and report.own_refusal(excused.node) is None
    hosts[0].node.set_view(View(4, hosts[0].id, (), (), ("a" * 64, "b" * 64)))
    assert ("odd", "alive") in rows(hosts[0])
