"""Keeps a node's machine level with the log in etcd, and remembers how far that log has been seen to get."""

import asyncio
import secrets
import struct
from collections.abc import Generator, Iterable
from contextlib import contextmanager

import msgspec

from ....protocol.launch import Launch
from ..files import DATABASE, EMBEDDED_MARK, ETCD_MARK, Mark, folder_of, fresh_scratch, may_found, remove_soon
from ..interface import Machine
from ..log import Joiner
from ..records import Entry, epoch_of
from .gateway import EtcdError
from .keyspace import Keyspace, State
from .records import Head, Tip, descends

_MARKED = struct.Struct(">QQQ")  # the tip's term, token and bytes; its index is the mark's number
_WAY_OUT = "stop a voter and run `coveyd recover` on it, from its own state or from a backup"


class DiskError(Exception):
    """This node's own disk has failed."""


@contextmanager
def own_disk() -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise DiskError(str(error)) from error


class Witness:
    """The latest tip that this node has seen. It also says which epoch the machine's state belongs to."""

    def __init__(self, launch: Launch) -> None:
        self._folder = folder_of(launch)
        self._mark = Mark(self._folder / ETCD_MARK)
        self.tip: Tip | None = None

    def load(self) -> None:
        if mark := self._mark.read():
            term, token, written = _MARKED.unpack(mark[1])
            self.tip = Tip(term, token, mark[0], written)

    def follows(self, tip: Tip) -> bool:
        return self.tip is not None and epoch_of(self.tip.term) == epoch_of(tip.term)

    def contradicts(self, state: State, applied: int) -> bool:
        if self.tip and not descends(self.tip, state.head, state.tip):
            return True
        return self.follows(state.tip) and applied > state.tip.index

    def see(self, tip: Tip) -> None:
        if tip != self.tip:
            self._mark.write(tip.index, _MARKED.pack(tip.term, tip.token, tip.written))
            self.tip = tip

    def adopt(self, tip: Tip) -> None:
        """The machine now holds a state of this epoch. Blocks."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for suffix in ("", "-wal"):  # an embedded ledger from before would no longer fit the machine
            (self._folder / f"{DATABASE}{suffix}").unlink(missing_ok=True)
        self._mark.close()  # so that the next write is synced
        self.tip = None
        self.see(tip)
        (self._folder / EMBEDDED_MARK).unlink(missing_ok=True)

    def close(self) -> None:
        self._mark.close()


class Follower:
    def __init__(self, launch: Launch, machine: Machine, keyspace: Keyspace) -> None:
        self.witness = Witness(launch)
        self._launch = launch
        self._machine = machine
        self._keyspace = keyspace
        self._applied: int | None = None  # None while the machine's state is not to be trusted
        self._written = 0
        self._joiner = Joiner()
        self._opened = False

    async def catch_up(self) -> State:
        """Bring the machine up to the latest state, and give that."""
        if not self._opened:
            with own_disk():
                self.scratch = await asyncio.to_thread(fresh_scratch, self._launch)
                self.witness.load()
            self._applied, self._opened = self._machine.checkpoint, True
        while not await self._reach(state := await self._read()):
            pass
        return state

    def apply(self, first: int, written: int, entries: Iterable[Entry]) -> None:
        for index, entry in enumerate(entries, first):
            if self._applied is not None and index == self._applied + 1:
                self._applied = index
                if (data := self._joiner.feed(entry)) is not None:
                    self._machine.commit(index, data)
        self._written = written

    async def _read(self) -> State:
        keyspace, launch = self._keyspace, self._launch
        state = await keyspace.read()
        if state is None and may_found(launch, self._machine.checkpoint):
            await keyspace.found(Head(launch.cluster_id, (launch.node,)), Tip(0, secrets.randbits(63), 0, 0))
            state = await keyspace.read()
        if state is None:
            raise EtcdError(
                f"etcd holds no ledger under {keyspace.prefix}: it was emptied, or --ledger names the wrong "
                f"one. To fill it again, {_WAY_OUT}"
            )
        if not state.head.rewound:
            if not self.witness.contradicts(state, self._applied or 0):
                return state
            await keyspace.change(state, head=msgspec.structs.replace(state.head, rewound=True))
        raise EtcdError(
            f"etcd has gone back to an earlier state, and has lost part of the ledger; {_WAY_OUT}"
        )

    async def _reach(self, state: State) -> bool:
        """Gives False if the state has changed too much meanwhile."""
        if (self._applied is None or not self.witness.follows(state.tip)) and not await self._restore(state):
            return False
        with own_disk():
            self.witness.see(state.tip)
        while (applied := self._applied or 0) < state.tip.index:
            batches = await self._keyspace.batches(state, applied, self._written)
            if batches is None:
                return False
            for count, batch in enumerate(batches):
                self.apply(batch.first, batch.written, batch.entries)
                if count % 32 == 31:
                    await asyncio.sleep(0)
            if self._applied == applied:
                if not state.head.snapshot or state.head.snapshot.index <= applied:
                    raise self._keyspace.damaged(f"entry {applied + 1} is missing")
                if not await self._restore(state):
                    return False
        return True

    async def _restore(self, state: State) -> bool:
        snapshot, path = state.head.snapshot, self.scratch / secrets.token_hex(8)
        with own_disk():
            try:
                if snapshot and not await self._keyspace.download(state, snapshot, path):
                    return False
                untouched = not snapshot and self._applied == self._machine.checkpoint == 0
                self._applied = None
                if not untouched:
                    await self._machine.import_snapshot(path if snapshot else None)
            finally:
                remove_soon(path)
            await asyncio.to_thread(self.witness.adopt, state.tip)
        self._applied, self._written, self._joiner = self._machine.checkpoint, 0, Joiner()
        return True
