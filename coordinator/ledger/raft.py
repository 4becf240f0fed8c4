"""Raft without I/O: elections, the follower's side, and what must be on disk before what is said.

It follows Ongaro's thesis, with pre-vote, check-quorum and one voter change at a time. Two things are added.
A vote or a copy counts only under the identity that the voter set names, so a node that lost its disk counts
for nothing until it has been promoted again. And a term of a later epoch makes a node discard its ledger.
"""

from collections.abc import Collection
from math import inf
from random import Random

import msgspec

from .log import Log
from .records import (
    Ack,
    Append,
    Ballot,
    Base,
    Canvass,
    Entry,
    Kind,
    Message,
    Mismatch,
    Promise,
    Record,
    Refusal,
    Request,
    Voter,
    Voters,
    epoch_of,
)
from .replication import Replication
from .timing import HEARTBEAT_S, Timing

WRITE_BYTES = 2 << 20
_STAGGER_S = 0.015
_RETRY_S_MIN = 0.06
_RETRY_S_MAX = 0.6
_QUORUM_S_MIN = 1.5
_DISK_RETRY_S = 0.5


class SafetyError(Exception):
    """One of Raft's own rules is broken. Going on could lose data."""


class Raft:
    def __init__(self, node: str, saved: Record, random: Random, now: float) -> None:
        self.node = node
        self.log = Log(saved)
        self.timing = Timing()
        self.promise = saved.promise
        self.commit = saved.base.index
        self.leader: str | None = None
        self.leading: Replication | None = None
        self.disk_error: str | None = None
        self.paused = False  # the machine is being replaced, so this node neither takes entries nor stands
        self._random = random
        self._outbox: list[tuple[str, Message]] = []

        self._saved = saved.promise
        self._saving: Promise | None = None
        self._save_after = -inf
        self._held: dict[str, Message] = {}  # votes and requests for them, until the promise is saved

        self._trial: set[Voter] | None = None
        self._votes: set[Voter] | None = None
        self._attempts = 0
        self._heard_at = -inf
        self._loyal_until = -inf
        self._election_at = now if len(self.log.voters) == 1 else now + self._patience(now)

        self._agreed = 0  # with this term's leader
        self._ack_due = False
        self._echo: float | None = None

    @property
    def term(self) -> int:
        return self.promise.term

    # Events

    def deadline(self) -> float:
        due = self.leading.heartbeat_at if self.leading else self._election_at
        return min(due, self._save_after) if self.disk_error and self._saving is None else due

    def tick(self, now: float) -> None:
        if self.leading:
            if now - self.leading.majority_heard_at(now) > max(_QUORUM_S_MIN, 3 * self.timing.timeout(now)):
                self._stand_down(now)
            elif now >= self.leading.heartbeat_at:
                self.leading.send_heartbeats(now)
        elif now >= self._election_at:
            self._start_trial(now)

    def stalled(self, seconds: float, now: float) -> None:
        """This node did not run for that long, so others' messages may be waiting unread."""
        if self.leading:
            self.leading.excuse(seconds)
        elif seconds > _STAGGER_S:
            self._election_at = max(self._election_at, now + min(seconds, 2 * HEARTBEAT_S))

    def disconnected(self, node: str, now: float) -> None:
        """If the leader died, the others saw this too. If not, they refuse the trial."""
        if node == self.leader and not self.leading:
            self._loyal_until = -inf
            self._election_at = min(self._election_at, now + self._stagger())

    def receive(self, node: str, message: Message, now: float) -> None:
        if message.term > self.term:
            self._enter_term(message.term, now)
        if message.term < self.term:
            if isinstance(message, Request):
                self._outbox.append((node, Refusal(self.term, self.promise.identity)))
        elif isinstance(message, Append):
            self._on_append(node, message, now)
        elif isinstance(message, Ack | Mismatch):
            if self.leading:
                self.leading.receive(node, message, now)
        elif isinstance(message, Canvass):
            self._on_canvass(node, message, now)
        elif isinstance(message, Ballot):
            self._on_ballot(Voter(node, message.identity), message.trial, now)

    def count(self) -> None:
        """On a leader, bring `commit` up to date after a batch of events."""
        if self.leading:
            self.leading.count()
            self.commit = max(self.commit, self.leading.commit)

    def take_messages(self, now: float) -> list[tuple[str, Message]]:
        if self.leading:
            self.leading.send_entries(now)
        elif self._ack_due and self.leader:
            durable = min(self._agreed, self.log.durable) if self._saved == self.promise else 0
            ack = Ack(self.term, self.promise.identity, self._agreed, durable, self._echo)
            self._outbox.append((self.leader, ack))
        self._ack_due, self._echo = False, None
        messages = self._outbox.copy()
        self._outbox.clear()
        return messages

    # The disk

    def take_write(self, now: float) -> Record | None:
        """What to store next. The caller answers with `written` or `write_failed`."""
        unsaved = self._saved != self.promise or self.log.durable < self.log.last or self.disk_error
        if not unsaved or self._saving is not None or now < self._save_after:
            return None
        self._saving = self.promise
        return self.log.start_saving(self.promise, WRITE_BYTES)

    def written(self, now: float) -> None:
        if self._saving is None:
            raise SafetyError("a write ended that had not begun")
        self._saved, self._saving, self.disk_error = self._saving, None, None
        self.log.finish_saving()
        self._ack_due = True
        if self._saved == self.promise:
            self._outbox.extend(self._held.items())
            self._held.clear()
            if self._votes is not None:
                self._on_ballot(self._me, False, now)

    def write_failed(self, reason: str, now: float) -> None:
        self._saving, self.disk_error, self._save_after = None, reason, now + _DISK_RETRY_S
        self._stand_down(now)

    # For a leader

    def propose(self, kind: Kind, data: bytes = b"") -> None:
        if not self.leading:
            raise SafetyError("only a leader adds entries")
        self.log.append(Entry(self.term, kind, data))

    @property
    def may_change_voters(self) -> bool:
        # Before an entry of its own term commits, a leader may not know of a predecessor's pending change.
        return self.leading is not None and self.commit >= max(self.leading.opening, self.log.voters_index)

    def change_voters(self, voters: Voters, learners: Collection[str], now: float) -> None:
        step = set(voters) ^ set(self.log.voters)
        if not self.leading or not self.may_change_voters or len(step) > 1 or self._me in step:
            raise SafetyError("voters change one at a time, and the leader stays")
        if step:
            self.propose(Kind.VOTERS, msgspec.msgpack.encode(voters))
        self.leading.follow(learners, now)

    # Snapshots

    def wants_snapshot(self, term: int, base: Base) -> bool:
        following = term == self.term and not self.leading and not self.paused
        return following and (self.log.blank or base.index > self.commit)

    def restore(self, base: Base) -> None:
        """The machine now stands at this committed point."""
        if not self.log.blank and self.log.holds(base.index, base.term):
            self.log.compact(base.index, 0)  # what follows may have been acknowledged
        else:
            self.log.reset(base)
            self._agreed = 0
        self.commit = base.index

    def discard(self) -> None:
        """Forget everything but the term, and be a new learner."""
        self.promise = Promise(self._random.getrandbits(63), self.term)
        self.log.reset(Base())
        self.commit = self._agreed = 0

    # Elections

    @property
    def _me(self) -> Voter:
        return Voter(self.node, self.promise.identity)

    @property
    def _may_stand(self) -> bool:
        return self._me in self.log.voters and not self.paused and not self.disk_error

    def _stagger(self) -> float:
        """Voters stand in turn, so that they seldom split the vote."""
        rank = sum(voter.node < self.node and voter.node != self.leader for voter in self.log.voters)
        return (rank + 0.2 + 0.2 * self._random.random()) * (_STAGGER_S + self.timing.round_trip)

    def _patience(self, now: float) -> float:
        return self.timing.timeout(now) + self._stagger()

    def _retry(self) -> float:
        backoff = min(_RETRY_S_MIN * 1.4 ** min(self._attempts, 16), _RETRY_S_MAX)
        return (backoff + 2 * self.timing.vote) * (1 + self._random.random())

    def _enter_term(self, term: int, now: float) -> None:
        outdated = epoch_of(term) > epoch_of(self.term)
        self._stand_down(now)
        self.promise = Promise(self.promise.identity, term)
        self._agreed = 0
        self._held.clear()
        if outdated:
            self.discard()

    def _stand_down(self, now: float) -> None:
        if self.leading:
            self._election_at = now + self._patience(now)
        self.leader = self.leading = self._trial = self._votes = None
        self._loyal_until = -inf

    def _canvass(self, trial: bool) -> dict[str, Message]:
        last = self.log.last
        canvass = Canvass(self.term, self.promise.identity, trial, last, self.log.term_at(last))
        return {voter.node: canvass for voter in self.log.voters if voter.node != self.node}

    def _start_trial(self, now: float) -> None:
        self.leader = None
        self._election_at = now + self._retry()
        self._attempts += 1
        if self._may_stand and self._saved == self.promise:
            self._trial = set()
            self._outbox.extend(self._canvass(trial=True).items())
            self._on_ballot(self._me, True, now)

    def _on_ballot(self, voter: Voter, trial: bool, now: float) -> None:
        ballots = self._trial if trial else self._votes
        if ballots is None or not self._may_stand:
            return
        ballots.add(voter)
        if 2 * len(ballots.intersection(self.log.voters)) <= len(self.log.voters):
            return
        if trial:
            self._enter_term(self.term + 1, now)
            self.promise = Promise(self.promise.identity, self.term, self.node)
            self._votes = set()  # its own vote counts once it is saved
            self._held = self._canvass(trial=False)
            self._election_at = now + self._retry()
        else:
            self._lead(now)

    def _lead(self, now: float) -> None:
        self._trial = self._votes = None
        self._attempts = 0
        self.leader = self.node
        self.leading = Replication(self.node, self.promise, self.log, self.timing, self._outbox)
        self.leading.follow((), now)
        self.leading.heartbeat_at = now + HEARTBEAT_S
        self.propose(Kind.OPENING)

    def _on_canvass(self, node: str, canvass: Canvass, now: float) -> None:
        theirs, mine = (canvass.last_term, canvass.last), (self.log.term_at(self.log.last), self.log.last)
        if canvass.trial:
            free = not self.leading and now >= self._loyal_until
        else:
            free = self.promise.vote in (None, node)
        if not free or theirs < mine or self.log.blank or self.disk_error:
            self._outbox.append((node, Refusal(self.term, self.promise.identity)))
            return
        ballot = Ballot(self.term, self.promise.identity, canvass.trial)
        if not canvass.trial:
            self.promise = Promise(self.promise.identity, self.term, node)
            self._trial, self._election_at = None, now + self._patience(now)
        elif theirs > mine or node < self.node:  # of two that stand at once, one gives way
            self._trial = None
            self._election_at = max(self._election_at, now + _RETRY_S_MIN + 2 * self.timing.vote)
        if canvass.trial or self._saved == self.promise:
            self._outbox.append((node, ballot))
        else:
            self._held[node] = ballot

    # Following

    def _on_append(self, node: str, append: Append, now: float) -> None:
        if self.leading:
            raise SafetyError(f"two leaders in term {self.term}")
        self._hear_leader(node, append, now)
        if self.disk_error:
            return
        log, index = self.log, append.previous
        if log.blank or self.paused or not (index < log.base.index or log.holds(index, append.previous_term)):
            self._outbox.append((node, Mismatch(self.term, self.promise.identity, index, self._hint(index))))
            return
        for entry in append.entries:
            index += 1
            if index <= log.base.index or log.holds(index, entry.term):
                continue
            if index <= self.commit:
                raise SafetyError(f"the leader contradicts committed entry {index}")
            if index <= log.last:
                log.truncate(index - 1)
            log.append(entry)
        self._agreed = max(self._agreed, index)
        self.commit = max(self.commit, min(append.commit, self._agreed))
        if not append.entries:
            self._ack_due, self._echo = True, append.sent_at
        elif index <= log.durable:
            self._ack_due = True

    def _hear_leader(self, node: str, append: Append, now: float) -> None:
        timeout = max(append.timeout, self.timing.timeout(now))
        if node == self.leader and HEARTBEAT_S < now - self._heard_at < timeout:
            self.timing.note_stall(now - self._heard_at - HEARTBEAT_S, now)
        self.timing.round_trip = append.round_trip
        self.leader, self._heard_at = node, now
        self._trial = self._votes = None
        self._attempts = 0
        # Another follower may have heard the leader's last one heartbeat sooner.
        self._loyal_until = now + append.timeout - HEARTBEAT_S
        self._election_at = now + timeout + self._stagger()

    def _hint(self, previous: int) -> int:
        log = self.log
        if log.blank or self.paused:
            return -1
        if previous > log.last:
            return log.last
        index, conflicting = previous, log.term_at(previous)
        while index > self.commit and log.term_at(index) == conflicting:
            index -= 1
        return index
