"""A view that omits a node may be older than the node's promotion, so its ledger must not go at once."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from covey.agent import daemon
from covey.protocol.cluster import View

OMITTING = View(1, "leader", ("leader",), ("leader",), ())
NAMING = View(1, "leader", ("leader", "me"), ("leader", "me"), ())


@pytest.mark.parametrize(("then", "removed"), [("nothing", True), ("named", False), ("session ends", False)])
async def test_a_ledger_is_removed_only_if_the_omission_lasts(then, removed, monkeypatch):
    monkeypatch.setattr(daemon, "RETIRE_AFTER_S", 0)
    node = object.__new__(daemon.Daemon)
    for part in "gossip", "uplink", "coordinator", "host", "folder", "_ending":
        setattr(node, part, MagicMock())
    node.info, node._retirement = MagicMock(id="me"), None
    node.folder.update, node.folder.state.voter_names = AsyncMock(), {}
    node.gossip.must_found, node.coordinator.leadership = False, None

    await node.accept_view(OMITTING)
    assert not node.coordinator.retire.called
    if then == "named":
        await node.accept_view(NAMING)
    elif then == "session ends":
        node.session_closed("leader")
    await asyncio.sleep(0.01)  # timers fire in order, so this one is the later
    assert node.coordinator.retire.called == removed
