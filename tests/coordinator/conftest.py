import pytest

from tests.cluster import Cluster
from tests.host.machines import flat_machine


def imagined(root, cpus=4):
    """Options for a node that offers this many CPUs, whatever the machine has."""
    return ["--sysroot", flat_machine(root / f"machine{cpus}", cpus), "--no-pin", "--memory", "4G"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Three nodes of four CPUs, shared by a file's tests."""
    root = tmp_path_factory.mktemp("coordinator")
    with Cluster(root) as started:
        each = {"node1": ["--label", "rack=a", "--resource", "licence=1"], "node2": ["--label", "rack=a"]}
        started.start(3, imagined(root), each)
        yield started
