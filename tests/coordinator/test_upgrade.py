"""A cluster under load moves to another build."""

import os
import shutil
from pathlib import Path

import pytest

import covey.agent
from covey.agent.gossip.jar import jar_digest
from covey.client import Cluster as Client
from covey.protocol.errors import RefusedError
from tests.cluster import Cluster, wait_until

pytestmark = pytest.mark.slow


def another_build(root):
    source = Path(covey.agent.__file__).parents[1]
    for package in ("agent", "client", "coordinator", "deploy", "protocol"):
        shutil.copytree(source / package, root / "covey" / package)
    with (root / "covey/agent/keeper/__init__.py").open("a") as file:
        file.write("# the next release\n")
    return jar_digest(root=root / "covey")


@pytest.fixture
def upgrading(tmp_path, gate):
    """Under load, with a long task on each node. Afterwards every task must have succeeded, once."""
    with Cluster(tmp_path / "cluster") as cluster:
        nodes = cluster.start(3)
        digest = another_build(tmp_path / "next")
        keepers = [node.pid("keeper") for node in nodes]
        with Client(nodes[0].dir) as client:
            long = client.submit(gate.command, each_node=True, cpus=0.1)
            gate.reached(long, 3)
            script = f"echo $COVEY_TASK >> {tmp_path}/record; [ -e {tmp_path}/gate ] || sleep 0.5"
            load = client.submit(["sh", "-c", script], array=range(1000), cpus=0.3)
            cluster.environment["PYTHONPATH"] = os.fspath(tmp_path / "next")
            yield cluster, client, digest
            wait_until(lambda: {(n.state, n.jar_digest) for n in client.nodes()} == {("alive", digest)})
            assert [node.pid("keeper") for node in nodes] == keepers
            gate.open()
            assert set(client.wait_all([long, load]).values()) == {"succeeded"}
            assert client.submit(["true"], each_node=True).wait().counts["succeeded"] == 3
        assert sorted(map(int, (tmp_path / "record").read_text().split())) == list(range(1000))


def test_node_by_node(upgrading):
    cluster, client, digest = upgrading
    old = client.nodes()[0].jar_digest
    client.allow_jar(digest)
    with pytest.raises(RefusedError, match="majority"):
        client.revoke_jar(old)
    for node in cluster.nodes:
        node.kill("agent", 15)
        node.start()
        cluster.wait_ready()
        for each in cluster.nodes:
            assert client.submit(["true"], node=each.name, cpus=0.1, priority=1).wait().succeeded
    client.revoke_jar(old[:12])


def test_all_at_once(upgrading):
    cluster, _, _ = upgrading
    for node in cluster.nodes:
        node.kill("agent", 15)
    for node in cluster.nodes:
        node.start()
