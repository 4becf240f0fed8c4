import pytest
from hypothesis import HealthCheck, settings

from tests.gates import Gate

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "covey", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("covey")


@pytest.fixture
def gate(tmp_path):
    yield (closed := Gate(tmp_path))
    closed.open()
