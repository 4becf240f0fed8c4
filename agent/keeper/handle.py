"""The agent's side of the keeper: starts it or takes it over, and talks to it."""

import asyncio
import contextlib
import logging
import os
import select
import signal
import sys
from collections.abc import Callable

import msgspec

from ...protocol import limits, sockets
from ...protocol.channel import Channel, over_unix
from ...protocol.errors import ProtocolError, UnavailableError
from ...protocol.grants import FromKeeper, Inventory, ToKeeper
from ...protocol.local import Caller
from ...protocol.streams import Broken
from ...protocol.vitals import WorkQueue
from ..splice import splice
from .control import SOCKET, Attach, Condition, Ping, Resync, Settings, Shutdown, ToAgent

__all__ = ["KeeperHandle", "Settings", "stop_keeper"]

log = logging.getLogger(__name__)

STOP_PATIENCE_S = limits.KILL_GRACE_S + 20
_START_PATIENCE_S = 10.0
_PING_S = 1.0
_ANSWER_PATIENCE_S = 5.0
_LOG_BYTES = 1 << 20
_decoder: msgspec.msgpack.Decoder[ToAgent] = msgspec.msgpack.Decoder(ToAgent)


class KeeperHandle:
    """Keeps a keeper running and connected for as long as `run` does.

    Messages flow only after `resync`. If the connection breaks, `on_reset` is called, and nothing flows in
    either direction until the next `resync`: the agent must open a new session with the leader.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        settings: Settings,
        on_message: Callable[[FromKeeper], None],
        on_reset: Callable[[], None] = lambda: None,
        on_change: Callable[[], None] = lambda: None,
        *,
        spawn: bool = True,
    ) -> None:
        """`on_change` follows a change of `trouble`. Without `spawn`, systemd runs the keeper."""
        self.pid: int | None = None
        self.tasks = 0
        self._runners = 0
        self.trouble: str | None = None  # why the node is unhealthy
        self.cgroup: str | None = None  # the folder of the cgroup that holds all tasks
        self.connected = asyncio.Event()
        self._folder = os.path.abspath(folder)
        self._settings = msgspec.structs.replace(settings, python=sys.executable)
        self._on_message = on_message
        self._on_reset = on_reset
        self._on_change = on_change
        self._spawn = spawn
        self._channel: Channel | None = None
        self._child: int | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._in_session = False
        self._inventories_due = 0
        self._stopping = False
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        """Returns once `stop` has finished. Cancelling it leaves the keeper and its tasks running."""
        try:
            while channel := await self._reach():
                try:
                    await self._converse(channel)
                except (OSError, ProtocolError) as error:
                    if not self._stopping:
                        log.info("reconnecting to the keeper: %s", error)
                finally:
                    channel.abort()
                    self._end_watch()
                    was_connected, self._channel = self._channel is not None, None
                    self.connected.clear()
                if self._stopping:
                    await asyncio.to_thread(_await_exit, self.pid)
                    self._child_lives()
                if was_connected:
                    self.pid, self.tasks, self._in_session, self._inventories_due = None, 0, False, 0
                    if not self._stopping:
                        self._on_reset()
                else:
                    await asyncio.sleep(0.05)
        finally:
            self._stopped.set()

    def queue(self) -> WorkQueue:
        running = min(self._runners, self.tasks)
        return WorkQueue("tasks", running, self.tasks - running)

    def send(self, message: ToKeeper) -> None:
        if self._channel and self._in_session:
            self._channel.send(message)
            if not self._watch:
                self._watch = asyncio.get_running_loop().call_later(_PING_S, self._ask, self._channel, Ping())

    def resync(self) -> None:
        """The next message passed on is an `Inventory`, taken after all that was sent before this call."""
        self._in_session = True
        if self._channel:
            self._inventories_due += 1
            self._channel.send(Resync())

    async def stop(self) -> None:
        """End all tasks with their grace, pass on their outcomes, and wait for the keeper to exit."""
        self._stopping = True
        if self._channel:
            self._channel.send(Shutdown())
        try:
            await asyncio.wait_for(self._stopped.wait(), STOP_PATIENCE_S)
        except TimeoutError:
            log.error("the keeper did not stop within %.0f s", STOP_PATIENCE_S)

    async def serve_stream(self, caller: Caller, client: Channel) -> None:
        """Copy bytes between a client and the keeper until either closes. Closes `client`."""
        try:
            keeper = await self._connect()
        except OSError:
            client.send(Broken("unavailable", f"the keeper of {self._settings.node} is not running"))
            client.close()
            return
        keeper.send(Attach(caller))
        await splice(client, keeper)

    async def _connect(self) -> Channel:
        # Off the loop, since it blocks once a frozen keeper's backlog is full.
        return await over_unix(await asyncio.to_thread(sockets.connect, f"{self._folder}/{SOCKET}"))

    async def _reach(self) -> Channel | None:
        """A connection to the keeper, which is started if need be. None if there is none left to stop."""
        loop = asyncio.get_running_loop()
        since, next_start, pause = loop.time(), 0.0, 0.01
        while True:
            with contextlib.suppress(OSError):
                return await self._connect()
            if not self._child_lives():
                if self._stopping:
                    return None
                if self._spawn and loop.time() >= next_start:
                    next_start = loop.time() + 2
                    try:
                        self._child = self._start()
                    except OSError as error:
                        self._set_trouble(f"its keeper cannot be started: {error}")
            if loop.time() - since > _START_PATIENCE_S:
                where = f"{self._folder}/keeper.log" if self._spawn else "systemctl status covey-keeper"
                self._set_trouble(self.trouble or f"its keeper is not running; see {where}")
                pause = 0.5
            await asyncio.sleep(pause)

    def _start(self) -> int:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        private = ("NOTIFY_SOCKET", "WATCHDOG_", "COVEYD_")
        with open(f"{self._folder}/keeper.log", "ab") as errors:
            if errors.tell() > _LOG_BYTES:
                errors.truncate(0)
            return os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "covey.agent.keeper", self._folder],
                {name: value for name, value in os.environ.items() if not name.startswith(private)},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, errors.fileno(), 2),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
                    (os.POSIX_SPAWN_DUP2, 0, 1),
                ],
                setsid=True,
                setsigmask=[signal.SIGTERM],  # until the keeper can handle it
            )

    def _child_lives(self) -> bool:
        try:
            if self._child and os.waitpid(self._child, os.WNOHANG)[0] == 0:
                return True
        except ChildProcessError:
            pass
        self._child = None
        return False

    async def _converse(self, channel: Channel) -> None:
        self._ask(channel, self._settings)
        await channel.follow(_decoder, lambda message: self._hear(channel, message))

    def _hear(self, channel: Channel, message: ToAgent) -> None:
        if isinstance(message, Condition):
            self.pid, self.tasks, self.cgroup = message.pid, message.tasks, message.cgroup
            self._runners = message.runners
            self._end_watch()
            if not self._channel:
                self._welcome(channel)
            self._set_trouble(message.trouble)
            return
        if isinstance(message, Inventory):
            self._inventories_due -= 1
        if self._in_session and not self._inventories_due:
            self._on_message(message)

    def _ask(self, channel: Channel, question: Settings | Ping) -> None:
        """A frozen keeper makes its node unhealthy, so that no more work piles up there."""
        channel.send(question)
        trouble = "its keeper does not answer; it may be stopped, or waiting for its disk"
        self._watch = asyncio.get_running_loop().call_later(_ANSWER_PATIENCE_S, self._set_trouble, trouble)

    def _end_watch(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None

    def _welcome(self, channel: Channel) -> None:
        self._channel = channel
        self.connected.set()
        if self._in_session:
            self.resync()
        if self._stopping:
            channel.send(Shutdown())

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_change()


def _await_exit(pid: int | None, first: signal.Signals | None = None) -> bool:
    if pid is None:
        return True
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb", buffering=0) as process:
        if first:
            signal.pidfd_send_signal(process.fileno(), first)
            signal.pidfd_send_signal(process.fileno(), signal.SIGCONT)
        exits = select.poll()
        exits.register(process, select.POLLIN)
        return bool(exits.poll(STOP_PATIENCE_S * 1000))
    return True


def stop_keeper(folder: str | os.PathLike[str]) -> bool:
    """Stop a keeper that has no agent, and its tasks. Blocks until it is gone; False if there was none."""
    try:
        with sockets.connect(os.path.join(folder, SOCKET)) as connection:
            pid = sockets.peer(connection)[0]
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    if not _await_exit(pid, signal.SIGTERM):
        raise UnavailableError(f"the keeper (process {pid}) did not stop; a task may hang on a dead mount")
    return True
