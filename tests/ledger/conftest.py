import pytest

from covey.coordinator.ledger import replication, voters

from .rig import Rig


@pytest.fixture
def impatient(monkeypatch):
    for module in (replication, voters):
        monkeypatch.setattr(module, "REPLACE_AFTER_S", 0.8)


@pytest.fixture
async def embedded(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()


@pytest.fixture(params=["embedded"])
async def rig(tmp_path, request):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()
