"""One node's gossip, without I/O. After any number of events, `step` says what to do."""

import math
import random
from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.cluster import View
from ...protocol.heartbeat import Heartbeat, name_hash
from ...protocol.vitals import Vitals
from . import admission, envelope
from .admission import Identity, Outsiders, Replays
from .agreement import Agreement
from .discovery import Discovery
from .founding import Founding
from .messages import (
    DATAGRAM_BYTES,
    Datagram,
    Failure,
    Hint,
    Kind,
    Proposal,
    Record,
    Reply,
    Request,
    Snapshot,
    Vote,
    clip,
)
from .outbox import Actions, Letter, Outbox, size
from .settings import Address, Remembered, Settings
from .swim import Swim
from .table import Table

_HINT_FANOUT = 5
_CHORES_S = 1.0
_GREETERS = 32  # about so many members fetch a newcomer's heartbeat at once
_RESPREAD_MAX = 8
_SKEW_ROUND_TRIP_S = 0.5


class Node:
    """Times are on a monotonic clock. The shell keeps `wall_offset`, which turns them into epoch seconds."""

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
        candidate = settings.may_vote and settings.role == "worker"
        me = Record(
            id=settings.id,
            boot=settings.boot,
            incarnation=0,
            state="alive",
            name=settings.name,
            host=settings.advertise or settings.host,
            port=settings.port,
            started=now + wall_offset,
            role=settings.role,
            jar_digest=settings.jar_digest,
            skip_jar_check=settings.skip_jar_check,
            expect=settings.expect if candidate else None,
            metrics_port=settings.metrics_port,
            cpu_level=settings.cpu_level,
        )
        self.settings = settings
        self.wall_offset = wall_offset
        self.table = Table(me)
        self._outbox = Outbox(self.table, rng)
        self.swim = Swim(self.table, self._outbox, rng)
        self.agreement = Agreement(self.table, self._outbox)
        self.identity = Identity(self.table)
        self.outsiders = Outsiders(self._outbox)
        self.founding = Founding(settings, remembered, self.table, rng)
        self._discovery = Discovery(settings, remembered.peers, self.table, rng, broadcasts, now)
        self._replays = Replays()
        self.leader = Hint()
        self.digests: tuple[str, ...] = ()  # that the cluster accepts; empty while unknown
        self.refused: dict[str, int] = dict.fromkeys(admission.REFUSALS, 0)
        self.skews: dict[str, float] = {}  # how far each member's wall clock is ahead
        self._digests_term = 0
        self._forgotten: frozenset[str] = frozenset()
        self._vitals = vitals
        self._rng = rng
        self._pid = pid
        self._cluster_hash = name_hash(settings.cluster).hex()
        self._counter = 0
        self._chores_due = now
        self._remembered_digest = 0
        self._introducer: Address | None = None  # the last to show its table to this node while unsettled
        self._met_member = False

    @property
    def remembered(self) -> Remembered:
        return self.founding.remembered

    @property
    def cluster_id(self) -> str | None:
        return self.founding.remembered.cluster_id

    @property
    def active(self) -> bool:
        return self.identity.settled and self.table.me.live

    def jar_refused(self, record: Record) -> bool:
        return bool(self.digests) and record.jar_digest not in self.digests and not record.skip_jar_check

    def heartbeat(self, now: float) -> Heartbeat:
        me = self.table.me
        return Heartbeat(
            counter=self._counter,
            started=me.started,
            time=now + self.wall_offset,
            pid=self._pid,
            cluster_hash=self._cluster_hash,
            cloud_hash=f"{self.table.cloud:016x}",
            cloud_size=len(self.table.ring),
            common_knowledge=self.agreement.common,
            jar_digest=me.jar_digest,
            client=me.role != "worker",
            watchdog_client=me.role == "watchdog",
            vitals=self._vitals(),
        )

    # What the agent says

    def set_health(self, reason: str | None, now: float) -> None:
        reason = None if reason is None else clip(reason)
        if reason != self.table.me.unhealthy:
            self._renew(replace(self.table.me, unhealthy=reason), now)

    def set_host(self, host: str, now: float) -> None:
        if host != self.table.me.host:
            self._renew(replace(self.table.me, host=host), now)

    def set_view(self, view: View) -> None:
        self.set_leader(Hint(view.term, view.leader))
        self._set_digests(view.term, view.digests)
        self._forgotten = frozenset(view.forgotten)
        for node in view.forgotten:
            self.table.forget(node)

    def set_leader(self, hint: Hint) -> None:
        if hint.node is not None and hint.term > self.leader.term:
            self.leader = hint
            if self.active:
                self._outbox.push(_HINT_FANOUT)

    def leave(self, now: float) -> None:
        if self.active:
            self._renew(replace(self.table.me, state="left"), now)
            self._outbox.push(_HINT_FANOUT)
            self.swim.stop()

    def _set_digests(self, term: int, digests: tuple[str, ...]) -> None:
        if term >= self._digests_term:
            if digests != self.digests:
                self.table.changed.update(dict.fromkeys(self.table.ring))
            self._digests_term, self.digests = term, digests

    def _renew(self, me: Record, now: float, above: int = 0) -> None:
        self.table.put(replace(me, incarnation=max(me.incarnation, above) + 1), now)
        if self.identity.settled:
            self._outbox.spread(self.table.me)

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
            self._discovery.call(address, now)  # a cluster id lasts, so it is taken only over TLS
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

    def _keep(self, node: str, heartbeat: Heartbeat) -> None:
        record, kept = self.table.records.get(node), self.table.heartbeats.get(node)
        if record is None or record.started != heartbeat.started:
            return
        if kept is None or heartbeat.counter >= kept.counter:
            self.table.heartbeats[node] = heartbeat

    def _learn(self, record: Record, now: float, public: bool) -> None:
        me, known = self.table.me, self.table.records.get(record.id)
        stale = known is not None and record.id != me.id and record.rank < known.rank
        if not stale and self.identity.is_rival(record):
            self._step_aside(record, now)
        if record.id == me.id:
            if record.rank > me.rank or (record.boot != me.boot and record.incarnation == me.incarnation):
                self._renew(me, now, above=record.incarnation)
                if record.boot == me.boot:
                    self.swim.accused()
        elif not self.identity.settled:  # it probes nobody yet, so it takes verdicts on trust
            if not stale:
                self.table.put(replace(record, state="alive") if record.live else record, now)
        elif record.live or record.id not in self._forgotten:
            self.swim.learn(record, now, public)
            if record.state == "alive" and (known is None or known.boot != record.boot or not known.live):
                self.outsiders.admit(record.address)
                if public and self._rng.random() * len(self.table.ring) < _GREETERS:
                    self.swim.ping(record, now, heartbeat=True)

    def _step_aside(self, rival: Record, now: float) -> None:
        if self.identity.settled:
            self.swim.stop()
            self._outbox.silence()
            me = self.table.me
            if rival.id != me.id:  # or the others would find this node dead, and report a fault
                self._renew(replace(me, state="left"), now)
                self._outbox.push(_HINT_FANOUT)
                self.table.put(replace(me, incarnation=me.incarnation + 2), now)
        self.identity.yield_to(rival, now)

    # Calls

    def serve(self, request: Request, now: float) -> Reply:
        if isinstance(request, Proposal):
            return self.founding.vote(request, self.active)
        admitted = self._merge(request, request.sender.address, now, called=False)
        return self.snapshot(now, records=admitted, heartbeats=admitted and not request.settled)

    def replied(self, address: Address, reply: Reply, now: float) -> None:
        if isinstance(reply, Vote):
            founded = self.cluster_id
            self.founding.count(reply)
            if self.cluster_id != founded:
                self._outbox.push(_HINT_FANOUT)
        else:
            self._discovery.call_ended(address)
            self._merge(reply, address, now, called=True)

    def call_failed(self, address: Address, request: Request, failure: Failure, now: float) -> None:
        if isinstance(request, Snapshot):
            self._discovery.call_ended(address)
        if failure == "key":
            self.refused["key"] += 1
            self.outsiders.see(address, "", admission.WRONG_KEY, now, sought=True)
        elif failure == "refused" and self.identity.rival and self.identity.rival.address == address:
            self.identity.rival_gone(for_good=True)

    def snapshot(self, now: float, records: bool = True, heartbeats: bool = False) -> Snapshot:
        table, settled = self.table, self.identity.settled
        records = records and settled
        heard = table.heartbeats.items() if heartbeats else ()
        return Snapshot(
            cluster=self.settings.cluster,
            cluster_id=self.cluster_id,
            sender=table.me,
            settled=settled,
            refusal=self.identity.refusal,
            records=tuple(table.records.values()) if records else (),
            gone_s=tuple((node, now - since) for node, since in table.gone.items()) if records else (),
            heartbeats=((table.me.id, self.heartbeat(now)), *heard),
            leader=self.leader,
            digests_term=self._digests_term,
            digests=self.digests,
        )

    def _merge(self, snapshot: Snapshot, address: Address, now: float, called: bool) -> bool:
        """False if the sender is kept out."""
        sender, table = snapshot.sender, self.table
        if sender.boot == table.me.boot:
            return False
        if (reason := self._objection(snapshot)) is not None:
            self.refused["cluster"] += 1
            self.outsiders.see(sender.address, sender.name, reason, now, sought=called)
            return False
        if not snapshot.settled:
            if snapshot.refusal is not None:
                self.outsiders.see(sender.address, sender.name, snapshot.refusal, now)
            elif not self.identity.settled:
                self._introducer = sender.address
            return True
        self.outsiders.admit(address)
        newly_founded = self.cluster_id is None and snapshot.cluster_id is not None
        if snapshot.cluster_id is not None and newly_founded:
            self.founding.adopt(snapshot.cluster_id)
        news = [
            record
            for record in snapshot.records
            if (known := table.records.get(record.id)) is None or known != record or self.identity.rival
        ]
        gone_s = dict(snapshot.gone_s)
        for record in news:
            known = table.records.get(record.id)
            self._learn(record, now, public=record.state == "alive" and len(news) <= _RESPREAD_MAX)
            if known is None and record.id in table.gone:
                table.gone[record.id] = now - gone_s.get(record.id, 0.0)
            elif known is not None and record.live and record.id in table.gone and self.active:
                self.swim.ping(table.records[record.id], now)
            if not record.live and self.identity.rival and self.identity.rival.boot == record.boot:
                self.identity.rival_gone(for_good=False)
        if not called and len(news) > _RESPREAD_MAX and sender in news:
            self._outbox.spread(sender)
        for node, heartbeat in snapshot.heartbeats:
            self._keep(node, heartbeat)
        self.set_leader(snapshot.leader)
        if snapshot.digests_term > self._digests_term:
            self._set_digests(snapshot.digests_term, snapshot.digests)
        if not self.identity.settled:
            self._introducer, self._met_member = sender.address, True
        elif newly_founded:
            self._outbox.push()
        return True

    def _objection(self, snapshot: Snapshot) -> str | None:
        if snapshot.cluster.casefold() != self.settings.cluster.casefold():
            names = sorted(f"'{clip(name, 64)}'" for name in (snapshot.cluster, self.settings.cluster))
            return admission.WRONG_NAME.replace(";", f" ({' and '.join(names)});")
        if self.cluster_id is not None and snapshot.cluster_id not in (None, self.cluster_id):
            return admission.OTHER_CLUSTER
        return None

    # Time

    def deadline(self) -> float:
        """When to call `step` if nothing happens before."""
        if not self.table.me.live:
            return self._outbox.deadline()
        due = self._discovery.deadline()
        if not self.identity.settled:
            return due if self.identity.rival else min(due, self._discovery.listened_until())
        machines = self.swim, self.agreement, self.founding, self._outbox
        return min(due, *(machine.deadline() for machine in machines))

    def step(self, now: float) -> Actions:
        identity, discovery = self.identity, self._discovery
        if self.table.me.live:
            identity.expire(now)
            searching = self.table.alone or not identity.settled or self.cluster_id is None
            discovery.tick(searching, identity.rival and identity.rival.address, now)
            may_settle = not identity.settled and identity.rival is None
            if may_settle and (self._met_member or discovery.listened_until() <= now):
                self._settle(now)
        if self.active:
            self.swim.tick(now)
            self.agreement.tick(now)
        self.founding.tick(self.active and self.agreement.common, now)
        if identity.settled:
            self._outbox.tick(now)
        if self._chores_due <= now:
            self._do_chores(now)
        return self._collect(now)

    def _settle(self, now: float) -> None:
        self.identity.settled = True
        self._outbox.silence()
        self._outbox.spread(self.table.me)
        self._chores_due = now
        if self._introducer is not None:
            self._discovery.call(self._introducer, now, urgent=True)

    def _do_chores(self, now: float) -> None:
        table = self.table
        self._chores_due = now + _CHORES_S * (1 + len(table.ring) / 100)
        table.expire(now)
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
