import pytest

from covey.client import Cluster as Client
from tests.cluster import Cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Three nodes for all of these tests. A test that stops an agent starts it again."""
    with Cluster(tmp_path_factory.mktemp("client")) as started:
        started.start(3)
        yield started


@pytest.fixture
def node(cluster):
    return cluster.nodes[0]


@pytest.fixture
def client(node):
    with Client(node.dir) as connected:
        yield connected
        unfinished = [job.id for job in connected.jobs()]
        connected.control("cancel", unfinished)
        connected.wait_all(unfinished)


@pytest.fixture
def gate(tmp_path):
    """`gate.wait` is a shell command that blocks until `gate.open()`."""

    class Gate:
        wait = f"until [ -e {tmp_path}/gate ]; do sleep 0.02; done"

        def open(self):
            (tmp_path / "gate").touch()

    yield Gate()
    Gate().open()
