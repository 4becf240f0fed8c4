"""The coordinator process: connects the replica to its ledger, its disk, its agent and the other agents."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from pathlib import Path

import msgspec

from ..protocol import cluster, limits, local
from ..protocol.channel import Channel
from ..protocol.errors import CoveyError, UnavailableError
from ..protocol.grants import Recorded
from ..protocol.launch import Figures, Launch, Leadership, Peers
from ..protocol.link import Link
from . import rules
from .backup import Backups
from .jobs import integrity
from .jobs.checkpoint import Checkpoint, DamagedError
from .jobs.store import Store, as_damage, noticing_damage
from .leader import Leader
from .ledger.engines import open_ledger
from .ledger.interface import Standing
from .replica import Replica
from .scrub import Scrubber
from .storage import Storage
from .turn import Effect, Session
from .vault import Vault

_FIGURES_S = 0.2
_DISK_RETRY_S = 1.0
_SLICE_S = 0.02  # of one agent's messages, before the others and the ledger have their turn
_BACKLOG_BYTES = 2 * limits.MESSAGE_BYTES

_greeting = msgspec.msgpack.Decoder(cluster.Greeting)
_to_leader: msgspec.msgpack.Decoder[cluster.ToLeader] = msgspec.msgpack.Decoder(cluster.ToLeader)
_peers = msgspec.msgpack.Decoder(Peers)

log = logging.getLogger(__name__)


class Server:
    """Also the ledger's `Machine`."""

    def __init__(self, launch: Launch, agent: Channel) -> None:
        self._launch, self._agent = launch, agent
        self._loop = asyncio.get_running_loop()
        self.storage = Storage(Path(launch.folder), launch.cluster_id)
        self._replica = Replica(Vault(launch.key), launch.founding, self.storage.index)
        self._ledger = open_ledger(launch, self)
        self._backups = Backups(Path(launch.folder), self._export_everything)
        self._scrubber = Scrubber(self.storage.path, self._verify, self._can_heal)
        self._rules = rules.Runner(Path(launch.folder))
        self._channels: dict[Session, Channel] = {}
        self._tasks = asyncio.TaskGroup()
        self._failure: asyncio.Future[None] = self._loop.create_future()
        self._turn: asyncio.Handle | None = None
        self._timer: tuple[float, asyncio.TimerHandle] | None = None
        self._disk = asyncio.Lock()  # keeps saves, loads and imports in order
        self._saved = asyncio.Event()
        self._loading = False
        self._disk_problem: str | None = None
        self._announced: Leadership | None = None
        self._figures: Figures | None = None
        self._figures_due = False

    async def run(self) -> None:
        """Until the agent goes, which raises ConnectionError."""
        launch = self._launch
        async with await Link(launch.key).listen(launch.host, launch.port, self._serve), self._tasks:
            self._loading = True
            await self._load()
            self._tasks.create_task(self._ledger.run())
            self._tasks.create_task(self._hear_agent())
            self._tasks.create_task(self._scrubber.run())
            await self._failure

    async def _hear_agent(self) -> None:
        while True:
            peers = (await self._agent.receive(_peers)).peers
            self._ledger.set_peers(peers)
            self._leader()
            self._replica.set_peers(peers)
            self._end_turn_soon()

    # The ledger's calls.

    @property
    def checkpoint(self) -> int:
        return self._replica.saved_index

    @property
    def patience(self) -> float:
        return self._replica.patience

    def commit(self, index: int, entry: bytes) -> None:
        self._replica.commit(index, entry, time.monotonic())
        self._deliver(self._replica.take_effects())
        self._end_turn_soon()

    def lead(self, term: int) -> None:
        self._replica.lead(term)
        self._end_turn_soon()

    def depose(self) -> None:
        self._replica.depose()
        self._deliver([(session, None) for session in self._channels])
        self._end_turn_soon()

    def observe(self, standing: Standing) -> None:
        self._leader()
        self._replica.observe(standing)
        self._end_turn_soon()

    def synced(self, seconds: float) -> None:
        self._replica.meters.ledger_sync.observe(seconds)

    async def export_snapshot(self, path: Path) -> int:
        try:
            return await self._export(path)
        except DamagedError as error:
            if self._launch.etcd:
                raise
            problem = self._scrubber.note(error)
            if len(self._replica.standing.voters) > 1:
                # Another voter lacks its copy, so this one cannot be spared. Let a sound one lead.
                self._fail(CoveyError(problem))
            raise OSError(problem) from None

    async def import_snapshot(self, path: Path | None) -> None:
        async with self._disk:
            self._replica.replaced(self._replica.saved_index)
            try:
                await self.storage.replace(path)
                self._scrubber.problem = None
            finally:
                self._replica.replaced(self.storage.index)
                self._end_turn_soon()

    # Turns.

    def _leader(self) -> Leader | None:
        return self._replica.tick(time.monotonic(), time.time())

    def _end_turn_soon(self) -> None:
        if self._turn is None:
            self._turn = self._loop.call_soon(self._end_turn)

    def _end_turn(self) -> None:
        self._turn = None
        try:
            self._finish()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """The table may be half changed, so this process must go. Its agent starts another."""
        self._replica.depose()
        if not self._failure.done():
            self._failure.set_exception(error)

    def _finish(self) -> None:
        replica = self._replica
        work = replica.finish(now := time.monotonic(), time.time())
        if work.entry is not None:
            self._ledger.append(work.entry)
        self._deliver(work.effects)
        if work.checkpoint:
            self._spawn(self._save(work.checkpoint))
        if work.candidates is not None:
            self._ledger.set_candidates(work.candidates)
        for node in work.retired:
            self._ledger.retire(node)
        if replica.table is None and not self._loading:
            self._loading = True
            self._spawn(self._load())
        self._tell_agent()
        if (deadline := replica.deadline()) is not None and not (self._timer and self._timer[0] <= deadline):
            if self._timer:
                self._timer[1].cancel()
            self._timer = deadline, self._loop.call_later(max(deadline - now, 0) + 0.001, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._end_turn_soon()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        try:
            self._tasks.create_task(work)
        except RuntimeError:  # the process is ending
            work.close()

    def _deliver(self, effects: list[Effect]) -> None:
        used: dict[Channel, None] = {}
        crowded = len(self._channels) > cluster.CROWD_NODES
        for session, message in effects:
            if channel := self._channels.get(session):
                if message is None or (channel not in used and channel.backlog > _BACKLOG_BYTES):
                    channel.flush()
                    channel.abort()
                else:
                    channel.queue(message)
                    if not (crowded and isinstance(message, Recorded)):  # It can go with the next message.
                        used[channel] = None
        # A turn ends with what others wait for: its grants, and the news of jobs that have ended.
        for channel in reversed(used):
            channel.flush()

    def _tell_agent(self) -> None:
        if (leadership := self._replica.leadership(self._launch.node)) != self._announced:
            self._announced = leadership
            self._agent.send(leadership)
        if not self._figures_due:
            self._figures_due = True
            self._loop.call_later(_FIGURES_S, self._send_figures)

    def _send_figures(self) -> None:
        self._figures_due = False
        figures = self._replica.figures(self._disk_problem)
        figures = msgspec.structs.replace(figures, problem=figures.problem or self._scrubber.problem)
        if figures != self._figures:
            self._figures = figures
            self._agent.send(figures)

    # The disk.

    async def _load(self) -> None:
        async with self._disk:
            table, index = await self.storage.call(Store.load)
            self._replica.loaded(table, index, self.storage.history)
        self._loading = False
        self._end_turn_soon()

    async def _save(self, checkpoint: Checkpoint) -> None:
        while True:
            async with self._disk:
                if not self._replica.is_saving(checkpoint):
                    return
                try:
                    await self.storage.call(lambda store: store.save(checkpoint))
                except OSError as error:
                    self._disk_problem = f"cannot write {self.storage.path}: {error}"
                else:
                    self._disk_problem = None
                    self._replica.saved(checkpoint)
                    break
            self._end_turn_soon()
            await asyncio.sleep(_DISK_RETRY_S)
        self._ledger.compact(checkpoint.index)
        self._saved.set()
        self._end_turn_soon()

    async def _verify(self) -> None:
        try:
            async with self._disk:
                await self.storage.call(lambda store: integrity.verify(store.database))
        finally:
            self._end_turn_soon()

    def _can_heal(self) -> bool:
        """Whether the cluster goes on without this voter's table, and can give it a new one."""
        standing, peers = self._replica.standing, self._replica.peers
        alive = (node in peers and peers[node].state == "alive" for node in standing.voters)
        redundant = self._launch.etcd is not None or (len(standing.voters) > 2 and all(alive))
        return redundant and standing.leader is not None

    def _met_damage(self, error: DamagedError) -> CoveyError | None:
        """Gives what to tell a client. With None this process ends, and the client asks its successor."""
        if not self._can_heal():
            return CoveyError(self._scrubber.note(error))
        self._fail(error)
        return None

    async def _export(self, path: Path) -> int:
        """Checked first, or damage would spread to every copy."""
        await self._verify()
        async with self._disk:
            return await self.storage.call(lambda store: store.export(path))

    async def _export_everything(self, path: Path) -> None:
        """A snapshot with all that has been acknowledged so far."""
        wanted = self._replica.index
        while self._replica.saved_index < wanted:
            if self._disk_problem:
                raise UnavailableError(f"the coordinator {self._disk_problem}")
            self._replica.checkpoint_wanted = True
            self._saved.clear()
            self._end_turn_soon()
            await self._saved.wait()
        try:
            await self._export(path)
        except DamagedError as error:
            raise self._met_damage(error) or UnavailableError("the coordinator is damaged") from None

    # Other nodes.

    async def _serve(self, channel: Channel) -> None:
        async with asyncio.timeout(cluster.SESSION_TIMEOUT_S):
            greeting = await channel.receive(_greeting, limits.GREETING_BYTES)
            if greeting.cluster_id != self._launch.cluster_id:
                channel.send(cluster.Refusal("this node belongs to another founded cluster of the same name"))
                return
            hello = await channel.receive(_to_leader) if greeting.purpose == "uplink" else None
        if hello is None:
            await self._ledger.serve(greeting.node, channel)
        elif leader := self._leader():
            await self._converse(leader, Session(greeting.node, leader.turn.now), channel, hello)
        else:
            standing = self._replica.standing
            channel.send(cluster.Redirect(standing.term, standing.leader))

    async def _converse(
        self, leader: Leader, session: Session, channel: Channel, hello: cluster.ToLeader
    ) -> None:
        self._channels[session] = channel
        spent = 0.0

        def take(message: cluster.ToLeader) -> bool:
            """Gives whether the session has had its slice, or is over."""
            nonlocal spent
            if self._leader() is not leader:
                return True
            if isinstance(message, cluster.Ask) and self._takes_time(leader, message):
                self._spawn(self._answer_slowly(leader, session, message))
            else:
                self._receive(leader, session, message)
            spent += time.monotonic() - leader.turn.now
            return spent > _SLICE_S

        try:
            take(hello)
            while self._leader() is leader:
                spent = 0.0
                await channel.follow(_to_leader, take)
        finally:
            del self._channels[session]
            if self._leader() is leader:
                leader.close(session)
                self._end_turn_soon()

    def _receive(self, leader: Leader, session: Session, message: cluster.ToLeader) -> None:
        applied = leader.turn.applied
        try:
            leader.receive(session, message)
        except Exception as error:
            damage = as_damage(error)
            if not isinstance(message, cluster.Ask):
                self._fail(damage or error)
            elif damage:
                if problem := self._met_damage(damage):
                    leader.desk.waits.refuse(session, message.request.id, problem)
            elif leader.turn.applied == applied:
                # The table is intact. To end here would only pass the request on to the next leader.
                leader.desk.waits.refuse(session, message.request.id, _unexpected(message))
            else:
                self._fail(error)
        self._end_turn_soon()

    def _takes_time(self, leader: Leader, ask: cluster.Ask) -> bool:
        request = ask.request
        return isinstance(request, local.Backup) or (
            isinstance(request, local.Enqueue) and bool(leader.roster.cluster.rules)
        )

    async def _answer_slowly(self, leader: Leader, session: Session, ask: cluster.Ask) -> None:
        request, waits = ask.request, leader.desk.waits
        try:
            if isinstance(request, local.Backup):
                part = await self._backups.read(ask.caller, request)
                if self._leader() is leader:
                    leader.turn.fence()
                    waits.answer(session, request.id, part)
            elif isinstance(request, local.Enqueue) and self._leader() is leader:
                with noticing_damage():
                    known = leader.desk.jobs.known(ask.caller.user, request.jobs)
                script = leader.roster.cluster.rules
                request.jobs = await self._rules.apply(script, ask.caller.user, request.jobs, known.keys())
                if self._leader() is leader:
                    self._receive(leader, session, ask)
        except DamagedError as error:
            if (problem := self._met_damage(error)) and self._leader() is leader:
                waits.refuse(session, request.id, problem)
        except CoveyError as error:
            if self._leader() is leader:
                waits.refuse(session, request.id, error)
        except Exception:  # Commands are applied only in `_receive`.
            problem = _unexpected(ask)
            if self._leader() is leader:
                waits.refuse(session, request.id, problem)
        self._end_turn_soon()


def _unexpected(ask: cluster.Ask) -> CoveyError:
    """Logs the exception that is being handled."""
    log.exception("a %s request of %s failed", type(ask.request).__name__, ask.caller.user)
    return CoveyError("the coordinator failed at this request, and changed nothing; its node's log says why")
