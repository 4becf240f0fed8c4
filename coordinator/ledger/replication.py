"""A leader's side of Raft, for one term: what each follower has, and what to send it next."""

from collections.abc import Collection
from dataclasses import dataclass
from math import inf

from .log import Log
from .records import Ack, Append, Entry, Message, Mismatch, Promise
from .timing import HEARTBEAT_S, Timing
from .voters import REPLACE_AFTER_S, Health

MESSAGE_BYTES = 256 << 10
WINDOW_BYTES = 4 << 20
_SPARED_BYTES = 64 << 10
_FRESH_S = 1.0
_COPY_RETRY_S = 0.5


@dataclass(slots=True)
class Follower:
    sent: int  # entries up to here are on their way
    window: int  # those after this count against the window
    heard_at: float
    advanced_at: float
    identity: int | None = None
    durable: int = 0
    probing: bool = False  # looking for where the logs agree, without entries
    level_at: float = -inf  # when it last had all that was committed a heartbeat before
    copying: bool = False  # a snapshot is on its way
    copy_after: float = -inf


class Replication:
    def __init__(
        self, node: str, promise: Promise, log: Log, timing: Timing, outbox: list[tuple[str, Message]]
    ) -> None:
        self.opening = log.last + 1  # the index of this term's first entry
        self.commit = 0  # stays 0 until that entry is committed
        self.followers: dict[str, Follower] = {}
        self.copies: list[str] = []  # nodes to send a snapshot to; the caller takes them
        self.heartbeat_at = -inf
        self._node = node
        self._promise = promise
        self._log = log
        self._timing = timing
        self._outbox = outbox
        self._level = self.opening
        self._flush_due = True

    def follow(self, learners: Collection[str], now: float) -> None:
        """Replicate to the voters and these nodes, and to no others."""
        nodes = [voter.node for voter in self._log.voters if voter.node != self._node] + list(learners)
        last = self._log.last
        self.followers = {n: self.followers.get(n) or Follower(last, last, now, now) for n in nodes}

    def send_entries(self, now: float) -> None:
        """A commit needs a majority only, so the voters beyond it get small entries with each heartbeat.

        That spares them a sync for every entry. One that then gets ahead takes a slower one's place.
        """
        log = self._log
        if all(follower.sent >= log.last for follower in self.followers.values()):
            self._flush_due = False
            return
        spare = [] if self._flush_due else self._beyond_majority()
        self._flush_due = False
        for node, follower in self.followers.items():
            if follower.probing or follower.sent < log.base.index:
                continue
            if any(follower is each for each in spare) and log.size(follower.sent, log.last) < _SPARED_BYTES:
                continue
            while follower.sent < log.last and log.size(follower.window, follower.sent) < WINDOW_BYTES:
                self._send(node, follower, log.read(follower.sent, MESSAGE_BYTES), now)

    def _beyond_majority(self) -> list[Follower]:
        voting = self._voting()
        ready = [follower for follower in voting if follower and not follower.probing]
        ready.sort(key=lambda follower: follower.durable, reverse=True)
        return ready[(len(voting) + 1) // 2 :]

    def send_heartbeats(self, now: float) -> None:
        self.heartbeat_at, self._flush_due = now + HEARTBEAT_S, True
        self._level = max(self._level, self.commit)
        for node, follower in self.followers.items():
            self._send(node, follower, [], now)

    def receive(self, node: str, reply: Ack | Mismatch, now: float) -> None:
        if (follower := self.followers.get(node)) is None:
            return
        if follower.identity != reply.identity:
            follower.identity, follower.durable, follower.level_at = reply.identity, 0, -inf
        follower.heard_at = now
        if isinstance(reply, Ack):
            self._acknowledged(follower, reply, now)
        else:
            self._mismatched(node, follower, reply, now)

    def copied(self, node: str, index: int | None, now: float) -> None:
        """The snapshot at `index` has been installed there, or with None has not."""
        if (follower := self.followers.get(node)) is None:
            return
        follower.copying = False
        if index is None:
            follower.copy_after = now + _COPY_RETRY_S
        else:
            follower.sent, follower.probing, follower.advanced_at = index, True, now
            self._send(node, follower, [], now)

    def count(self) -> None:
        """Advance `commit`. Only an entry of this term is committed by counting its copies."""
        copies = [follower.durable if follower else 0 for follower in self._voting()]
        copies.append(self._log.durable)
        copies.sort()
        held = copies[(len(copies) - 1) // 2]
        if held >= self.opening:
            self.commit = max(self.commit, held)

    def majority_heard_at(self, now: float) -> float:
        times = sorted([now, *(follower.heard_at if follower else -inf for follower in self._voting())])
        return times[(len(times) - 1) // 2]

    def excuse(self, seconds: float) -> None:
        """This node stood still for that long, which is not its followers' fault."""
        for follower in self.followers.values():
            follower.heard_at += seconds
            follower.advanced_at += seconds

    def health(self, now: float) -> dict[str, Health]:
        fresh = now - _FRESH_S - 2 * self._timing.vote
        health = {self._node: Health(self._promise.identity, level=True, stuck=False)}
        for node, follower in self.followers.items():
            advanced_at = follower.heard_at if follower.copying else follower.advanced_at
            stuck = now - advanced_at >= REPLACE_AFTER_S
            health[node] = Health(follower.identity, follower.level_at > fresh, stuck)
        return health

    def _voting(self) -> list[Follower | None]:
        """The other voters, with None for one whose node now answers under another identity."""
        voting: list[Follower | None] = []
        for voter in self._log.voters:
            if voter.node != self._node:
                follower = self.followers[voter.node]
                voting.append(follower if follower.identity in (None, voter.identity) else None)
        return voting

    def _acknowledged(self, follower: Follower, ack: Ack, now: float) -> None:
        if ack.echo is not None:
            self._timing.note_round_trip(min(now - ack.echo, self._timing.timeout(now)))
        if ack.durable > follower.durable:
            follower.durable, follower.advanced_at = ack.durable, now
        if ack.durable >= self._level:
            follower.level_at = follower.advanced_at = now
        if follower.probing and ack.agreed >= follower.sent:
            follower.probing, follower.sent, follower.window = False, ack.agreed, ack.agreed
        follower.sent = max(follower.sent, ack.agreed)
        follower.window = max(follower.window, ack.durable)

    def _mismatched(self, node: str, follower: Follower, reply: Mismatch, now: float) -> None:
        base = self._log.base.index
        if follower.copying or (follower.probing and reply.previous != max(follower.sent, base)):
            return  # it answers an earlier message
        follower.probing = True
        follower.sent = min(reply.hint, reply.previous - 1)
        follower.durable = min(follower.durable, max(follower.sent, 0))
        if reply.hint >= 0 and reply.previous > base:
            self._send(node, follower, [], now)
        elif now >= follower.copy_after:
            follower.copying = True
            self.copies.append(node)

    def _send(self, node: str, follower: Follower, entries: list[Entry], now: float) -> None:
        previous = max(follower.sent, self._log.base.index)
        message = Append(
            self._promise.term,
            self._promise.identity,
            previous,
            self._log.term_at(previous),
            entries,
            self.commit,
            now,
            self._timing.timeout(now),
            self._timing.round_trip,
        )
        self._outbox.append((node, message))
        follower.sent += len(entries)
