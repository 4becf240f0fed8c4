"""`covey backup` and `coveyd recover`."""

import random

import pytest

from covey.agent import keyfile
from covey.protocol.errors import NotFoundError
from tests.cluster import is_running, wait_until
from tests.faults.tools import (
    api,
    cut_power,
    everything,
    forget,
    has_problem,
    recover,
    wait_for_health,
    wait_for_voters,
)
from tests.ledger.etcd import Etcd

_RECOVERED_TERM = 1 << 20  # no election counts that far


@pytest.mark.slow
def test_the_last_voter_recovers_and_the_old_majority_returns(cluster, gate):
    nodes = cluster.start(3)
    survivor = cluster.leader()  # Of the others, only one is sure to have the latest entry.
    others = [node for node in nodes if node is not survivor]
    with api(survivor) as client:
        finished = client.submit(["true"], array=range(10))
        finished.wait(60)
        running = gate.start(client, "running", node=survivor.name)
        far = gate.start(client, "far", node=others[0].name)
        waiting = gate.submit(client, "waiting", after_ok=running)
        history = list(finished.tasks())
        for node in others:
            node.kill("agent")
        has_problem(survivor, "no majority", "coveyd recover")
        assert "another coveyd" in recover(survivor, check=False).stderr

        survivor.kill("agent")
        recover(survivor)
        # The old majority comes back first, elects a leader, takes work, and drops the survivor.
        for node in others:
            node.start(wait=False)
        with api(others[0].wait_answering()) as stale:
            stale.submit(["true"], name="stale", hold=True)
            forget(stale, survivor)
        wait_for_voters(others[0], *others)
        survivor.start()
        wait_until(
            lambda: all((node.status()["term"] or 0) > _RECOVERED_TERM for node in cluster.nodes),
            "one ledger",
        )
        wait_for_voters(survivor, *cluster.nodes)
        wait_for_health(*cluster.nodes)

        gate.open()
        assert client.wait_all([running, far], 60) == {running.id: "succeeded", far.id: "succeeded"}
        assert (waiting.show().state, gate.runs("waiting")) == ("held", [])
        waiting.release()
        assert waiting.wait(60).succeeded
        assert list(finished.tasks()) == history
        before = everything(survivor)
        assert len(before) == 4
        cut_power(survivor)
        assert everything(others[0]) == before
    assert [len(gate.runs(name)) for name in ("running", "far", "waiting")] == [1, 1, 1]


@pytest.mark.slow
def test_a_backup_brings_the_cluster_back_on_a_new_host(cluster, gate):
    [lost] = cluster.start(1)
    worker = cluster.add("worker", ["--no-vote"])
    backup = cluster.root / "backup"
    with api(worker) as client:
        printed = client.submit(["echo", "before"], node="worker")
        printed.wait(60)
        queued = gate.submit(client, "queued", hold=True, node="worker")
        worker.covey("backup", backup)
        queued.release()
        gate.wait_for_runs("queued", 1)
        later = client.submit(["echo", "secret"], node="worker")
        later.wait(60)
        cut_power(lost)

        heir = cluster.define("heir", ["--join", worker.address])
        assert "1 unfinished" in recover(heir, "--from", backup).stdout
        heir.start()
        wait_until(lambda: worker.status()["coordinator"] == "heir", "the worker to follow")
        assert queued.show().state == "held"
        wait_until(lambda: not is_running(gate.runs("queued")[0].pid), "the unknown task to be ended")
        assert printed.output() == b"before\n"
        with pytest.raises(NotFoundError):
            later.show()
        successor = client.submit(["echo", "after"], node="worker")
        assert successor.wait(60).succeeded
        assert (successor.id, successor.output()) == (later.id, b"after\n")

        lost.start()  # a majority of the one voter that it remembers
        wait_until(lambda: lost.status()["coordinator"] == "heir", "the old voter to follow")
        assert everything(lost) == everything(heir)
        assert len(gate.runs("queued")) == 1


@pytest.mark.slow
def test_a_bad_backup_is_refused_and_changes_nothing(cluster):
    [node] = cluster.start(1)
    with api(node) as client:
        client.submit(["true"], name="a finished job").wait(60)
        client.backup(idle := cluster.root / "idle")
        client.submit(["true"], name="a waiting job", hold=True)
        client.backup(backup := cluster.root / "backup")
    before, good = everything(node), backup.read_bytes()
    node.stop()

    def refusal(path, *options):
        done = recover(node, "--from", path, *options, check=False)
        assert done.returncode and str(path) in done.stderr and "Traceback" not in done.stderr, done
        return done.stderr

    assert "No such file" in refusal(cluster.root / "absent")
    keyfile.generate(other_key := cluster.root / "other.key")
    assert "another cluster key" in refusal(idle, "--key-file", other_key)
    for content in (
        b"",
        random.Random(1).randbytes(20_000),
        good[: len(good) // 2],
        good.replace(b"a waiting job", b"a wAiting job"),
    ):
        (bad := cluster.root / "bad").write_bytes(content)
        assert "backup" in refusal(bad).replace(str(bad), "")
    assert everything(node.start()) == before

    # Damage to the history alone costs only the jobs that it hit.
    node.kill("agent")
    bad.write_bytes(good.replace(b"a finished job", b"a fInished job"))
    assert "1 finished job(s) were damaged" in recover(node, "--from", bad).stdout
    assert everything(node.start()) == {2: before[2]}


@pytest.mark.peer
def test_a_cluster_moves_to_etcd_and_back(cluster, gate):
    nodes = cluster.start(3)
    backup, usual = cluster.root / "backup", list(nodes[0].options)

    def move(first, *ledger):
        first.covey("backup", backup)
        for node in nodes:
            if node.running:
                node.kill("agent")
            node.options = [*usual, *ledger]
        recover(first, "--from", backup, *ledger)
        for node in nodes:
            node.start(wait=False)
        wait_for_voters(first, *nodes)
        wait_for_health(*nodes)

    with Etcd(cluster.root) as etcd, api(nodes[2]) as client:
        client.submit(["true"], array=range(10)).wait(60)
        running = gate.start(client, "running")
        before = everything(nodes[0])
        move(nodes[0], "--ledger", etcd.url)
        assert everything(nodes[1]) == before
        assert etcd.everything()

        held = gate.submit(client, "held", hold=True)
        before = everything(nodes[0])
        for node in nodes:
            node.kill("agent")
        assert everything(nodes[2].start()) == before

        move(nodes[2])
        etcd.kill()
        assert everything(nodes[0]) == before
        gate.open()
        held.release()
        assert set(client.wait_all([running, held], 60).values()) == {"succeeded"}
    assert [len(gate.runs(name)) for name in ("running", "held")] == [1, 1]


@pytest.mark.peer
def test_on_etcd_one_restarted_voter_brings_the_queue_back(cluster):
    with Etcd(cluster.root) as etcd:
        nodes = cluster.start(3, ["--ledger", etcd.url])
        leader = cluster.leader()
        laggard = next(node for node in nodes if node is not leader)
        cut_power(laggard)
        with api(leader) as client:
            client.submit(["true"], array=range(50)).wait(60)
            jobs = client.submit_many([["true"]] * 50, hold=True)
        before = everything(leader)
        cut_power(*cluster.running())

        assert everything(laggard.start()) == before
        with api(laggard) as client:
            client.release(*jobs)
            assert set(client.wait_all(jobs, 60).values()) == {"succeeded"}
