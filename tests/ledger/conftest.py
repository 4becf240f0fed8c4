import pytest

from covey.coordinator.ledger import replica, replication, voters
from covey.coordinator.ledger.etcd import engine

from .etcd import Etcd
from .rig import Rig


@pytest.fixture(autouse=True)
def brief_waits(monkeypatch):
    monkeypatch.setattr(replica, "_BLANK_GRACE_S", 0.2)
    monkeypatch.setattr(engine, "CHECK_S", 0.1)


@pytest.fixture
def impatient(monkeypatch):
    for module in (replication, voters):
        monkeypatch.setattr(module, "REPLACE_AFTER_S", 0.8)


@pytest.fixture(scope="module")
def shared_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
async def embedded(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()


@pytest.fixture(params=["embedded", pytest.param("etcd", marks=pytest.mark.peer)])
async def rig(tmp_path, request):
    rig = Rig(tmp_path, request.getfixturevalue("shared_etcd").settings if request.param == "etcd" else None)
    yield rig
    await rig.close()
