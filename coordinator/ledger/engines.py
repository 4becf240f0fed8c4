"""Chooses the engine. Nothing above this file knows which is in use."""

from pathlib import Path

from ...protocol.launch import Launch
from . import embedded
from .files import ETCD_MARK, folder_of
from .interface import Ledger, Machine


def open_ledger(launch: Launch, machine: Machine) -> Ledger:
    if launch.etcd:
        from .etcd.engine import EtcdLedger

        return EtcdLedger(launch, launch.etcd, machine)
    return embedded.EmbeddedLedger(launch, machine)


def unapplied(launch: Launch, checkpoint: int) -> list[tuple[int, bytes]]:
    """The entries that follow a checkpoint, with their indexes. Blocks; the node must be stopped.

    They include entries that may never have been committed, since any of them may have been acknowledged.
    There are none if the ledger is damaged or does not reach back that far.
    """
    if launch.etcd and (folder_of(launch) / ETCD_MARK).exists():  # else it is only now moving to etcd
        from .etcd import recovery

        return recovery.unapplied(launch, launch.etcd, checkpoint)
    return embedded.unapplied(launch, checkpoint)


def recover(launch: Launch, checkpoint: int, snapshot: Path, now: float, above_term: int = 0) -> int:
    """Make this node the sole voter of a new epoch, and give its first term.

    It blocks, and the node must be stopped. The machine is durable at `checkpoint`, and `snapshot` is an
    export of that state. `now` is the wall clock.
    """
    from .etcd import recovery

    above_term = max(above_term, embedded.last_term(launch), recovery.last_term(launch))
    if launch.etcd:
        return recovery.recover(launch, launch.etcd, checkpoint, snapshot, now, above_term)
    return embedded.recover(launch, checkpoint, now, above_term)
