"""Wires a node's parts together: gossip, the host, the keeper, the coordinator and the leader's session."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from ..protocol import link, sockets
from ..protocol.channel import Channel
from ..protocol.cluster import RETIRE_AFTER_S, Pulse, View
from ..protocol.errors import CoveyError
from ..protocol.grants import ToKeeper
from ..protocol.launch import Launch, Leadership, Peer
from ..protocol.node import NodeInfo
from . import folder as folders
from . import ports
from .children import Coordinator, launch_message
from .config import Config
from .folder import Folder
from .gateway import Gateway
from .gossip.report import Member
from .gossip.settings import Settings as GossipSettings
from .gossip.shell import Gossip
from .host.monitor import Activity, Host
from .keeper.control import SOCKET
from .keeper.handle import KeeperHandle
from .keeper.handle import Settings as KeeperSettings
from .metrics import MetricsServer
from .notify import notify
from .stop import STOP_SIGNAL
from .streams import Streams
from .threads import CountedThreads
from .uplink import Uplink
from .values import Address
from .verdicts import Verdicts
from .window import Window

log = logging.getLogger(__name__)

_FAREWELL_S = 3.0  # for each of the steps of leaving that needs another node
_COPY_CHECK_S = 2.0


class Daemon:
    def __init__(self, config: Config, key: bytes, folder: Folder, info: NodeInfo, own_keeper: bool) -> None:
        """Without `own_keeper`, systemd runs the keeper."""
        self.config = config
        self.folder = folder
        self.info = info
        self.started = time.time()
        self.copy_of: str | None = None
        self._key = key
        self._own_keeper = own_keeper
        self._tasks = asyncio.TaskGroup()
        self._running: set[asyncio.Task[None]] = set()
        self._ending = asyncio.Event()
        self._admitted = asyncio.Event()
        self._leaving = False
        self._retirement: asyncio.TimerHandle | None = None
        self._own_host = "127.0.0.1"
        self._verdicts = Verdicts()
        self._threads = CountedThreads("blocking_calls")
        self._unhealthy: str | None = None
        self._refusal: str | None = None
        folder.on_trouble = self._health_changed
        self.host = Host(
            info.offer,
            folder.path,
            health_script=config.health_script,
            sysroot=config.sysroot,
            activity=self._activity,
            on_change=self._health_changed,
            runs_tasks=info.role == "worker",
        )
        self.gossip = Gossip(
            key,
            self._gossip_settings(),
            folder.state.gossip,
            store=lambda remembered: folder.store(gossip=remembered),
            vitals=self.host.vitals,
            on_stream=self._serve_stream,
            on_members=self._members_changed,
            on_change=self._gossip_changed,
        )
        self.uplink = Uplink(self.gossip.link, info, self)
        self.keeper = self._make_keeper() if info.role == "worker" else None
        self.coordinator = Coordinator(
            folder, self._launch, self._peers, self._leadership_changed, self._health_changed
        )
        self.streams = Streams(info.id, self.gossip, self.keeper)
        self.window = Window(self)
        self.gateway = Gateway(self.uplink, self.window)
        self._metrics = MetricsServer(self.window.snapshot, self.window.targets)

    def _gossip_settings(self) -> GossipSettings:
        config = self.config
        return GossipSettings(
            cluster=config.cluster,
            id=self.info.id,
            name=config.name,
            boot=secrets.token_hex(8),
            jar_digest=self.info.jar_digest,
            host=config.listen.host,
            port=config.listen.port,
            role=config.role,
            may_vote=config.may_vote,
            skip_jar_check=config.skip_jar_check,
            advertise=config.advertise,
            join=tuple((host, port) for host, port in config.join),
            expect=config.expect,
            cpu_level=self.info.offer.cpu_level,
            metrics_port=config.metrics_address.port,
        )

    def _make_keeper(self) -> KeeperHandle:
        info = self.info
        return KeeperHandle(
            self.folder.path / folders.KEEPER,
            KeeperSettings(
                info.name, info.jar_digest, info.offer.cpus, info.offer.memory, self.config.no_pin
            ),
            on_message=self.uplink.from_keeper,
            on_reset=self.uplink.reset,
            on_change=self._health_changed,
            spawn=self._own_keeper,
        )

    # Starting and stopping.

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(self._threads)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # as under nohup
                loop.add_signal_handler(number, self._ending.set)
        loop.add_signal_handler(STOP_SIGNAL, self._stop)
        self._check_copy()
        if not self.copy_of:
            await self._bind()
        path = self.folder.path / sockets.LOCAL_SOCKET
        server = await self.gateway.listen(path)
        log.info("%s listens on %s, with its folder at %s", self.info.name, self.config.listen, path.parent)
        notify("READY=1")
        try:
            async with self._tasks:
                self._spawn(self._take_part())
                self._spawn(_feed_watchdog())
                await self._ending.wait()
                notify("STOPPING=1")
                await self._wind_down()
                for task in self._running:
                    task.cancel()
        except* CoveyError as failures:
            raise failures.exceptions[0] from None
        finally:
            path.unlink(missing_ok=True)
            server.close()
            self._metrics.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._tasks.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def _bind(self) -> None:
        host, port = self.config.listen
        with ports.explained(self.config.listen, "--listen"):
            await self.gossip.start()
        if self.config.may_vote:
            with ports.explained(Address(host, port + 1), "--listen, whose next port is the coordinator's"):
                trial = link.bind(host, port + 1, socket.SOCK_STREAM)
            with trial:
                if (bound := trial.getsockname()[0]) not in ("::", "0.0.0.0"):
                    self._own_host = bound  # --listen may be a name.
        with ports.explained(self.config.metrics_address, "--metrics"):
            await self._metrics.start(*self.config.metrics_address)

    def _check_copy(self) -> None:
        original = self.folder.original()
        self.copy_of = original and (
            f"its folder is a copy of {original}, and two nodes cannot share an identity. "
            "Start it with an empty folder or, if the node has moved, remove the original"
        )

    async def _take_part(self) -> None:
        if self.copy_of:
            log.error("this node is refused: %s", self.copy_of)
            while self.copy_of:
                await asyncio.sleep(_COPY_CHECK_S)
                self._check_copy()
            await self._bind()
        await self.folder.claim()
        self._spawn(self.host.run())
        self._spawn(self.gossip.run())
        self._spawn(self.coordinator.run())
        if self.keeper:
            self._spawn(self.keeper.run())
        self._admitted.set()
        self._gossip_changed()
        await self.host.checked()
        self._health_changed()
        await self.uplink.run()

    def _stop(self) -> None:
        self._leaving = True
        self._ending.set()

    async def _wind_down(self) -> None:
        if not self._admitted.is_set():
            return
        keeper = self.keeper
        if keeper and not self._own_keeper and not _listens(self.folder.path / folders.KEEPER):
            if self._leaving:
                await _briefly(keeper.connected.wait())  # systemd may be just starting it.
            else:
                keeper, self._leaving = None, True  # systemd has stopped it, so the whole service is going.
        if not self._leaving:
            log.info("exiting%s", "; the keeper and its tasks go on" if self.keeper else "")
            return
        log.info("leaving the cluster")
        busy = keeper is not None and (keeper.tasks > 0 or not keeper.connected.is_set())
        if busy and self.view:
            await _briefly(self.uplink.opened.wait())
        await _briefly(self.uplink.settle())  # A leader that knows of it sends no more work.
        if keeper:
            await keeper.stop()
        if self.keeper:
            await _briefly(self.uplink.fence())  # The last outcomes are in the ledger.
        await _briefly(self.gossip.leave())

    # What the parts tell each other.

    async def _serve_stream(self, channel: Channel) -> None:
        await self.streams.serve(channel)

    def _members_changed(self, members: list[Member]) -> None:
        self.coordinator.tell(_as_peers(members))
        self._verdicts.note(one for one in members if one.id != self.info.id)
        for member in members:
            if member.liveness in ("dead", "left"):
                self.streams.cut(member.id)

    def _peers(self) -> list[Peer]:
        return _as_peers(self.gossip.members())

    def _gossip_changed(self) -> None:
        gossip = self.gossip
        if gossip.refusal != self._refusal and not self._leaving:
            self._refusal = gossip.refusal
            log.warning("this node is %s", f"refused: {gossip.refusal}" if gossip.refusal else "admitted")
        self.coordinator.review()
        if self.cluster_id:
            self.uplink.hear(gossip.leader.term, gossip.leader.node)
            self.uplink.wake()
        else:
            self.uplink.reset()

    def _launch(self) -> Launch | None:
        view, founding = self.view, self.gossip.must_found and not self.view
        named = view is not None and self.info.id in view.coordinators
        # A folder or an old view counts only until a live leader has had its say.
        wanted = named or (not self.uplink.connected and (founding or self.coordinator.has_folder))
        if not self.cluster_id or not wanted:
            return None
        return launch_message(self.config, self._key, self.info.id, self.cluster_id, founding)

    def _leadership_changed(self, leadership: Leadership) -> None:
        self.gossip.set_leader(leadership.term, leadership.leader)
        self.uplink.hear(leadership.term, leadership.leader)
        self.uplink.wake()
        if leadership.leader and self.gossip.must_found:
            self._spawn(self.gossip.founded())

    def _health_changed(self) -> None:
        figures = self.coordinator.figures
        reasons = (
            self.host.unhealthy,
            self.folder.trouble,
            self.keeper.trouble if self.keeper and not self._leaving else None,
            figures.problem if figures and figures.unhealthy else None,
        )
        unhealthy = "; ".join(filter(None, reasons)) or None
        if unhealthy != self._unhealthy:
            self._unhealthy = unhealthy
            log.warning("this node is %s", f"unhealthy: {unhealthy}" if unhealthy else "healthy again")
            self.gossip.set_health(unhealthy)
            self.uplink.send_pulse()

    def _activity(self) -> Activity:
        keeper = self.keeper
        self.host.keeper_pid = keeper and keeper.pid
        return Activity(
            tasks_held=keeper.tasks if keeper else 0,
            requests_in_flight=len(self.uplink.relay),
            open_connections=self.gateway.connections + self.uplink.connected,
            queues=(*self.uplink.queues(), self._threads.queue(), *([keeper.queue()] if keeper else [])),
        )

    # The uplink's owner.

    @property
    def unhealthy(self) -> str | None:
        return self._unhealthy

    @property
    def view(self) -> View | None:
        return self.folder.state.view

    @property
    def cluster_id(self) -> str | None:
        return self.gossip.cluster_id if self.gossip.settled and not self.copy_of else None

    def possible_voters(self) -> Sequence[str]:
        members = self.gossip.members()
        return [one.id for one in members if one.id and one.role == "worker" and one.liveness == "alive"]

    def coordinator_address(self, node: str) -> tuple[str, int] | None:
        if node == self.info.id:
            return self._own_host, self.config.listen.port + 1
        member = self.gossip.member(node)
        return (member.host, member.port + 1) if member else None

    def pulse(self) -> Pulse:
        return Pulse(self._unhealthy, self.host.utilization(), self._leaving)

    def why_no_leader(self) -> str:
        return self.window.why_no_leader()

    async def accept_view(self, view: View) -> None:
        old = self.view
        if self.gossip.must_found:
            await self.gossip.founded()
        names = self.folder.state.voter_names | {one.id: one.name for one in self._known(view.voters)}
        await self.folder.update(view=view, voter_names={id: names[id] for id in view.voters if id in names})
        self.gossip.set_view(view)
        if not old or old.term != view.term or not self.uplink.connected:
            leader = self.gossip.member(view.leader)
            log.info("%s coordinates, in term %d", leader.name if leader else view.leader, view.term)
        if self.info.id in view.coordinators:
            self._keep_ledger()
        elif not self._retirement:
            self._retirement = asyncio.get_running_loop().call_later(RETIRE_AFTER_S, self._retire, view.term)
        self.coordinator.review()
        if view.shutdown and not self._leaving:
            log.warning("a watchdog client has gone, so the cluster shuts down")
            self._stop()

    def _keep_ledger(self) -> None:
        if self._retirement:
            self._retirement.cancel()
        self._retirement = None

    def _retire(self, term: int) -> None:
        self._retirement = None
        if not ((own := self.coordinator.leadership) and own.term > term):
            self.coordinator.retire()

    def _known(self, nodes: Sequence[str]) -> list[Member]:
        return [member for node in nodes if (member := self.gossip.member(node))]

    def session_opened(self) -> None:
        if self.keeper:
            self.keeper.resync()

    def session_closed(self, leader: str) -> None:
        self._keep_ledger()
        self.host.set_clock_offset(None)
        if not self._ending.is_set() and leader != self.info.id:
            self.gossip.doubt(leader)

    def to_keeper(self, message: ToKeeper) -> None:
        if self.keeper:
            self.keeper.send(message)

    def clock_offset(self, seconds: float) -> None:
        self.host.set_clock_offset(seconds)


def _listens(keeper_folder: Path) -> bool:
    try:
        sockets.connect(keeper_folder / SOCKET).close()
    except OSError:
        return False
    return True


def _as_peers(members: list[Member]) -> list[Peer]:
    return [Peer(one.id, one.host, one.port + 1, one.liveness) for one in members if one.id]


async def _briefly(work: Coroutine[Any, Any, object]) -> None:
    with contextlib.suppress(OSError):  # TimeoutError is one.
        async with asyncio.timeout(_FAREWELL_S):
            await work


async def _feed_watchdog() -> None:
    period = os.environ.get("WATCHDOG_USEC", "")
    while period.isdigit() and int(period):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(period) / 1e6 / 3)
