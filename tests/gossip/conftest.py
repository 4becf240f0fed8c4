import pytest

from .hosts import Hosts


@pytest.fixture
async def hosts():
    started = Hosts()
    yield started
    for host in started:
        await host.kill()
