"""One cluster's keys in etcd. Every value is sealed, and bound to its key.

Every write is a transaction that compares `head`, `tip` and the leased `leader` with the values last seen.
Sealing makes each value unique, so unlike a revision it cannot come up again in a restored etcd.
"""

import asyncio
import secrets
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ....protocol.errors import ProtocolError
from ....protocol.launch import EtcdSettings, Launch
from ....protocol.sealing import Sealer
from ..files import private, sync_path
from ..records import epoch_of
from .gateway import EtcdError, Gateway
from .records import Batch, Head, Snapshot, Tip

T = TypeVar("T")
Operation = dict[str, object]

LEASE_S = 3
BATCH_BYTES = 512 << 10  # etcd refuses a request above 1.5 MiB
_CHUNK_BYTES = 1 << 20
_PAGE_BYTES = 8 << 20
_KEEPALIVE_ATTEMPT_S = 0.7
_WATCH_S = 20.0  # then again, in case that member has been cut off
_ROOT = "/covey/"
_HEAD, _LEADER, _TIP = _STATE = ("state/head", "state/leader", "state/tip")
_END = "\x7f"


class DamagedLedgerError(EtcdError):
    """One of the keys is missing or has been changed."""


class _Pair(Struct):
    key: bytes
    value: bytes = b""


class _Range(Struct):
    kvs: list[_Pair] = []


class _Response(Struct):
    response_range: _Range | None = None


class _Header(Struct):
    revision: int


class _Outcome(Struct):
    header: _Header
    succeeded: bool = False
    responses: list[_Response] = []

    @property
    def pairs(self) -> list[_Pair]:
        return [pair for each in self.responses if each.response_range for pair in each.response_range.kvs]


class _Lease(Struct, rename="upper"):
    id: int
    ttl: int = 0


class _Renewal(Struct):
    result: _Lease


# The gateway writes 64-bit numbers as strings, and leaves out whatever is zero or empty.
_outcomes = msgspec.json.Decoder(_Outcome, strict=False)
_leases = msgspec.json.Decoder(_Lease, strict=False)
_renewals = msgspec.json.Decoder(_Renewal, strict=False)
_anything = msgspec.json.Decoder(object)


@dataclass(frozen=True, slots=True)
class State:
    head: Head
    tip: Tip
    leader: str | None
    sealed: dict[str, bytes]  # the three as they are stored
    revision: int


