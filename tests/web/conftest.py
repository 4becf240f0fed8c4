import pytest

from tests.cluster import Cluster
from tests.web.serving import machine, serving


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Three nodes, each with two sockets of four cores with two threads. node3 does not offer CPU 0."""
    root = tmp_path_factory.mktemp("web")
    with Cluster(root) as started:
        started.start(3, machine(root / "machine", 2, 4, 2), each={"node3": ["--cpuset", "1-15"]})
        yield started


@pytest.fixture(scope="package")
def web(cluster):
    with serving(cluster.nodes[0].dir) as started:
        yield started.sign_in()
