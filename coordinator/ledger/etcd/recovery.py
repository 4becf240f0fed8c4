"""`coveyd recover` for a ledger in etcd."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from ....protocol.errors import UnavailableError
from ....protocol.launch import EtcdSettings, Launch
from ..log import Joiner
from ..records import recovery_term
from .follower import Witness
from .gateway import EtcdError
from .keyspace import DamagedLedgerError, Keyspace
from .records import Head, Tip, descends

T = TypeVar("T")


def unapplied(launch: Launch, settings: EtcdSettings, checkpoint: int) -> list[tuple[int, bytes]]:
    async def read(keyspace: Keyspace, witness: Witness) -> list[tuple[int, bytes]]:
        entries, joiner, last = list[tuple[int, bytes]](), Joiner(), checkpoint
        with suppress(DamagedLedgerError):
            state = await keyspace.read()
            if not state or not witness.tip or not witness.follows(state.tip):
                return []
            # An etcd that was rewound to within the last term seen still holds the start of this history.
            if state.tip.token != witness.tip.token and not descends(witness.tip, state.head, state.tip):
                return []
            while batches := await keyspace.batches(state, last, 0):
                for batch in batches:
                    if batch.first > last + 1:
                        return entries
                    for entry in batch.entries[last + 1 - batch.first :]:
                        last += 1
                        if (data := joiner.feed(entry)) is not None:
                            entries.append((last, data))
        return entries

    return _run(launch, settings, read)


def last_term(launch: Launch) -> int:
    witness = Witness(launch)
    witness.load()
    return witness.tip.term if witness.tip else 0


def recover(
    launch: Launch, settings: EtcdSettings, checkpoint: int, snapshot: Path, now: float, above_term: int
) -> int:
    async def write(keyspace: Keyspace, witness: Witness) -> int:
        terms = [above_term]
        with suppress(DamagedLedgerError):
            if state := await keyspace.read():
                terms.append(state.tip.term)
        tip = Tip(recovery_term(now, max(terms)), secrets.randbits(63), checkpoint, 0)
        stored = await keyspace.upload(snapshot, checkpoint, tip, None)
        await keyspace.replace(Head(launch.cluster_id, (launch.node,), stored), tip)
        witness.adopt(tip)
        return tip.term

    return _run(launch, settings, write)


def _run(launch: Launch, settings: EtcdSettings, job: Callable[[Keyspace, Witness], Awaitable[T]]) -> T:
    async def main() -> T:
        with closing(Keyspace(launch, settings)) as keyspace, closing(Witness(launch)) as witness:
            witness.load()
            return await job(keyspace, witness)

    try:
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop of its own
            return thread.submit(asyncio.run, main()).result()
    except EtcdError as error:
        raise UnavailableError(str(error)) from None
