"""One node's gossip, without I/O. After any number of events, `step` says what to do."""

import math
import random
from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.vitals import Vitals
from . import admission, envelope
from .admission import Replays
from .discovery import Discovery
from .knowledge import Knowledge
from .messages import (
    DATAGRAM_BYTES,
    Datagram,
    Failure,
    Kind,
    Proposal,
    Record,
    Reply,
    Request,
    Snapshot,
    Vote,
)
from .outbox import Actions, Letter, size
from .settings import Address, Remembered, Settings

_CHORES_S = 1.0
_SKEW_ROUND_TRIP_S = 0.5


class Node(Knowledge):
    """Adds the traffic to a node's knowledge: what it lets in, and what it sends when."""

    def __init__(
        self,
        settings: Settings,
        remembered: Remembered,
        vitals: Callable[[], Vitals],
        rng: random.Random,
        now: float,
        wall_offset: float,
        *,
        broadcasts: bool = False,
        pid: int | None = None,
    ) -> None:
        super().__init__(settings, remembered, vitals, rng, now, wall_offset, pid)
        self.skews: dict[str, float] = {}  # how far each member's wall clock is ahead
        self._discovery = Discovery(settings, remembered.peers, self.table, rng, broadcasts, now)
        self._replays = Replays()
        self._chores_due = now
        self._remembered_digest = 0
        self._introducer: Address | None = None  # the last to talk to this node while it was unsettled
        self._met_member = False

    # Datagrams

    def unreadable(self, what: envelope.Unreadable, address: Address, now: float) -> None:
        self.refused[what.reason] += 1
        self.outsiders.see_unreadable(address, what, self.cluster_id is not None, now)

    def receive(self, datagram: Datagram, address: Address, broadcast: bool, now: float) -> None:
        me, sender = self.table.me, self.table.records.get(datagram.sender)
        if datagram.boot == me.boot or not me.live:
            return
        if self.cluster_id is not None and datagram.cluster_id not in (None, self.cluster_id):
            self.refused["cluster"] += 1
            self.outsiders.see(address, "", admission.OTHER_CLUSTER, now)
            return
        known = sender is not None and sender.boot == datagram.boot
        announces = datagram.kind == Kind.ANNOUNCE
        if sender is None or not known or not self.active or (not announces and datagram.to != me.boot):
            self.refused["replay"] += self.active and not announces and datagram.to != me.boot
            self._discovery.meet(datagram.sender, address, broadcast, now)
        elif not self._replays.fresh(sender, datagram.counter):
            self.refused["replay"] += 1
        elif not announces:
            self._hear(sender, address, datagram, now)
        elif not sender.live or datagram.cloud != self.table.cloud:
            self._discovery.meet(sender.id, address, broadcast, now)

    def _hear(self, sender: Record, address: Address, datagram: Datagram, now: float) -> None:
        """A fresh datagram from a member whose boot id has been confirmed."""
        if datagram.cluster_id is not None and self.cluster_id is None:
            # A cluster id lasts, so it is taken only over TLS.
            self._discovery.call(address, now, urgent=not self._discovery.calling)
        else:
            self.set_leader(datagram.leader)
            for rumour in datagram.rumours:
                if isinstance(rumour, Record):
                    self._learn(rumour, now, public=True)
                elif (rumour.host, rumour.port) != self.table.me.address:
                    self.outsiders.learn(rumour, now)
        sender = self.table.records.get(sender.id, sender)
        if not self.active or sender.boot != datagram.boot or sender.id not in self.table.records:
            return
        self.swim.receive(sender, address, datagram, now)
        if sender.live:
            self.agreement.receive(datagram, now)
        if datagram.kind == Kind.ACK:
            self._discovery.compare(datagram.digest == self.table.digest, sender.address, now)
        if (heartbeat := datagram.heartbeat) is not None:
            self._keep(sender.id, heartbeat)
            self.refused["jar_digest"] += self.jar_refused(sender)
            timed = datagram.kind == Kind.ACK and now - datagram.echo < _SKEW_ROUND_TRIP_S
            if timed and heartbeat.time is not None:
                self.skews[sender.id] = heartbeat.time - (datagram.echo + now) / 2 - self.wall_offset

    # Calls

    def serve(self, request: Request, now: float) -> Reply:
        if isinstance(request, Proposal):
            return self.founding.vote(request, self.active)
        admitted = self._exchange(request, now, sought=False)
        return self.snapshot(now, records=admitted, heartbeats=admitted and not request.settled)

    def replied(self, address: Address, reply: Reply, now: float) -> None:
        if isinstance(reply, Vote):
            self.founding.count(reply)
        else:
            self._discovery.call_ended(address, now)
            self.identity.called(address, reply.sender.boot, now)
            self._exchange(reply, now, sought=True)

    def call_failed(self, address: Address, request: Request, failure: Failure, now: float) -> None:
        if isinstance(request, Snapshot):
            self._discovery.call_ended(address, now)
        self.identity.called(address, None, now, refused=failure != "unreachable")
        if failure == "key":
            self.refused["key"] += 1
            self.outsiders.see(address, "", admission.WRONG_KEY, now, sought=True)

    def _exchange(self, snapshot: Snapshot, now: float, sought: bool) -> bool:
        if not self._admits(snapshot, now, sought):
            return False
        if snapshot.settled:
            self._merge(snapshot, now)
        if not self.identity.settled and (snapshot.settled or not self._met_member):
            self._introducer, self._met_member = snapshot.sender.address, snapshot.settled
        return True

    # Time

    def deadline(self) -> float:
        """When to call `step` if nothing happens before."""
        if not self.table.me.live:
            return self._outbox.deadline()
        due = self._discovery.deadline()
        if not self.identity.settled:
            return min(due, self._settle_time())
        machines = self.swim, self.agreement, self.founding, self._outbox
        return min(due, *(machine.deadline() for machine in machines))

    def step(self, now: float) -> Actions:
        identity, discovery = self.identity, self._discovery
        if self.table.me.live:
            discovery.tick(identity, self.cluster_id is not None, now)
            if not identity.settled and self._settle_time() <= now:
                self._settle(now)
        if self.active:
            if identity.unverified is not None:
                discovery.call(identity.unverified, now)
                identity.unverified = None
            self.swim.tick(now)
            self.agreement.tick(now)
        self.founding.tick(self.active and self.agreement.common, now)
        if identity.settled:
            self._outbox.tick(now)
        if self._chores_due <= now:
            self._do_chores(now)
        return self._collect(now)

    def _settle_time(self) -> float:
        if self.identity.rival is not None:
            return math.inf
        return max(
            self.identity.waits_until, -math.inf if self._met_member else self._discovery.listened_until()
        )

    def _settle(self, now: float) -> None:
        self.identity.settled = True
        self.swim.start(now)
        self._outbox.silence()
        self._outbox.spread(self.table.me)
        self._chores_due = now
        if self._introducer is not None:
            self._discovery.call(self._introducer, now, urgent=True)

    def _do_chores(self, now: float) -> None:
        table = self.table
        self._chores_due = now + _CHORES_S * (1 + len(table.ring) / 100)
        if (holder := table.holder(table.me.name)) and holder.id != table.me.id:
            self.identity.unverified = holder.address
        table.expire(now)
        for node in self._forgotten:  # the leader may have been quicker than the verdict
            table.forget(node)
        self.outsiders.expire(now)
        self._replays.keep_only(table)
        self.skews = {node: skew for node, skew in self.skews.items() if node in table.heartbeats}
        if self.active and self._remembered_digest != table.digest:
            self._remembered_digest = table.digest
            self.founding.remembered = replace(self.remembered, peers=self._discovery.worth_remembering())

    def _collect(self, now: float) -> Actions:
        discovery = self._discovery
        actions = Actions(
            [
                (letter.address or letter.to.address, self._write(letter, now))
                for letter in self._outbox.letters
            ],
            [(address, self._header(Kind.ANNOUNCE, "", now, True)) for address in discovery.announcements],
            [(address, self.snapshot(now)) for address in discovery.calls],
            self.swim.knocks,
            list(self.table.changed),
        )
        actions.calls += self.founding.calls
        self._outbox.letters, self.swim.knocks, self.founding.calls = [], [], []
        discovery.announcements, discovery.calls = [], []
        self.table.changed.clear()
        return actions

    def _header(self, kind: Kind, to: str, now: float, heartbeat: bool) -> Datagram:
        self._counter += 1
        table = self.table
        return Datagram(
            kind,
            table.me.id,
            table.me.boot,
            to,
            self._counter,
            self.cluster_id,
            self.leader,
            table.cloud,
            self.agreement.agreed,
            table.digest,
            heartbeat=self.heartbeat(now) if heartbeat else None,
        )

    def _write(self, letter: Letter, now: float) -> Datagram:
        datagram = self._header(letter.kind, letter.to.boot, now, letter.heartbeat and letter.claim is None)
        datagram.about, datagram.echo = letter.about, letter.echo
        if letter.claim is not None:
            datagram.rumours = [letter.claim]
        if self._outbox.deadline() < math.inf:
            datagram.rumours += self._outbox.take(
                DATAGRAM_BYTES - envelope.OVERHEAD_BYTES - size(datagram) - 2
            )
        return datagram
