"""Voters that die, freeze or lose power."""

import threading

import pytest

from covey.protocol.errors import RefusedError
from covey.protocol.local import Show
from tests.cluster import wait_until
from tests.faults.tools import (
    api,
    cut_power,
    everything,
    forget,
    has_problem,
    wait_for_health,
    wait_for_state,
    wait_for_voters,
)


@pytest.mark.slow
def test_a_cluster_outlives_all_its_founders(cluster, gate):
    founders = cluster.start(3)
    identity = founders[0].status()["cluster_id"]
    spot = cluster.add("spot", ["--no-vote"])
    with api(spot) as client:
        job = gate.start(client, "long", node="spot")
        first = cluster.leader()
        second, third = (node for node in founders if node is not first)

        cut_power(first)
        has_problem(spot, "no other node can take over")
        assert spot.status()["voters"] == ["node1", "node2", "node3"]
        heirs = [cluster.add()]
        wait_for_voters(spot, second, third, *heirs)

        for leaver, staying in (second, [third]), (third, []):
            heirs.append(cluster.add())
            with pytest.raises(RefusedError, match="is running"):
                client.forget(leaver.name)
            cut_power(leaver)
            forget(client, leaver)
            wait_for_voters(spot, *staying, *heirs)
            wait_until(lambda leaver=leaver: leaver.name not in spot.members(), "it to leave the list")
        assert not (spot.dir / "coordinator").exists()

        # Together again, the founders are a majority of the voters that they remember.
        for node in founders:
            node.start(wait=False)
        gate.open()
        assert job.wait(60).succeeded
        wait_for_health(*cluster.nodes)
    assert {node.status()["cluster_id"] for node in cluster.nodes} == {identity}
    assert [everything(node) for node in founders] == [everything(spot)] * 3
    assert len(gate.runs("long")) == 1


@pytest.mark.slow
def test_a_frozen_leader_wakes_and_harms_nothing(cluster, gate):
    cluster.start(3)
    old = cluster.leader()
    others = [node for node in cluster.nodes if node is not old]
    with api(others[0]) as client, old.connect() as stale:
        leased = {
            node.name: gate.start(client, node.name, node=node.name, lost_after=10, rerun_lost=1)
            for node in others
        }
        stranded = gate.start(client, "stranded", node=old.name, lost_after=10)
        # The old leader knows this job as waiting, and its successor will run and finish it.
        hog = client.submit(["sleep", "1000"], node=others[1].name, cpus="all", hold=True)
        follower = gate.submit(client, "follower", after_any=hog)

        old.freeze("coordinator")
        old.freeze("agent")
        hog.cancel()
        gate.wait_for_runs("follower", 1)
        wait_for_state(stranded, "lost")  # so every lease has run out in the old leader's eyes
        stale.send(Show(hog.id))
        mark = list(client.events())[-1].number
        old.thaw("coordinator")
        old.thaw("agent")

        assert stale.receive()["result"]["state"] == "cancelled"
        wait_for_state(stranded, "running")
        gate.open()
        assert set(client.wait_all([*leased.values(), stranded, follower], 60).values()) == {"succeeded"}
        assert [event.text for event in client.events(after=mark) if event.kind in ("lost", "silent")] == []
    assert [len(gate.runs(name)) for name in [*leased, "stranded", "follower"]] == [1] * 4
    wait_for_health(*cluster.nodes)


@pytest.mark.root
def test_a_deaf_node_gets_nobody_evicted(hosts, gate):
    hosts.start(4)
    deaf = hosts.leader()
    others = [node for node in hosts.nodes if node is not deaf]
    with api(others[0]) as client:
        jobs = [gate.start(client, node.name, node=node.name, lost_after=10, rerun_lost=1) for node in others]
        hosts.network.drop(deaf.host)

        def replaced():
            for node in others:
                members = node.members()
                assert [other for other in others if members[other.name]["state"] == "dead"] == []
            return others[0].status()["voters"] == [node.name for node in others]

        wait_until(replaced, "the deaf voter to be replaced")
        hosts.heal()
        wait_for_health(*hosts.nodes)
        gate.open()
        assert [(job.wait(60).state, job.task().attempt) for job in jobs] == [("succeeded", 1)] * 3


@pytest.mark.root
def test_power_cuts_lose_no_acknowledged_job(hosts, gate):
    hosts.start(4, broadcast=True)
    acknowledged = {}
    with api(hosts.nodes[0]) as client:
        doomed, retried = gate.start(client, "doomed"), gate.start(client, "retried", retries=5)
        for move in (False, True):
            voters = hosts.nodes[0].status()["voters"]
            leader = hosts.leader()
            stop = threading.Event()
            writer = threading.Thread(target=_keep_submitting, args=(client, acknowledged, stop))
            enough = len(acknowledged) + 20
            writer.start()
            try:
                wait_until(lambda enough=enough: len(acknowledged) >= enough, "submissions")
                cut_power(*hosts.nodes)
            finally:
                stop.set()

            # The node without a ledger comes first, and the one that led comes last or first of the rest.
            for node in sorted(hosts.nodes, key=lambda n: (n.name in voters, (n is leader) != move)):
                if move:
                    node.host = hosts.new_host()
                    node.prefix = hosts.network.attach(node.host)
                node.start()
            writer.join()
            wait_for_health(*hosts.nodes)

        gate.open()
        assert retried.wait(60).succeeded
        assert doomed.wait(60).state == "lost"
        assert {job.name: job.id for job in client.jobs() if job.state == "held"} == acknowledged
    assert len(gate.runs("doomed")) == 1
    assert all(run.alone for run in gate.runs("retried"))
    assert {row["address"] for row in leader.members().values()} == {node.address for node in hosts.nodes}


def _keep_submitting(client, acknowledged, stop):
    """The last submission is under way when the power goes, and is answered once it is back."""
    while not stop.is_set():
        name = f"job{len(acknowledged)}"
        acknowledged[name] = client.submit(["true"], name=name, hold=True).id
