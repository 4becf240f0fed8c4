"""Several real nodes: founding, failing over, and keeping out what does not belong."""

import shutil
import signal
import subprocess

import msgspec
import pytest

from covey.agent import folder, keyfile
from covey.protocol.local import Jobs, Show, Wait
from tests.agent.test_node import start_sleeper, submit
from tests.cluster import Cluster, wait_until


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def has_problem(node, *words):
    def found():
        problems = node.status()["problems"]
        return [problem for problem in problems if all(word in problem for word in words)]

    return wait_until(found, f"{node.name} to report {words}")


def test_three_nodes_stream_output_and_outlive_their_leader(cluster):
    nodes = cluster.start(3)
    leader = cluster.leader()
    here, there = (node for node in nodes if node is not leader)
    assert here.status()["voters"] == ["node1", "node2", "node3"]
    assert here.covey("run", "--node", there.name, "cat", input="in and out").stdout == "in and out"

    job = submit(here, "sh", "-c", "until [ -e go ]; do sleep 0.05; done", node=[there.name])
    with here.connect() as waiting:
        waiting.send(Wait([job]))
        leader.freeze("coordinator")
        (cluster.root / "go").touch()
        assert waiting.receive()["result"] == [[job, "succeeded"]]
    assert cluster.leader([here]) is not leader
    leader.kill("agent")
    has_problem(here, f"{leader.name} is dead")
    assert here.status()["health"] == "degraded"
    wait_until(lambda: f"{leader.name} is dead" in here.log(), "the verdict to be logged")


@pytest.mark.slow
def test_a_wrong_key_cluster_name_or_jar_keeps_a_node_out_and_stops_nobody(cluster):
    [first] = cluster.start(1)
    keyfile.generate(cluster.root / "other.key")
    (cluster.root / "extra").write_text("more code")
    strangers = {
        "key": cluster.add("a", ["--key-file", cluster.root / "other.key"], wait=False),
        "cluster": cluster.add("b", ["--cluster", "other"], wait=False),
        "jar": cluster.add("c", ["--jar", cluster.root / "extra"], wait=False),
    }
    for cause, node in strangers.items():
        has_problem(node, "refused", cause)
        wait_until(
            lambda node=node, cause=cause: any(
                row["state"] == "refused" and row["address"].startswith(node.host) and cause in row["reason"]
                for row in first.json("nodes")
            ),
            f"the cluster to show the wrong {cause}",
        )
    assert first.covey("run", "--each-node", "printenv", "COVEY_NODE").stdout == "node1\n"
    assert first.status()["voters"] == ["node1"]
    assert all(node.running for node in cluster.nodes)


@pytest.mark.slow
def test_a_copy_a_namesake_and_another_clusters_node_are_refused(cluster):
    [first] = cluster.start(1)
    second = cluster.add()
    foreigner = cluster.define("foreigner", ["--expect", 1]).start()
    cluster.wait_ready([foreigner])
    foreigner.stop()
    foreigner.options = ["--join", first.address]
    job, _ = start_sleeper(first)
    identity = second.members()["node2"]["id"]

    copy = cluster.define("copy", ["--join", first.address])
    shutil.copytree(second.dir, copy.dir, ignore=shutil.ignore_patterns("*.sock"))
    has_problem(copy.start(), "refused", f"copy of {second.dir}")
    clone = cluster.define("clone", ["--join", first.address])  # as on another host, far from its original
    clone.dir.mkdir()
    state = msgspec.structs.replace(folder.read_state(second.dir), path=bytes(clone.dir))
    (clone.dir / "node").write_bytes(folder.encode(state))
    has_problem(clone.start(), "this node is refused")
    has_problem(cluster.add("namesake", ["--name", "NODE2"], wait=False), "this node is refused", "name")
    has_problem(foreigner.start(), "refused", "cluster")

    assert second.covey("run", "--node", "node2", "printenv", "COVEY_NODE").stdout == "node2\n"
    row = first.members()["node2"]
    assert (row["id"], row["address"], row["state"]) == (identity, second.address, "alive")
    assert first.ask(Show(job))["state"] == "running"
    assert foreigner.ask(Jobs("all")) == []
    assert all(node.running for node in cluster.nodes)


