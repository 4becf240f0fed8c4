"""Failure detection in the simulator. The limits are in simulated seconds."""

import pytest

from covey.agent.gossip import report, table
from covey.agent.gossip.envelope import Envelope
from covey.agent.gossip.messages import Hint
from covey.protocol.cluster import View
from covey.protocol.node import Usage, Utilization
from covey.protocol.vitals import QUEUE_NAME_CHARS, QUEUES_MAX, Vitals, WorkQueue
from tests.sim.gossip_world import World

LARGEST_VITALS = Vitals(
    **dict.fromkeys(Vitals.__struct_fields__, 2**40)
    | {
        "queues": (WorkQueue("q" * QUEUE_NAME_CHARS, 2**16, 2**31),) * QUEUES_MAX,
        "utilization": Utilization(Usage(2**40, 2**40, 1.5), Usage(2**40, 2**40, 1.5)),
    }
)


def all_say(state, about, hosts):
    return lambda: all(host.state_of(about) == state for host in hosts if host is not about)


@pytest.mark.parametrize(
    ("size", "seeds", "powered", "limit"),
    [
        (2, 5, True, 1.3),
        (5, 15, True, 1.3),
        (32, 1, True, 2.0),
        (2, 5, False, 2.9),
        (5, 15, False, 2.9),
        (32, 1, False, 3.8),
    ],
)
def test_a_killed_or_frozen_node_is_called_dead_by_all(size, seeds, powered, limit):
    for seed in range(seeds):
        world = World(seed, delay_s=0.005)
        hosts = world.form(size)
        world.run(world.rng.random())
        hosts[0].kill(powered)
        world.run_until(all_say("dead", hosts[0], hosts), limit)
        assert {node for _, _, node in world.deaths} == {hosts[0].id}
        world.run_until(lambda: world.agree(hosts[1:]), 2)  # noqa: B023


