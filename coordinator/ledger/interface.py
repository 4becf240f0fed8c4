"""The one interface behind which both ledger engines stand. Nodes are named by their ids."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from ...protocol.channel import Channel
from ...protocol.launch import Launch, Peer


class Standing(Struct, frozen=True):
    """The ledger as this node sees it."""

    term: int = 0  # rises with each leader. Its bits from the 32nd up are the recovery epoch
    leader: str | None = None
    voters: tuple[str, ...] = ()
    coordinators: tuple[str, ...] = ()  # voters, and the nodes that the leader is making voters
    problem: str | None = None  # why it cannot write or is at risk, in words for `covey status`
    disk_failed: bool = False


class Machine(Protocol):
    """The state that a ledger replicates. Every call is made on the event loop, and none inside `append`."""

    @property
    def checkpoint(self) -> int:
        """The index up to which the machine is durable by itself. `commit` resumes after it."""
        ...

    @property
    def patience(self) -> float:
        """Seconds of silence that the machine's size should add to what a leader is forgiven."""
        ...

    def commit(self, index: int, entry: bytes) -> None:
        """The next committed entry. Indexes rise, perhaps with gaps."""

    def lead(self, term: int) -> None:
        """This node leads, and every earlier entry has been through `commit`.

        Until `depose`, `commit` is called with exactly the entries of `append`, in their order.
        """

    def depose(self) -> None:
        """This node leads no more. Its uncommitted entries may or may not come through `commit` later."""

    def observe(self, standing: Standing) -> None:
        """The standing has changed. It names this node as leader only between `lead` and `depose`."""

    def synced(self, seconds: float) -> None:
        """A durable write took this long."""

    async def export_snapshot(self, path: Path) -> int:
        """Write the state at a checkpoint, no older than `checkpoint`, to a new file. Gives its index."""
        ...

    async def import_snapshot(self, path: Path | None) -> None:
        """Durably replace the state with an exported one, or with nothing. Takes the file over.

        Even if it raises OSError, `commit` resumes after whatever `checkpoint` then is.
        """


class Ledger(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""

    def append(self, entry: bytes) -> None:
        """Add an entry, of any size up to the message limit, between `lead` and `depose`.

        It commits only if this node still had a majority after this call, so it also serves as a fence.
        """

    def compact(self, index: int) -> None:
        """The machine's `checkpoint` has advanced to this index."""

    def set_peers(self, peers: Sequence[Peer]) -> None:
        """These nodes' addresses or liveness have changed."""

    def set_candidates(self, nodes: Sequence[str]) -> None:
        """On the leader: the live nodes that may be made voters, best first."""

    def retire(self, node: str) -> None:
        """On the leader: an operator says that this node is gone for good."""

    async def serve(self, node: str, channel: Channel) -> None:
        """Serve a connection that greeted with the purpose "ledger", until it closes."""


OpenLedger = Callable[[Launch, Machine], Ledger]
