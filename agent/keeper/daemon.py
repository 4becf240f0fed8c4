"""The keeper's process: connects the grant table to the journal, the shepherds and the agent."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket

import msgspec
from msgspec import Struct

from ...protocol import sockets
from ...protocol.channel import Channel, serve_unix
from ...protocol.errors import ProtocolError
from ...protocol.limits import GREETING_BYTES
from ..notify import notify
from . import journal, processes
from .actions import Begin, Kill, Store, Tell
from .contain import Cgroups
from .control import SOCKET, Attach, Condition, FromAgent, Opening, Ping, Resync, Settings, Shutdown
from .crew import Crew
from .member import Member
from .nursery import Nursery
from .sampler import sample
from .scratch import remove_tree
from .serve import Stream
from .tasks import State, Table

log = logging.getLogger(__name__)

_CONDITION_S = 0.1
_JOURNAL_RETRY_S = 2.0
_EXIT_PATIENCE_S = 2.0
_AGENT_BACKLOG_BYTES = 256 << 20
_opening: msgspec.msgpack.Decoder[Opening] = msgspec.msgpack.Decoder(Opening)
_from_agent: msgspec.msgpack.Decoder[FromAgent] = msgspec.msgpack.Decoder(FromAgent)


class Estate(Struct):
    """All that a keeper has. An upgrade passes it to the new code in memory, so only add to it."""

    lock: int  # descriptors
    listener: int
    table: State
    cgroups: Cgroups | None
    settings: Settings = Settings("", "", (), 0)  # until the first agent comes
    members: list[Member] = []
    version: int = 1


def found(folder: str, lock: int, delegated: bool) -> Estate:
    """Start afresh, after whatever keeper had this folder before."""
    cgroups = Cgroups.claim(delegated)
    if os.path.exists(f"{folder}/journal"):
        nursery = Nursery(folder, cgroups)
        nursery.kill_predecessors_tasks()
        for path in nursery.scratch_folders():
            remove_tree(path)
    table = Table.recovered(os.urandom(8).hex(), journal.read(f"{folder}/journal"))
    return Estate(lock, sockets.listen(f"{folder}/{SOCKET}").detach(), table.state(), cgroups)


class Keeper:
    def __init__(self, folder: str, estate: Estate) -> None:
        self._folder = folder
        self._estate = estate
        self._loop = asyncio.get_running_loop()
        self._table = Table(estate.table)
        self._nursery = Nursery(folder, estate.cgroups)
        self._crew = Crew(folder, self._table, self._nursery, estate.settings, self._step)
        self._journal = journal.Journal(f"{folder}/journal", self._table.records)
        self._agent: Channel | None = None
        self._condition: Condition | None = None
        self._upgrade_trouble: str | None = None
        self._step_due = False
        self._tick: asyncio.TimerHandle | None = None
        self._tick_at = math.inf
        self._active = asyncio.Event()  # set by every step
        self._busy = asyncio.Event()  # set while tasks run
        self._stopping = False
        self._stopped = asyncio.Event()

    async def run(self) -> None:
        processes.adopt_orphans()
        self._loop.set_exception_handler(_crash)
        while self._estate.members:
            self._crew.adopt(self._estate.members.pop())
        for number in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(number, self._stop)
        # uvloop keeps SIGCHLD from `add_signal_handler`.
        signal.signal(signal.SIGCHLD, self._note_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGHUP])
        listener = socket.socket(fileno=os.dup(self._estate.listener))
        server = await serve_unix(self._accept, listener, backlog=socket.SOMAXCONN)
        self._reap()
        notify("READY=1")
        async with asyncio.TaskGroup() as group:
            chores = [
                group.create_task(each)
                for each in (self._crew.logs.sweep(), self._tend(), sample(self._crew, self._busy))
            ]
            await self._stopped.wait()
            server.close()
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_EXIT_PATIENCE_S):
                    await self._take_leave()
            for chore in chores:
                chore.cancel()

    def _note_child(self, *_: object) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._reap)

    def _reap(self) -> None:
        self._crew.pool.reap()
        self._step()

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            notify("STOPPING=1")
            self._send_condition()
            self._table.evict("its node was stopped", processes.now())
            self._step()

    async def _take_leave(self) -> None:
        self._crew.pool.dismiss_idle()
        self._nursery.stop_zygote()
        while self._crew.pool.members or processes.Census().children(os.getpid()):
            await asyncio.sleep(0.005)
        while self._agent and self._agent.backlog:
            await asyncio.sleep(0.005)

    # The table.

    def _step(self) -> None:
        """Carry out all that the table wants."""
        self._step_due = False
        table, crew = self._table, self._crew
        while actions := table.actions(processes.now()):
            for action in actions:
                if isinstance(action, Store):
                    stored = self._journal.store(action.records, action.sync)
                    if not stored:
                        self._send_condition()
                    table.stored(stored, processes.now())
                elif isinstance(action, Tell):
                    if self._agent:
                        self._agent.queue(action.message)
                elif isinstance(action, Begin):
                    crew.begin(action)
                elif isinstance(action, Kill):
                    crew.kill(action)
                else:
                    crew.relay(action)
        if self._agent:
            self._agent.flush()
        if (deadline := table.deadline()) is not None and deadline < self._tick_at:
            if self._tick:
                self._tick.cancel()
            self._tick_at = deadline
            self._tick = self._loop.call_later(min(deadline - processes.now(), 3600) + 0.001, self._keep_time)
        self._active.set()
        if crew.working:
            self._busy.set()
        if self._stopping and table.idle:
            self._stopped.set()

    def _keep_time(self) -> None:
        self._tick, self._tick_at = None, math.inf
        for member in list(self._crew.working.values()):
            self._crew.collect(member)
        self._table.tick(processes.now())
        self._step()

    async def _tend(self) -> None:
        """Keep the agent informed, and try a failed journal again."""
        while True:
            await self._active.wait()
            await asyncio.sleep(_CONDITION_S)
            self._active.clear()
            self._send_condition()
            if self._agent and self._agent.backlog > _AGENT_BACKLOG_BYTES:
                self._agent.abort()
            if self._journal.trouble:
                await asyncio.sleep(_JOURNAL_RETRY_S)
                self._journal.rewrite()
                self._active.set()

    def _send_condition(self) -> None:
        cgroups = self._estate.cgroups
        trouble = (
            "its keeper is stopping" if self._stopping else self._journal.trouble or self._upgrade_trouble
        )
        tasks, runners = self._table.tasks_held, len(self._crew.working)
        condition = Condition(os.getpid(), tasks, trouble, cgroups and cgroups.tasks, runners)
        if self._agent and condition != self._condition:
            self._condition = condition
            self._agent.send(condition)

    # Connections.

    async def _accept(self, channel: Channel) -> None:
        try:
            opening = await channel.receive(_opening, GREETING_BYTES)
            if isinstance(opening, Attach):
                await Stream(self._crew.logs, opening.caller, channel).serve()
            else:
                await self._serve_agent(opening, channel)
        except ProtocolError as error:
            log.error("dropped a connection: %s", error)
        except OSError:
            pass
        finally:
            if self._agent is channel:
                self._agent = None
            channel.close()

    async def _serve_agent(self, settings: Settings, channel: Channel) -> None:
        if self._agent:
            self._agent.abort()
        self._agent, self._condition, self._upgrade_trouble = channel, None, None
        if self._crew.settings.jar_digest not in ("", settings.jar_digest) and not self._stopping:
            self._upgrade(settings)
        else:
            self._crew.settings = settings
        if self._estate.cgroups:
            self._estate.cgroups.limit_memory(settings.memory)
        self._send_condition()
        # A grant from an old session must not follow the new one's inventory.
        await channel.follow(_from_agent, lambda message: self._agent is not channel or self._obey(message))

    def _obey(self, message: FromAgent) -> None:
        if isinstance(message, Resync):
            self._table.resync()
        elif isinstance(message, Ping):
            self._condition = None
            self._send_condition()
        elif isinstance(message, Shutdown):
            self._stop()
        else:
            self._table.receive(message, processes.now())
        if not self._step_due:  # after all that has arrived, so that one write covers it
            self._step_due = True
            self._loop.call_soon(self._step)

    def _upgrade(self, settings: Settings) -> None:
        """Become the agent's version of the keeper, in this very process. Returns only on failure."""
        self._step()
        members = self._crew.pool.members
        estate = msgspec.structs.replace(
            self._estate, table=self._table.state(), settings=settings, members=members
        )
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
        with open(os.memfd_create("estate"), "w+b") as file:
            file.write(msgspec.msgpack.encode(estate))
            file.seek(0)
            passed = [file.fileno(), estate.lock, estate.listener]
            passed += [each for member in members for each in (member.orders, member.news)]
            try:
                for descriptor in passed:
                    os.set_inheritable(descriptor, True)
                command = ["-P", "-m", "covey.agent.keeper", self._folder, f"--resume={file.fileno()}"]
                os.execv(settings.python, [settings.python, *command])
            except OSError as error:
                self._upgrade_trouble = f"its keeper cannot upgrade itself with {settings.python}: {error}"
            for descriptor in passed:
                os.set_inheritable(descriptor, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGINT])


def _crash(_: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """After a bug, the table may be wrong. A new keeper starts from the journal, which is not."""
    error = context.get("exception")
    log.error("%s", context["message"], exc_info=error if isinstance(error, Exception) else None)
    if "handle" in context or str(context["message"]).startswith("Exception in callback"):
        os._exit(70)
