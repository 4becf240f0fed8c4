"""The embedded engine: a `Replica` connected to sockets, SQLite and the clock."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from random import Random

import msgspec

from ...protocol import limits
from ...protocol.channel import Channel
from ...protocol.errors import ProtocolError
from ...protocol.launch import Launch, Peer
from .files import DATABASE, ETCD_MARK, DamagedError, folder_of, fresh_scratch, may_found, remove_soon
from .interface import Machine, Standing
from .log import Joiner
from .mesh import Mesh, Opening
from .records import Message, Record, blank, founded, recovery_term
from .replica import Replica, disk_problem
from .store import Store
from .transfer import receive_snapshot, send_snapshot

_INLINE_SYNC_S = 0.002
_OPEN_RETRY_S = 0.5
_OPENING_S = 10.0
_openings = msgspec.msgpack.Decoder(Opening)
_logger = logging.getLogger(__name__)


class EmbeddedLedger:
    def __init__(self, launch: Launch, machine: Machine) -> None:
        self._launch = launch
        self._machine = machine
        self._store = Store(folder_of(launch))
        self._disk = ThreadPoolExecutor(1, "ledger")
        self._mesh = Mesh(launch, self._receive, self._disconnected)
        self._tasks = asyncio.TaskGroup()
        self._replica: Replica | None = None  # while it runs
        self._opened = asyncio.Event()
        self._served: set[Channel] = set()
        self._copies: dict[str, asyncio.Task[None]] = {}
        self._exporting = asyncio.Lock()
        self._standing: Standing | None = None
        self._scheduled = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._cpu_s = 0.0

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._failure: asyncio.Future[None] = self._loop.create_future()
        try:
            saved = await self._open()
            async with self._tasks:
                try:
                    self._replica = Replica(
                        self._launch.node, saved, self._machine, Random(), time.monotonic()
                    )
                    self._opened.set()
                    self._schedule()
                    await self._failure
                finally:
                    self._replica = None
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            self._opened.set()
            if self._timer:
                self._timer.cancel()
            for channel in self._served:
                channel.abort()
            self._disk.submit(self._store.close)
            self._disk.shutdown()

    def append(self, entry: bytes) -> None:
        if self._replica:
            self._replica.append(entry, time.monotonic())
            self._schedule()

    def compact(self, index: int) -> None:
        if self._replica:
            self._replica.compact(index, time.monotonic())

    def set_peers(self, peers: Sequence[Peer]) -> None:
        self._mesh.set_peers(peers)

    def set_candidates(self, nodes: Sequence[str]) -> None:
        if self._replica:
            self._replica.set_candidates(nodes)
            self._schedule()

    def retire(self, node: str) -> None:
        if self._replica:
            self._replica.retire(node)
            self._schedule()

    async def serve(self, node: str, channel: Channel) -> None:
        self._served.add(channel)
        try:
            with suppress(OSError, ProtocolError):
                async with asyncio.timeout(_OPENING_S):
                    opening = await channel.receive(_openings, limits.GREETING_BYTES)
                    await self._opened.wait()
                if self._replica and opening.to == self._launch.node != node:
                    if opening.purpose == "raft":
                        await self._mesh.serve(node, channel)
                    else:
                        await self._take_copy(channel)
        finally:
            self._served.discard(channel)
            channel.close()

    # Events

    def _receive(self, node: str, message: Message) -> None:
        if self._replica:
            try:
                self._replica.receive(node, message, time.monotonic())
            except Exception as error:
                self._fail(error)
            self._schedule()

    def _disconnected(self, node: str) -> None:
        if self._replica:
            self._replica.disconnected(node, time.monotonic())
            self._schedule()

    def _wake(self) -> None:
        now, cpu_s = time.monotonic(), time.process_time()
        late, busy = max(now - self._timer_at, 0), cpu_s - self._cpu_s
        self._timer, self._timer_at, self._cpu_s = None, inf, cpu_s
        if self._replica:
            self._mesh.excuse(late)
            self._replica.tick(now, late, busy)
            self._advance()

    def _fail(self, error: BaseException) -> None:
        self._replica = None
        if not self._failure.done():
            self._failure.set_exception(error)

    def _schedule(self) -> None:
        """Advance once, after all the events of this turn of the loop."""
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        if (replica := self._replica) is None:
            return
        self._scheduled = True  # what the machine appends meanwhile leaves in this step
        try:
            if self._work(replica) and self._work(replica):
                self._loop.call_soon(self._advance)
        except Exception as error:
            self._fail(error)
        # The deadline moves back with each heartbeat. Waking early is cheaper than moving the timer.
        if (deadline := replica.deadline()) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            now = time.monotonic()
            self._timer_at = max(deadline, now + 0.001)
            self._timer = self._loop.call_later(self._timer_at - now + 0.001, self._wake)

    def _work(self, replica: Replica) -> bool:
        """Do one step. Gives whether it ended a write, which makes for another."""
        work = replica.advance(time.monotonic())
        self._mesh.send(work.messages, time.monotonic())
        if replica.standing is not self._standing:
            self._standing = replica.standing
            self._mesh.keep(replica.contacts(), self._tasks)
        for node in work.copies:
            if earlier := self._copies.get(node):
                earlier.cancel()
            self._copies[node] = self._tasks.create_task(self._send_copy(replica, node, replica.raft.term))
        if work.wipe:
            self._tasks.create_task(self._import(replica, None))
        if work.write and self._suits_the_loop(replica, work.write):
            self._report(replica, self._write(work.write))
            return True
        if work.write:
            self._disk.submit(self._write_aside, work.write)
        self._scheduled = False
        if work.again:
            self._schedule()
        return False

    # The disk

    async def _open(self) -> Record:
        reported: str | None = None
        while True:
            try:
                return await self._loop.run_in_executor(self._disk, self._load, self._machine.checkpoint)
            except OSError as error:
                if reported != (reported := disk_problem(str(error))):
                    self._machine.observe(Standing(problem=reported, disk_failed=True))
                await asyncio.sleep(_OPEN_RETRY_S)

    def _load(self, checkpoint: int) -> Record:
        saved = self._store.load()
        if saved is None:
            identity = secrets.randbits(63)
            founding = may_found(self._launch, checkpoint)
            saved = founded(self._launch.node, identity) if founding else blank(identity)
            self._store.write(saved)
        (folder_of(self._launch) / ETCD_MARK).unlink(missing_ok=True)  # the machine no longer follows etcd
        self._scratch = fresh_scratch(self._launch)
        return saved

    def _suits_the_loop(self, replica: Replica, record: Record) -> bool:
        """On a quick disk, a hop to a thread costs more than the sync.

        But a leader's heartbeats must not depend on its disk staying quick.
        """
        raft = replica.raft
        if raft.disk_error or (raft.leading and raft.leading.followers):
            return False
        return raft.timing.sync < _INLINE_SYNC_S and self._store.is_light(record)

    def _write(self, record: Record) -> float | Exception:
        began = time.monotonic()
        try:
            self._store.write(record)
        except Exception as error:
            return error
        return time.monotonic() - began

    def _write_aside(self, record: Record) -> None:
        self._loop.call_soon_threadsafe(self._written, self._write(record))

    def _written(self, outcome: float | Exception) -> None:
        if self._replica:
            try:
                self._report(self._replica, outcome)
            except Exception as error:
                self._fail(error)
            self._advance()

    def _report(self, replica: Replica, outcome: float | Exception) -> None:
        if isinstance(outcome, OSError):
            replica.write_failed(str(outcome), time.monotonic())
        elif isinstance(outcome, Exception):
            raise outcome  # the next start sets a damaged ledger aside
        else:
            replica.written(outcome, time.monotonic())

    # Snapshots

    async def _send_copy(self, replica: Replica, node: str, term: int) -> None:
        path = self._scratch / secrets.token_hex(8)
        installed: int | None = None
        try:
            async with self._exporting:
                index = await self._machine.export_snapshot(path)
            if offer := replica.offer(term, index):
                channel = await self._mesh.dial(node, "snapshot")
                try:
                    installed = index if await send_snapshot(channel, offer, path) else None
                finally:
                    channel.abort()
        except (OSError, ProtocolError) as error:
            _logger.info("could not send a snapshot to %s: %r", node, error)
        finally:
            remove_soon(path)
        del self._copies[node]
        replica.copied(term, node, installed, time.monotonic())
        self._schedule()

    async def _take_copy(self, channel: Channel) -> None:
        path = self._scratch / secrets.token_hex(8)
        try:
            offer = await receive_snapshot(channel, path)
        except BaseException:
            remove_soon(path)
            raise
        if self._replica and self._replica.begin_import(offer):
            channel.send(await asyncio.shield(self._tasks.create_task(self._import(self._replica, path))))
        else:
            remove_soon(path)
            channel.send(False)

    async def _import(self, replica: Replica, path: Path | None) -> bool:
        succeeded = False
        try:
            await self._machine.import_snapshot(path)
            succeeded = True
        except OSError as error:
            _logger.warning("could not install a snapshot: %s", error)
            if path:
                remove_soon(path)
        replica.imported(succeeded)
        self._schedule()
        return succeeded


def _stored(launch: Launch) -> Record | None:
    if (folder_of(launch) / DATABASE).exists():
        with closing(Store(folder_of(launch))) as store, suppress(DamagedError):
            return store.read()
    return None


def unapplied(launch: Launch, checkpoint: int) -> list[tuple[int, bytes]]:
    saved = _stored(launch)
    if saved is None or checkpoint < saved.base.index:
        return []
    joiner = Joiner()
    entries = enumerate(saved.entries[checkpoint - saved.base.index :], checkpoint + 1)
    return [(index, data) for index, entry in entries if (data := joiner.feed(entry)) is not None]


def last_term(launch: Launch) -> int:
    return saved.promise.term if (saved := _stored(launch)) else 0


def recover(launch: Launch, checkpoint: int, now: float, above_term: int) -> int:
    term = recovery_term(now, above_term)
    with closing(Store(folder_of(launch))) as store:
        store.load()
        store.write(founded(launch.node, secrets.randbits(63), checkpoint, term))
    (folder_of(launch) / ETCD_MARK).unlink(missing_ok=True)
    return term
