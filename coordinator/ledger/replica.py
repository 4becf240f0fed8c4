"""The embedded engine without I/O: Raft, the voter policy, fragments, and the calls to the machine.

A shell reports events, and after each batch of them calls `advance` and does what that says.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from .interface import Machine, Standing
from .log import Joiner, split
from .raft import Raft
from .records import Append, Base, Message, Record, epoch_of
from .replication import MESSAGE_BYTES, Replication
from .voters import Policy

FRAGMENT_BYTES = MESSAGE_BYTES
TAIL_BYTES = 4 << 20  # kept behind the checkpoint, to spare a slow follower a snapshot
_TAIL_FACTOR_FOR_LAGGARDS = 32  # while a follower that answers still needs them
_APPLY_BYTES = 64 << 10  # in one step
_MACHINE_BYTES_PER_S = 200e6  # a cautious guess, to forgive the pause that a huge entry causes
_BLANK_GRACE_S = 3.0


@dataclass(slots=True)
class Work:
    """What the shell is to do."""

    messages: list[tuple[str, Message]]  # to send first, in order; they may be lost
    write: Record | None  # to store and sync; answer with `written` or `write_failed`
    copies: list[str]  # nodes to send a snapshot to; see `offer`
    wipe: bool  # empty the machine; answer with `imported`
    again: bool  # call `advance` again soon


@dataclass(frozen=True, slots=True)
class Offer:
    """Goes ahead of a snapshot."""

    term: int
    base: Base


class Replica:
    def __init__(
        self,
        node: str,
        saved: Record,
        machine: Machine,
        random: Random,
        now: float,
        *,
        fragment_bytes: int = FRAGMENT_BYTES,
        tail_bytes: int = TAIL_BYTES,
    ) -> None:
        self.raft = Raft(node, saved, random, now)
        self.standing = Standing()
        self._machine = machine
        self._fragment_bytes = fragment_bytes
        self._tail_bytes = tail_bytes
        self._leading: Replication | None = None  # as far as the machine knows
        self._policy = Policy(node)
        self._review_due = False
        self._wipe_due = False
        self._apply_due = False
        self._epoch = epoch_of(self.raft.term)
        self._importing: tuple[int, Offer | None] | None = None  # the identity that began it, and what
        self._leader_seen_at = now
        self._compacted_to = 0
        self._resume()

    # Events

    def deadline(self) -> float:
        return self.raft.deadline()

    def tick(self, now: float, late: float = 0.0, busy: float = 0.0) -> None:
        """The deadline has come. The timer was `late`, and this node used `busy` CPU seconds meanwhile."""
        timing = self.raft.timing
        timing.patience = self._machine.patience
        # A long stall that this node did not spend working was an outage, and says nothing of the next.
        timing.note_stall(late if late < timing.timeout(now) else min(late, busy), now)
        self.raft.stalled(late, now)
        self.raft.tick(now)
        self._review_due = self._apply_due = True
        self.compact(self._compacted_to, now)

    def receive(self, node: str, message: Message, now: float) -> None:
        self.raft.receive(node, message, now)
        self._apply_due |= isinstance(message, Append) and not message.entries

    def disconnected(self, node: str, now: float) -> None:
        self.raft.disconnected(node, now)

    def written(self, seconds: float, now: float) -> None:
        self.raft.timing.note_sync(seconds)
        self.raft.written(now)
        self._machine.synced(seconds)

    def write_failed(self, reason: str, now: float) -> None:
        self.raft.write_failed(reason, now)

    # The ledger's interface

    def append(self, entry: bytes, now: float) -> None:
        if self._leading is None or self._leading is not self.raft.leading:
            return  # deposed; `advance` tells the machine
        if len(entry) > self._fragment_bytes:
            self.raft.timing.note_stall(len(entry) / _MACHINE_BYTES_PER_S, now)
        for kind, data in split(entry, self._fragment_bytes):
            self.raft.propose(kind, data)

    def compact(self, index: int, now: float) -> None:
        if self._importing:
            return
        raft = self.raft
        self._compacted_to = index
        upto = needed = min(index, raft.commit, raft.log.durable)
        if raft.leading:
            for follower in raft.leading.followers.values():
                if now - follower.heard_at < _BLANK_GRACE_S:
                    needed = min(needed, follower.durable)
        raft.log.compact(needed, self._tail_bytes)
        raft.log.compact(upto, self._tail_bytes * _TAIL_FACTOR_FOR_LAGGARDS)

    def set_candidates(self, nodes: Sequence[str]) -> None:
        self._policy.set_candidates(nodes)
        self._review_due = True

    def retire(self, node: str) -> None:
        self._policy.retire(node)
        self._review_due = True

    # Snapshots. The sender exports one, gets its `offer`, and reports `copied` whatever happens. The
    # receiver, once it has the file, asks `begin_import`, has the machine import it, and reports `imported`.

    def offer(self, term: int, index: int) -> Offer | None:
        raft = self.raft
        if raft.leading and term == raft.term and index >= raft.log.base.index:
            return Offer(term, raft.log.base_at(index))
        return None

    def copied(self, term: int, node: str, index: int | None, now: float) -> None:
        if self.raft.leading and term == self.raft.term:
            self.raft.leading.copied(node, index, now)

    def begin_import(self, offer: Offer) -> bool:
        if self._leading or not self.raft.wants_snapshot(offer.term, offer.base):
            return False
        self._epoch, self._wipe_due = epoch_of(offer.term), False
        self._pause(offer)
        return True

    def imported(self, succeeded: bool) -> None:
        if self._importing is None:
            raise RuntimeError("an import ended that had not begun")
        (identity, offer), self._importing = self._importing, None
        self.raft.paused = False
        if succeeded and offer and identity == self.raft.promise.identity:
            self.raft.restore(offer.base)
        self._resume()

    # Output

    def contacts(self) -> list[str]:
        """The nodes to stay connected to."""
        return [node for node in self.standing.coordinators if node != self.raft.node]

    def advance(self, now: float) -> Work:
        raft = self.raft
        if self._leading and self._leading is not raft.leading:
            self._leading = None
            self._policy = Policy(raft.node)
            self._machine.depose()
        wipe = self._wipe_outdated()
        raft.count()
        again = self._apply()
        if raft.leading and not self._leading and self._applied >= raft.leading.opening <= raft.commit:
            self._leading = raft.leading
            self._machine.lead(raft.term)
        self._review_voters(now)
        self._publish(now)
        copies: list[str] = []
        if raft.leading:
            copies, raft.leading.copies = raft.leading.copies, []
        return Work(raft.take_messages(now), raft.take_write(now), copies, wipe, again)

    def _pause(self, offer: Offer | None) -> None:
        self._importing = (self.raft.promise.identity, offer)
        self.raft.paused = True

    def _resume(self) -> None:
        """Go on from wherever the machine stands. It may be ahead of the log, but not behind its base."""
        self._applied = self._compacted_to = self._machine.checkpoint
        self._joiner = Joiner()
        if self._applied < self.raft.log.base.index:
            self.raft.discard()

    def _wipe_outdated(self) -> bool:
        if self._epoch != epoch_of(self.raft.term):
            self._epoch, self._wipe_due = epoch_of(self.raft.term), self._applied > 0
        if not self._wipe_due or self._importing:
            return False
        self._wipe_due = False
        self._pause(None)
        return True

    def _apply(self) -> bool:
        """A follower leaves a little for the next heartbeat, so that no acknowledgement waits behind it."""
        raft = self.raft
        upto = raft.commit if raft.leading else min(raft.commit, raft.log.durable)
        if self._importing or self._applied >= upto:
            self._apply_due = False
            return False
        if not (raft.leading or self._apply_due or raft.log.size(self._applied, upto) >= _APPLY_BYTES):
            return False
        for entry in raft.log.read(self._applied, _APPLY_BYTES)[: upto - self._applied]:
            self._applied += 1
            if (data := self._joiner.feed(entry)) is not None:
                self._machine.commit(self._applied, data)
        self._apply_due = self._applied < upto
        return self._apply_due

    def _review_voters(self, now: float) -> None:
        raft, policy = self.raft, self._policy
        if self._leading and (self._review_due or policy.learners) and raft.may_change_voters:
            self._review_due = False
            voters = policy.step(raft.log.voters, self._leading.health(now))
            raft.change_voters(voters, policy.learners, now)

    def _publish(self, now: float) -> None:
        raft = self.raft
        if raft.leader:
            self._leader_seen_at = now
        voters = tuple([voter.node for voter in raft.log.voters_at(raft.commit)])
        coming = [voter.node for voter in raft.log.voters]
        standing = Standing(
            raft.term,
            None if raft.leading and not self._leading else raft.leader,
            voters,
            tuple(dict.fromkeys([*voters, *coming, *self._policy.learners])),
            self._problem(now),
            raft.disk_error is not None,
        )
        if standing != self.standing:
            self.standing = standing
            self._machine.observe(standing)

    def _problem(self, now: float) -> str | None:
        if self.raft.disk_error:
            return disk_problem(self.raft.disk_error)
        if self.raft.log.blank and now - self._leader_seen_at > _BLANK_GRACE_S:
            return (
                "this node's ledger is empty, damaged or outdated, and no leader has sent it a copy; "
                "if a majority of the voters is gone for good, run `coveyd recover`"
            )
        return self._policy.problem


def disk_problem(reason: str) -> str:
    return f"the ledger cannot be written ({reason}); free some space or repair the disk"
