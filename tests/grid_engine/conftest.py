import pytest

from tests.cluster import Cluster
from tests.grid_engine.lab import Lab, machine


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    root = tmp_path_factory.mktemp("grid")
    special = [
        "--label",
        "long.q=queue",
        "--label",
        "rack=7",
        "--label",
        "ssd=true",
        "--resource",
        "licence=2",
    ]
    with Cluster(root) as started:
        started.start(2, machine(root / "machine", 2, 2, 2), each={"node2": special})
        yield started


@pytest.fixture
def lab(cluster, tmp_path):
    lab = Lab(cluster.nodes[0], tmp_path)
    yield lab
    with lab.client() as client:
        unfinished = [job.id for job in client.jobs()]
        client.control("cancel", unfinished)
        client.wait_all(unfinished)