@pytest.mark.parametrize("size", [2, 3, 12])
def test_loss_and_pauses_kill_nobody(size):
    world = World(size, duplication=0.05)
    hosts = world.form(size)
    world.loss = 0.3
    for _ in range(120 // size):
        world.rng.choice(hosts).pause(1.5)
        world.run(3)
    assert not world.deaths


def test_a_slow_network_kills_nobody():
    world = World(1, delay_s=0.2, loss=0.1)
    world.form(5)
    world.run(30)
    assert not world.deaths


def test_a_broken_link_between_two_nodes_kills_neither():
    world = World(1)
    hosts = world.form(4)
    world.partition(hosts[:1], hosts[1:2])
    world.run(20)
    assert not world.deaths


@pytest.mark.parametrize("seed", range(4))
def test_a_deaf_node_gets_nobody_evicted(seed):
    world = World(seed)
    deaf, *others = hosts = world.form(6)
    world.partition(others, [deaf], both_ways=False)
    world.run(2 + 4 * seed)
    world.cuts.clear()
    world.run_until(lambda: world.agree(hosts), 15)
    assert {node for _, judge, node in world.deaths if judge is not deaf} <= {deaf.id}


@pytest.mark.parametrize("seed", range(4))
def test_a_frozen_node_that_wakes_declares_nobody_dead(seed):
    world = World(seed, loss=0.1)
    hosts = world.form(5)
    hosts[0].pause(20)
    world.run(19)
    assert all_say("dead", hosts[0], hosts)()
    world.run_until(lambda: world.agree(hosts), 5)
    assert {node for _, _, node in world.deaths} == {hosts[0].id}


@pytest.mark.parametrize("seconds", [1, 2.2, 2.5, 30])
def test_a_partition_heals_and_no_side_loses_its_own(seconds):
    world = World(int(seconds * 10))
    hosts = world.form(8)
    left, right = hosts[:3], hosts[3:]
    world.partition(left, right)
    world.run(seconds)
    world.cuts.clear()
    world.run_until(lambda: world.agree(hosts), 15)
    for side in left, right:
        assert not {node for _, judge, node in world.deaths if judge in side} & {host.id for host in side}


def test_half_of_the_cluster_losing_power_is_noticed():
    world = World(1)
    hosts = world.form(16)
    for host in hosts[8:]:
        host.kill(powered=False)
    world.run_until(lambda: world.agree(hosts[:8]), 10)


def test_a_node_that_leaves_is_never_dead_and_is_forgotten(monkeypatch):
    monkeypatch.setitem(table.KEPT_S, "left", 10)
    world = World(1)
    leaver, *others = world.form(5)
    leaver.node.leave(world.now)
    leaver.wake()
    world.run(0.08)
    leaver.kill()
    assert all_say("left", leaver, others)()
    world.run(6)
    others.append(world.add().start())  # a newcomer must not start the record's time anew
    world.run(3)
    assert others[-1].state_of(leaver) == "left"
    world.run(3)
    assert all_say(None, leaver, others)()
    assert not world.deaths


def test_the_leader_can_have_a_dead_node_forgotten_but_not_a_live_one():
    world = World(1)
    first, second, third = world.form(3)
    third.kill()
    world.run(2)
    first.node.set_view(View(1, first.id, (), (), (), forgotten=(second.id, third.id)))
    world.add().start()
    world.run(2)
    assert (first.state_of(second), first.state_of(third)) == ("alive", None)


def test_a_node_that_is_forgotten_before_its_verdict_is_dropped_after_it():
    world = World(1)
    first, second = world.form(2)
    second.kill()
    first.node.set_view(View(1, first.id, (), (), (), forgotten=(second.id,)))
    world.run_until(lambda: first.state_of(second) is None, 4)


def test_hosts_that_start_together_do_not_swamp_each_other_with_calls():
    world = World(1)
    world.stream_delay = lambda: 1.5  # as when handshakes wait for a CPU
    hosts = [world.add(expect=11).start() for _ in range(20)]
    world.run(2.5)
    assert world.calls <= len(hosts)
    world.run_until(lambda: world.agree(hosts), 90, step=0.1)


def test_tables_level_off_as_nodes_come_and_go(monkeypatch):
    monkeypatch.setattr(table, "GONE_MAX", 5)
    world = World(1)
    hosts = world.form(3)
    for _ in range(20):
        visitor = world.add().start()
        world.run(0.5)
        visitor.kill()
    world.run(3)
    assert world.agree(hosts)
    assert all(len(host.node.table.records) == 8 >= len(host.node.table.heartbeats) for host in hosts)


def test_health_reaches_everybody():
    world = World(1)
    hosts = world.form(8)
    hosts[0].node.set_health("ERROR disk on fire", world.now)
    hosts[0].wake()
    world.run(0.2)
    for host in hosts:
        row = next(member for member in report.members(host.node) if member.name == "n1")
        assert (row.state, row.healthy, row.reason) == ("alive", False, "ERROR disk on fire")


def test_the_highest_leader_hint_reaches_everybody_at_once():
    world = World(1)
    hosts = world.form(24)
    for host, term in (hosts[3], 8), (hosts[9], 7):
        host.node.set_leader(Hint(term, host.id))
        host.wake()
    world.run(0.01)
    assert {host.node.leader for host in hosts} == {Hint(8, hosts[3].id)}


def test_common_knowledge_waits_for_every_live_member():
    world = World(1)
    sleeper, *others = world.form(6)
    sleeper.pause(1.5)
    others.append(world.add(join=(others[0].address,)).start())
    world.run(1.2)
    assert all(len(host.node.table.ring) == 7 and not host.node.agreement.common for host in others)
    world.run_until(lambda: world.agree([sleeper, *others]), 5)


def test_idle_traffic_is_small_and_flat():
    rates = []
    for size in 5, 24:
        world = World(1, vitals=LARGEST_VITALS)
        hosts = world.form(size)
        world.envelope, calls = Envelope(b"key", "covey"), world.calls
        world.run(5)
        rates.append(sum(host.sent_bytes for host in hosts) / size / 5)
        assert world.calls == calls
    assert max(rates) < 5000
    assert rates[1] < rates[0] * 1.1


def test_the_largest_records_and_heartbeats_fit_in_datagrams():
    world = World(1, envelope=Envelope(b"key", "covey"), vitals=LARGEST_VITALS, loss=0.2)
    hosts = [world.add(str(number) * 253, expect=3, cpu_level="x" * 20).start() for number in range(4)]
    world.run(3)
    for host in hosts:
        host.node.set_leader(Hint(2**40, host.id))
        host.node.set_health("\N{FIRE}\udc80" * 1000, world.now)
    hosts[0].kill(powered=False)
    world.run_until(lambda: world.agree(hosts[1:]), 10)
    assert hosts[1].node.table.heartbeats[hosts[2].id].vitals == LARGEST_VITALS


def test_clock_skew_is_reported_from_both_sides():
    world = World(1)
    hosts = world.form(3)
    wrong = world.add("wrong", clock_offset=-90.0).start()
    world.run(5)
    assert all(host.says("clock of wrong is 1m30s behind") for host in hosts)
    assert wrong.says("clock of wrong differs from all others")
    wrong.node.wall_offset = 0.0
    world.run(5)
    assert not any(report.problems(host.node) for host in world.hosts)
