import pytest

from tests.cluster import Cluster
from tests.faults.tools import Gate, crashes


def _watched(cluster):
    with cluster:
        yield cluster
        cluster.print_logs()  # pytest shows them after a failure
        assert crashes(cluster) == []


@pytest.fixture
def cluster(tmp_path):
    yield from _watched(Cluster(tmp_path))


@pytest.fixture
def hosts(tmp_path):
    """A cluster whose nodes have network namespaces."""
    yield from _watched(Cluster(tmp_path, namespaces=True))


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path))
    gate.open()
