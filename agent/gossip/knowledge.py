"""What one node knows of the cluster, and how news changes that."""

import random
from collections.abc import Callable

from msgspec.structs import replace

from ...protocol.cluster import View
from ...protocol.heartbeat import Heartbeat, name_hash
from ...protocol.vitals import Vitals
from . import admission
from .admission import Identity, Outsiders
from .agreement import Agreement
from .founding import Founding
from .messages import Hint, Record, Snapshot, clip
from .outbox import URGENT_FANOUT, Outbox
from .settings import Remembered, Settings
from .swim import Swim
from .table import Table

_GREETERS = 32  # about so many members fetch a newcomer's heartbeat at once
_RESPREAD_MAX = 8  # more news than this in one table means that this node is catching up


class Knowledge:
    """Times are on a monotonic clock. The shell keeps `wall_offset`, which turns them into epoch seconds."""

    def __init__(
        self,
        settings: Settings,
        remembered: Remembered,
        vitals: Callable[[], Vitals],
        rng: random.Random,
        now: float,
        wall_offset: float,
        pid: int | None,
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
        self.founding = Founding(settings, remembered, self.table, rng, self._joined)
        self.leader = Hint()
        self.digests: tuple[str, ...] = ()  # that the cluster accepts; empty while unknown
        self.refused: dict[str, int] = dict.fromkeys(admission.REFUSALS, 0)
        self._digests_term = 0
        self._forgotten: frozenset[str] = frozenset()
        self._vitals = vitals
        self._rng = rng
        self._pid = pid
        self._cluster_hash = name_hash(settings.cluster).hex()
        self._counter = 0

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
                self._outbox.push(URGENT_FANOUT)

    def leave(self, now: float) -> None:
        if self.active:
            self._renew(replace(self.table.me, state="left"), now)
            self._outbox.push(URGENT_FANOUT)

    def _set_digests(self, term: int, digests: tuple[str, ...]) -> None:
        if term >= self._digests_term:
            if digests != self.digests:
                self.table.changed.update(dict.fromkeys(self.table.ring))
            self._digests_term, self.digests = term, digests

    def _renew(self, me: Record, now: float, above: int = 0) -> None:
        self.table.put(replace(me, incarnation=max(me.incarnation, above) + 1), now)
        if self.identity.settled:
            self._outbox.spread(self.table.me)

    # What other nodes say

    def _keep(self, node: str, heartbeat: Heartbeat) -> None:
        record, kept = self.table.records.get(node), self.table.heartbeats.get(node)
        if record is None or record.started != heartbeat.started:
            return
        if kept is None or heartbeat.counter >= kept.counter:
            self.table.heartbeats[node] = heartbeat

    def _learn(self, record: Record, now: float, public: bool, in_person: bool = False) -> None:
        me, known = self.table.me, self.table.records.get(record.id)
        stale = known is not None and record.id != me.id and record.rank < known.rank
        if (in_person or not stale) and self.identity.must_yield(record, in_person):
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
            self._outbox.silence()
            me = self.table.me
            if rival.id != me.id:  # or the others would find this node dead, and report a fault
                self._renew(replace(me, state="left"), now)
                self._outbox.push(URGENT_FANOUT)
                self.table.put(replace(me, incarnation=me.incarnation + 2), now)
        self.identity.yield_to(rival)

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

    def _admits(self, snapshot: Snapshot, now: float, sought: bool) -> bool:
        sender = snapshot.sender
        if snapshot.cluster.casefold() != self.settings.cluster.casefold():
            names = sorted(f"'{clip(name, 64)}'" for name in (snapshot.cluster, self.settings.cluster))
            reason = admission.WRONG_NAME.replace(";", f" ({' and '.join(names)});")
        elif self.cluster_id is not None and snapshot.cluster_id not in (None, self.cluster_id):
            reason = admission.OTHER_CLUSTER
        else:
            if snapshot.refusal is None:
                self.outsiders.admit(sender.address)
            else:
                self.outsiders.see(sender.address, sender.name, snapshot.refusal, now)
            return sender.boot != self.table.me.boot
        self.refused["cluster"] += 1
        self.outsiders.see(sender.address, sender.name, reason, now, sought)
        return False

    def _joined(self) -> None:
        """This node has just got its cluster id. The clusters next door no longer concern it."""
        self.outsiders.clear()
        if self.active:
            self._outbox.push(URGENT_FANOUT)

    def _merge(self, snapshot: Snapshot, now: float) -> None:
        """The table of a settled node that has been admitted."""
        table = self.table
        if self.cluster_id is None and snapshot.cluster_id is not None:
            self.founding.adopt(snapshot.cluster_id)
        self.identity.review(snapshot.records)
        news = [
            record
            for record in snapshot.records
            if table.records.get(record.id) != record or self.identity.clashes(record)
        ]
        gone_s = dict(snapshot.gone_s)
        for record in news:
            known = record.id in table.records
            in_person = record.id == snapshot.sender.id
            recent = in_person or len(news) <= _RESPREAD_MAX
            self._learn(record, now, recent and record.state == "alive", in_person)
            if record.id not in table.gone:
                continue
            if not known:  # or members would keep each other's dead for ever
                table.gone[record.id] = now - gone_s.get(record.id, 0.0)
            elif record.live and self.active:
                self.swim.ping(table.records[record.id], now)
        for node, heartbeat in snapshot.heartbeats:
            self._keep(node, heartbeat)
        self.set_leader(snapshot.leader)
        if snapshot.digests_term > self._digests_term:
            self._set_digests(snapshot.digests_term, snapshot.digests)
