import pytest
import pytest_asyncio

from .rig import Rig


async def _rig(folder):
    rig = await Rig(folder).attach()
    yield rig
    await rig.close()
    assert "Traceback" not in (folder / "keeper/keeper.log").read_text()


@pytest.fixture
async def rig(tmp_path):
    """A keeper that the test may damage."""
    async for rig in _rig(tmp_path):
        yield rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def node(tmp_path_factory):
    """A keeper that a module's tests share."""
    async for rig in _rig(tmp_path_factory.mktemp("node")):
        yield rig
