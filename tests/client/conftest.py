import pytest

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
