"""Runs this node's coordinator while it should have one: see `protocol/launch.py`."""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from ..protocol.channel import Channel, over_unix
from ..protocol.errors import ProtocolError
from ..protocol.launch import (
    EtcdSettings,
    Figures,
    Founding,
    FromCoordinator,
    Launch,
    Leadership,
    Peer,
    Peers,
)
from . import durable
from .config import Config
from .folder import COORDINATOR, Folder

log = logging.getLogger(__name__)

_EXIT_PATIENCE_S = 5.0
_PAUSE_S_MIN = 0.05
_PAUSE_S_MAX = 10.0
_STEADY_S = 10.0  # A coordinator that ran this long is restarted without delay.
_BACKLOG_BYTES = 64 << 20
_decoder: msgspec.msgpack.Decoder[FromCoordinator] = msgspec.msgpack.Decoder(FromCoordinator)


def launch_message(config: Config, key: bytes, node: str, cluster_id: str, founding: bool = False) -> Launch:
    files = (path and str(path) for path in (config.etcd_ca, config.etcd_cert, config.etcd_key))
    return Launch(
        folder=str(config.dir / COORDINATOR),
        key=key,
        cluster=config.cluster,
        cluster_id=cluster_id,
        node=node,
        host=config.listen.host,
        port=config.listen.port + 1,
        founding=Founding(config.expect or 1, config.allow_watchdog) if founding else None,
        etcd=config.ledger and EtcdSettings(config.ledger.endpoints, config.ledger.tls, *files),
    )


def python_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]  # -P: the current directory must not shadow modules.


def child_environment() -> dict[str, str]:
    return {name: text for name, text in os.environ.items() if not name.startswith(("NOTIFY_", "WATCHDOG_"))}


class Coordinator:
    def __init__(
        self,
        folder: Folder,
        launch: Callable[[], Launch | None],
        peers: Callable[[], list[Peer]],
        on_leadership: Callable[[Leadership], None],
        on_change: Callable[[], None],
    ) -> None:
        """`launch` gives None while no coordinator should run; call `review` when its answer may change."""
        self.leadership: Leadership | None = None
        self.figures: Figures | None = None
        self.trouble: str | None = None  # why it keeps exiting
        self._path = folder.path / COORDINATOR
        self._lock = folder.coordinator_lock
        self._launch = launch
        self._peers = peers
        self._on_leadership = on_leadership
        self._on_change = on_change
        self._channel: Channel | None = None
        self._wake = asyncio.Event()
        self._retiring = False
        self._dismissed = False

    @property
    def has_folder(self) -> bool:
        return self._path.exists()

    def review(self) -> None:
        if not self._channel:
            self._wake.set()
        elif not self._launch():
            self._dismiss()

    def retire(self) -> None:
        """This node is a voter no more: end the coordinator and remove its ledger."""
        if self._channel or self.has_folder:
            self._retiring = True
            self._dismiss()
            self._wake.set()

    def tell(self, peers: list[Peer]) -> None:
        if self._channel and peers:
            self._channel.send(Peers(peers))
            if self._channel.backlog > _BACKLOG_BYTES:  # It has hung, and a new one starts from all peers.
                self._channel.abort()

    def _dismiss(self) -> None:
        if self._channel:
            self._dismissed = True
            self._channel.abort()

    async def run(self) -> None:
        """Cancelling this ends the coordinator and waits for it."""
        loop, pause = asyncio.get_running_loop(), 0.0
        while True:
            self._wake.clear()
            if self._retiring:
                await self._remove_folder()
            elif not (launch := self._launch()):
                await self._wake.wait()
            else:
                began, self._dismissed = loop.time(), False
                ending = await self._run_once(launch)
                if self._dismissed:
                    continue
                steady = loop.time() - began > _STEADY_S
                pause = 0.0 if steady else min(max(2 * pause, _PAUSE_S_MIN), _PAUSE_S_MAX)
                log.warning("the coordinator %s; starting it again in %g s", ending, pause)
                if pause > 4 * _PAUSE_S_MIN:
                    self.trouble = f"its coordinator {ending} several times in a row; see the daemon's log"
                await asyncio.sleep(pause)

    async def _run_once(self, launch: Launch) -> str:
        """Gives how it ended."""
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                channel = await over_unix(ours)
                try:
                    process = self._spawn(theirs)
                except OSError:
                    channel.abort()
                    raise
        except OSError as error:
            return f"could not be started ({error.strerror})"
        self._channel = channel
        steady = asyncio.get_running_loop().call_later(_STEADY_S, setattr, self, "trouble", None)
        try:
            channel.send(launch)
            channel.send(Peers(self._peers()))
            self.review()
            if self._retiring:
                self._dismiss()
            with contextlib.suppress(OSError, ProtocolError):
                await self._listen(channel)
        finally:
            steady.cancel()
            channel.abort()
            self._channel = self.leadership = self.figures = None
            self._on_change()
            code = await asyncio.to_thread(_reap, process)
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    def _spawn(self, control: socket.socket) -> subprocess.Popen[bytes]:
        # In a group of its own it gets no Ctrl-C, and if it is frozen when orphaned the kernel ends it.
        return subprocess.Popen(
            python_command("covey.coordinator"),
            stdin=control.fileno(),
            env=child_environment(),
            pass_fds=[self._lock],
            process_group=0,
            umask=0o077,
        )

    async def _listen(self, channel: Channel) -> None:
        while True:
            message = await channel.receive(_decoder)
            if isinstance(message, Leadership):
                self.leadership = message
                self._on_leadership(message)
            else:
                self.figures = message
                self._on_change()

    async def _remove_folder(self) -> None:
        log.info("this node is no longer a voter; removing its ledger")
        try:
            await asyncio.to_thread(_remove, self._path)
        except OSError as error:
            log.error("cannot remove %s: %s", self._path, error.strerror)
        self._retiring, self.trouble = False, None


def _reap(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait(_EXIT_PATIENCE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _remove(path: Path) -> None:
    """Renamed first, so that a crash never leaves half a ledger where a coordinator would open it."""
    doomed = path.with_name(f"{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        path.rename(doomed)
        durable.sync_folder(path.parent)
        shutil.rmtree(doomed)