class Keyspace:
    def __init__(self, launch: Launch, settings: EtcdSettings) -> None:
        self.prefix = f"{_ROOT}{launch.cluster}/"
        self._cluster_id = launch.cluster_id
        self._sealer = Sealer(launch.key, "etcd")
        self._gateway = Gateway(settings)

    def close(self) -> None:
        self._gateway.close()

    # The state

    async def read(self) -> State | None:
        """None if etcd holds no ledger for this cluster."""
        outcome = await self._transact({}, [self._get("state/", "state/" + _END)])
        sealed = self._by_name(outcome)
        if _HEAD not in sealed:
            return None
        try:
            head = self._open(_HEAD, sealed[_HEAD], Head)
        except EtcdError:
            head = None
        if head is None or head.cluster_id != self._cluster_id:
            raise EtcdError(
                f"etcd holds another cluster's ledger under {self.prefix}; give this cluster a name of its "
                "own with --cluster or, if the other is gone for good, run "
                f"`etcdctl del --prefix {self.prefix}`"
            )
        if _TIP not in sealed:
            return None
        leader = self._open(_LEADER, sealed[_LEADER], str) if _LEADER in sealed else None
        return State(head, self._open(_TIP, sealed[_TIP], Tip), leader, sealed, outcome.header.revision)

    async def found(self, head: Head, tip: Tip) -> None:
        await self._transact({_HEAD: None}, [self._put(_HEAD, head), self._put(_TIP, tip)])

    async def replace(self, head: Head, tip: Tip) -> None:
        """Begin a new epoch from the head's snapshot, whatever is there."""
        operations = [self._put(_HEAD, head), self._put(_TIP, tip), self._delete(_LEADER)]
        operations.append(self._delete("log/", self._log_name(tip, 0)))
        await self._transact({}, operations + self._delete_other_snapshots(head.snapshot))

    async def change(
        self,
        state: State,
        *,
        head: Head | None = None,
        append: tuple[Tip, Batch] | None = None,
        leader: tuple[str, int] | None = None,
    ) -> State | None:
        """Gives the new state, or None if it was not as given. `leader` is a node and its lease."""
        sealed, operations = dict(state.sealed), list[Operation]()

        def put(name: str, value: object, lease: int = 0) -> None:
            sealed[name] = self._seal(name, value)
            operations.append(self._put_sealed(name, sealed[name], lease))

        if leader:
            put(_LEADER, *leader)
        if append:
            put(_TIP, append[0])
            operations.append(self._put(self._log_name(append[0], append[0].index), append[1]))
        if head:
            put(_HEAD, head)
        if head and head.snapshot != (earlier := state.head.snapshot):
            operations += self._delete_other_snapshots(head.snapshot)
            # The entries since the snapshot before stay, for a follower that is a little behind.
            operations.append(
                self._delete("log/", self._log_name(state.tip, earlier.index if earlier else 0))
            )
        expected = {name: state.sealed.get(name) for name in _STATE}
        outcome = await self._transact(expected, operations, [self._get("state/", "state/" + _END)])
        if not outcome.succeeded and self._by_name(outcome) != sealed:  # else an earlier attempt got through
            return None
        tip = append[0] if append else state.tip
        return State(
            head or state.head, tip, leader[0] if leader else state.leader, sealed, outcome.header.revision
        )

    async def watch(self, changed: Callable[[], None]) -> None:
        """For a while, call back whenever the head or the leader may have changed. It is only a hint."""
        request = {"create_request": self._span(_HEAD, _LEADER + _END)}
        await self._gateway.stream("/v3/watch", request, changed, _WATCH_S)

    # The log and snapshots

    async def batches(self, state: State, after: int, written: int) -> list[Batch] | None:
        """Some of those that reach beyond `after`, or None if the head has changed meanwhile."""
        span = self._span(
            self._log_name(state.tip, after + 1), self._log_name(state.tip, state.tip.index + 1)
        )
        limit = 1024 if state.tip.written - written <= _PAGE_BYTES else _PAGE_BYTES // BATCH_BYTES
        request: Operation = {"request_range": span | {"limit": limit}}
        outcome = await self._transact({_HEAD: state.sealed[_HEAD]}, [request])
        if not outcome.succeeded:
            return None
        return [self._open(name, value, Batch) for name, value in self._by_name(outcome).items()]

    async def upload(self, path: Path, index: int, tip: Tip, fence: State | None) -> Snapshot:
        name = f"{tip.term:016x}-{index:016x}-{secrets.token_hex(4)}"
        expected = {_LEADER: fence.sealed[_LEADER]} if fence else {}
        chunks = size = 0
        with path.open("rb") as file:

            def pack(chunk_name: str) -> bytes | None:
                data = file.read(_CHUNK_BYTES)
                return self._seal(chunk_name, zlib.compress(data, 1)) if data else None

            while sealed := await asyncio.to_thread(pack, chunk_name := _chunk_name(name, chunks)):
                if not (await self._transact(expected, [self._put_sealed(chunk_name, sealed)])).succeeded:
                    raise EtcdError("this node lost the lead while it stored a snapshot")
                chunks, size = chunks + 1, size + len(sealed)
        return Snapshot(name, index, chunks, size, tip.written)

    async def download(self, state: State, snapshot: Snapshot, path: Path) -> bool:
        """Gives False if a later snapshot has replaced it."""
        with open(path, "xb", opener=private) as file:

            def unpack(name: str, sealed: bytes) -> None:
                file.write(zlib.decompress(self._open(name, sealed, bytes)))

            for number in range(snapshot.chunks):
                name = _chunk_name(snapshot.name, number)
                if pairs := (await self._transact({}, [self._get(name)])).pairs:
                    await asyncio.to_thread(unpack, name, pairs[0].value)
                elif (latest := await self.read()) and latest.head.snapshot == state.head.snapshot:
                    raise self.damaged(f"{name} is missing")
                else:
                    return False
        await asyncio.to_thread(sync_path, path)
        return True

    def damaged(self, what: str) -> EtcdError:
        return DamagedLedgerError(
            f"the ledger in etcd is damaged ({what} under {self.prefix}); run `coveyd recover`"
        )

    # Leases and upkeep

    async def grant_lease(self) -> int:
        return (await self._gateway.call("/v3/lease/grant", {"TTL": LEASE_S}, _leases)).id

    async def renew_lease(self, lease: int) -> bool:
        request = {"ID": str(lease)}
        renewal = await self._gateway.call("/v3/lease/keepalive", request, _renewals, _KEEPALIVE_ATTEMPT_S)
        return renewal.result.ttl > 0

    async def revoke_lease(self, lease: int) -> None:
        """Only a courtesy, since it runs out anyway."""
        with suppress(EtcdError, TimeoutError):
            async with asyncio.timeout(0.3):
                await self._gateway.call("/v3/lease/revoke", {"ID": str(lease)}, _anything)

    async def has_other_users(self) -> bool:
        root = _ROOT.encode()
        outside = ((b"\0", root), (root[:-1] + bytes([root[-1] + 1]), b"\0"))  # a last key of 0 means no end
        ranges: list[Operation] = [
            {"request_range": {"key": first, "range_end": end, "limit": 1, "keys_only": True}}
            for first, end in outside
        ]
        return bool((await self._transact({}, ranges)).pairs)

    async def drop_history(self, revision: int) -> None:
        with suppress(EtcdError):  # most likely somebody else has
            await self._gateway.call("/v3/kv/compaction", {"revision": str(revision)}, _anything)

    # Requests

    async def _transact(
        self,
        expected: Mapping[str, bytes | None],
        then: Sequence[Operation],
        otherwise: Sequence[Operation] = (),
    ) -> _Outcome:
        compare = [
            self._span(name) | ({"target": "VALUE", "value": value} if value else {"target": "CREATE"})
            for name, value in expected.items()
        ]
        request = {"compare": compare, "success": then, "failure": otherwise}
        return await self._gateway.call("/v3/kv/txn", request, _outcomes)

    def _span(self, first: str, end: str | None = None) -> Operation:
        span: Operation = {"key": (self.prefix + first).encode()}
        return span if end is None else span | {"range_end": (self.prefix + end).encode()}

    def _get(self, first: str, end: str | None = None) -> Operation:
        return {"request_range": self._span(first, end)}

    def _delete(self, first: str, end: str | None = None) -> Operation:
        return {"request_delete_range": self._span(first, end)}

    def _delete_other_snapshots(self, kept: Snapshot | None) -> list[Operation]:
        """Of those that sort later, only this term's: a recovery may be storing its own."""
        if kept is None:
            return []
        term = kept.name.partition("-")[0]
        return [
            self._delete("snapshot/", f"snapshot/{kept.name}"),
            self._delete(f"snapshot/{kept.name}/{_END}", f"snapshot/{term}{_END}"),
        ]

    def _put(self, name: str, value: object) -> Operation:
        return self._put_sealed(name, self._seal(name, value))

    def _put_sealed(self, name: str, sealed: bytes, lease: int = 0) -> Operation:
        return {"request_put": self._span(name) | {"value": sealed, "lease": str(lease)}}

    def _by_name(self, outcome: _Outcome) -> dict[str, bytes]:
        return {p.key.decode(errors="replace").removeprefix(self.prefix): p.value for p in outcome.pairs}

    def _log_name(self, tip: Tip, last: int) -> str:
        return f"log/{epoch_of(tip.term):08x}/{last:016x}"

    def _context(self, name: str) -> bytes:
        return f"{self.prefix}{name} {'' if name == _HEAD else self._cluster_id}".encode()

    def _seal(self, name: str, value: object) -> bytes:
        return self._sealer.seal(msgspec.msgpack.encode(value), self._context(name))

    def _open(self, name: str, sealed: bytes, kind: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(self._sealer.open(sealed, self._context(name)), type=kind)
        except (ProtocolError, msgspec.DecodeError):
            raise self.damaged(f"this covey and key cannot read {name!r}") from None


def _chunk_name(snapshot: str, number: int) -> str:
    return f"snapshot/{snapshot}/{number:08x}"