@pytest.mark.slow
def test_a_cluster_comes_back_from_a_power_cut_in_other_folders_on_other_addresses(cluster):
    nodes = cluster.start(3)
    job = submit(nodes[0], "true", hold=True)
    for process in cluster.processes():
        process.send_signal(signal.SIGSTOP)
    cluster.close()
    for node in nodes:
        node.host, node.dir = cluster.new_host(), node.dir.rename(f"{node.dir}-moved")
    for node in reversed(nodes):
        node.options = ["--expect", 3, "--join", nodes[0].address, "--join", nodes[1].address]
        node.start()
        if node is nodes[-1]:
            has_problem(node, "no coordinator", "1 of 3 voters", "node1, node2")
            assert node.status()["health"] == "down"
    nodes[2].covey("release", job)
    assert nodes[1].ask(Wait([job])) == [[job, "succeeded"]]


@pytest.mark.slow
def test_recover_rebuilds_a_cluster_from_its_last_voter(cluster):
    nodes = cluster.start(3)
    survivor = cluster.leader()  # Of the others, only one is sure to have the latest entry.
    others = [node for node in nodes if node is not survivor]
    job = submit(survivor, "true", hold=True)
    submit(survivor, "false")
    for node in others:
        node.kill("agent")
    recover = [*cluster.coveyd, "recover", "--dir", survivor.dir, "--key-file", cluster.key_file]
    survivor.stop()
    subprocess.run(recover, env=cluster.environment, check=True)
    survivor.start()
    assert survivor.ask(Show(job))["state"] == "held"
    assert survivor.status()["voters"] == [survivor.name]
    for node in others:
        node.start()
    wait_until(lambda: all(len(node.status()["voters"]) == 3 for node in others), "the old voters to rejoin")
    cluster.wait_ready()
    others[0].covey("release", job)
    assert others[1].ask(Wait([job])) == [[job, "succeeded"]]


@pytest.mark.slow
def test_an_unhealthy_node_gets_no_task_and_a_client_has_no_keeper(cluster):
    script = cluster.root / "health"
    script.write_text("#!/bin/sh\necho ERROR the fan is off\n")
    script.chmod(0o755)
    [first] = cluster.start(1)
    cluster.add("ill", ["--health-script", script])
    client = cluster.add("login", ["--client"])
    has_problem(client, "ill is unhealthy", "ERROR the fan is off")
    assert client.covey("run", "--array", "1-20", "printenv", "COVEY_NODE").stdout == "node1\n" * 20
    assert (client.pid("keeper"), client.pid("coordinator")) == (None, None)
    client.stop()
    wait_until(lambda: first.members()["login"]["state"] == "left", "the client to have left")


@pytest.mark.slow
def test_a_watchdog_that_leaves_takes_the_cluster_with_it(cluster):
    [first] = cluster.start(1, ["--allow-watchdog"])
    watchdog = cluster.add("dog", ["--watchdog-client"])
    start_sleeper(watchdog)
    watchdog.stop()
    wait_until(lambda: not cluster.processes(), "everything to stop")
    assert first.process.wait() == 0


@pytest.mark.root
def test_three_hosts_form_a_cluster_by_broadcast_alone(tmp_path):
    with Cluster(tmp_path, namespaces=True) as cluster:
        nodes = cluster.start(3, broadcast=True)
        names = nodes[0].covey("run", "--each-node", "printenv", "COVEY_NODE").stdout
        assert sorted(names.split()) == ["node1", "node2", "node3"]

        leader = cluster.leader()
        others = [node for node in nodes if node is not leader]
        cluster.partition([leader], others)
        cluster.leader(others, other_than=leader)
        has_problem(leader, "no coordinator")
        cluster.heal()
        assert leader.covey("run", "--node", others[0].name, "echo", "healed").stdout == "healed\n"
