"""What becomes of nodes that go away."""

from msgspec.structs import replace

from covey.coordinator import absence
from covey.coordinator.turn import Session
from covey.protocol import cluster, grants
from covey.protocol.launch import Peer
from tests.coordinator.lone import NODE, Lone


def pass_time(lone, seconds):
    until = lone.now + seconds
    while lone.now < until:
        lone.now += 0.5
        lone.send(cluster.Pulse())


def join(lone, number, role="worker"):
    info = replace(NODE, id=f"{number:032x}", name=f"spot{number}", role=role)
    session = Session(info.id, lone.now)
    lone.leader.receive(session, cluster.Hello(info, "boot", 0))
    if role == "worker":
        lone.leader.receive(session, grants.Inventory("keeper", 0, []))
    return session


def test_a_thousand_nodes_come_and_go_and_are_forgotten():
    lone = Lone()
    for number in range(1000):
        lone.leader.close(join(lone, number))
        if number % 100 == 99:
            pass_time(lone, 5)
    assert len(lone.replica.table.nodes) == absence.ABSENT_NODES_MAX + 2
    lone.now += absence.FORGET_AFTER_S
    pass_time(lone, 10)
    assert list(lone.store.load()[0].nodes) == list(lone.leader.roster.by_name.values()) == [NODE.id]


def test_a_watchdog_ends_the_cluster_only_once_every_member_has_lost_it():
    lone = Lone()
    roster = lone.leader.roster
    roster.amend(allow_watchdog=True)
    session = join(lone, 1, "watchdog")
    lone.replica.set_peers([Peer(session.node, "127.0.0.1", 1, "alive")])
    lone.leader.close(session)
    pass_time(lone, 2 * absence.WATCHDOG_S)
    lone.replica.set_peers([Peer(session.node, "127.0.0.1", 1, "dead")])
    pass_time(lone, absence.WATCHDOG_S - 1)
    assert not roster.view.shutdown
    pass_time(lone, 3)
    assert roster.view.shutdown
    assert list(lone.replica.table.jobs) == [2]  # its running tasks are being ended
    assert any(isinstance(message, grants.Stop) for message in lone.heard)
