"""A leader with many nodes."""

import pytest
from msgspec.structs import replace

from covey.coordinator.jobs import cells
from covey.coordinator.ledger.timing import TIMEOUT_S_MIN, Timing
from covey.coordinator.turn import Session
from covey.protocol import cluster, grants, local
from tests.coordinator.lone import ANN, NODE, Lone, enqueue, job


def greet(lone, number):
    session = Session(f"{number:032x}", lone.now)
    info = replace(NODE, id=session.node, name=f"node{number}", may_vote=False)
    lone.leader.receive(session, cluster.Hello(info, "boot", 0))
    lone.leader.receive(session, grants.Inventory("keeper", 0, []))


@pytest.fixture
def crowd():
    lone = Lone()
    for number in range(cluster.CROWD_NODES):
        assert not lone.leader.roster.view.crowded
        greet(lone, number)
        if number == cluster.CROWD_NODES - 2:
            lone.settle()
    lone.now += 1
    lone.settle()
    return lone


def test_agents_learn_of_the_crowd_and_its_leader_is_forgiven_longer(crowd):
    assert crowd.leader.roster.view.crowded
    timing = Timing()
    timing.patience = crowd.replica.patience
    assert timing.timeout(0) == pytest.approx(TIMEOUT_S_MIN + 0.2, abs=0.01)
    assert Lone().replica.patience < 0.001


def test_placement_gives_way_while_nodes_are_being_let_in(crowd):
    def placed_in_a_turn():
        before = len(crowd.replica.table.grants)
        crowd.replica.finish(crowd.now, crowd.now)
        return len(crowd.replica.table.grants) - before

    crowd.leader.receive(crowd.session, cluster.Ask(ANN, enqueue(job("wide", array="1-5000"))))
    assert placed_in_a_turn() == 256
    greet(crowd, cluster.CROWD_NODES)
    assert placed_in_a_turn() == 16
    crowd.now += 0.3
    assert placed_in_a_turn() == 256


def test_each_node_gets_its_task_though_tasks_are_held_and_released_meanwhile(crowd):
    def steer(action, index):
        request = local.Control(action, [local.Target(5, index)])
        crowd.leader.receive(crowd.session, cluster.Ask(ANN, request))

    crowd.leader.receive(crowd.session, cluster.Ask(ANN, enqueue(job("all", each_node=True))))
    steer("hold", 500)
    crowd.settle()
    tasks, targets = (progress := crowd.replica.table.jobs[5].progress).tasks, progress.targets
    waiting = next(at for at in range(1, tasks.size) if tasks.get(at) == cells.QUEUED)
    steer("hold", waiting + 1)
    steer("release", 500)
    crowd.settle()
    granted = {(grant.node, grant.runs[0].first) for grant in crowd.replica.table.jobs[5].grants.values()}
    assert granted == {(node, at) for at, node in enumerate(targets) if at not in (0, waiting)}  # 0 is full
