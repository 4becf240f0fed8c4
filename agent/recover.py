"""`coveyd recover`. The coordinator's package does the work on the ledger."""

import asyncio
import subprocess

import msgspec

from ..protocol.cluster import View
from ..protocol.errors import CoveyError, UsageError
from ..protocol.framing import frame
from . import keyfile, values
from .children import launch_message, python_command
from .config import Config
from .folder import Folder
from .gossip.settings import Remembered


class _Recovered(msgspec.Struct):
    cluster_id: str
    summary: str
    term: int


def recover(config: Config, backup: str | None) -> str:
    """Gives a summary for the operator."""
    if not config.may_vote:
        raise UsageError("recover on a node that may vote: not with --client, --watchdog-client or --no-vote")
    key = keyfile.read(config.required_key_file)
    if backup is None and not config.dir.is_dir():
        raise CoveyError(f"there is no node at {config.dir}; give its --dir, or a backup with --from")
    folder = Folder(config.dir)
    try:
        if original := folder.original():
            raise CoveyError(f"{config.dir} is a copy of {original}; recover there, or remove that first")
        remembered = folder.state.gossip
        launch = launch_message(config, key, folder.state.node, remembered.cluster_id or "")
        arguments = [] if backup is None else [str(values.path(backup).absolute())]
        done = subprocess.run(
            [*python_command("covey.coordinator.recover"), *arguments],
            input=frame(msgspec.msgpack.encode(launch)),
            capture_output=True,
            pass_fds=[folder.coordinator_lock],
            umask=0o077,
        )
        if done.returncode:
            raise CoveyError(done.stderr.decode(errors="replace").strip() or "the recovery was killed")
        result = msgspec.json.decode(done.stdout, type=_Recovered)
        member = Remembered(cluster_id=result.cluster_id, peers=remembered.peers)
        # With the new term remembered, no leader of the old cluster can have this ledger removed.
        node = folder.state.node
        view = View(result.term, node, voters=(node,), coordinators=(node,), digests=())
        asyncio.run(folder.store(gossip=member, view=view, voter_names={node: config.name}))
    finally:
        folder.close()
    return f"{result.summary}\nNow start this node's daemon."
