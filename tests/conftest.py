import pytest
from hypothesis import HealthCheck, settings

from covey.client import Cluster as Client
from tests.gates import Gate

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "covey", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("covey")


@pytest.fixture
def client(cluster):
    with Client(cluster.nodes[0].dir) as connected:
        yield connected
        unfinished = [job.id for job in connected.jobs()]
        connected.control("cancel", unfinished)
        connected.wait_all(unfinished)


@pytest.fixture
def gate(tmp_path):
    yield (closed := Gate(tmp_path))
    closed.open()
