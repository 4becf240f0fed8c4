"""Who is alive: SWIM, with Lifeguard's witnesses and self-doubt.

A node probes its successor on the ring and a random member in turn, so every member is probed on a fixed
beat whatever the cluster's size. A probe goes on, round after round, directly and through other members,
until it is answered or its target is dead. Verdicts come after a number of rounds and not after a time: a
node that was itself frozen or starved has made no rounds, and so accuses nobody.
"""

import math
import random
from dataclasses import dataclass, field

from msgspec.structs import replace

from .messages import Datagram, Kind, Record, State
from .outbox import Letter, Outbox
from .settings import Address
from .table import Table

PERIOD_S = 0.25
ROUND_S = 0.1  # longer on a slow network, and while this node is slow itself
SUSPECT_ROUNDS = 7
DEAD_ROUNDS = 22  # with a second witness, and up to 7 members
DEAD_ROUNDS_PER_DOUBLING = 2  # among more hosts, longer stalls occur and a refutation travels further
UNCONFIRMED_ROUNDS = 30  # more, for a lone witness
SUSPECT_ROUNDS_CLOSED = 2  # once the target's port has refused a connection
DEAD_ROUNDS_CLOSED = 5
GRACE_S = 0.25  # the least time from suspect to dead on hearsay

_HELPERS = 3
_WITNESSES = 3  # so many of a suspect's predecessors check on it
_PROBES_MAX = 24
_SLOWNESS_MAX = 6
_REVIEW_S = 3.0


@dataclass(slots=True)
class _Probe:
    boot: str
    began: float
    due: float
    rounds: int = 0
    closed: bool = False
    published: bool = False


@dataclass(slots=True)
class _Suspicion:
    since: float
    due: float  # to accept `verdict`, or else to see for oneself
    witnesses: set[str] = field(default_factory=set[str])
    verdict: Record | None = None


class Swim:
    def __init__(self, table: Table, outbox: Outbox, rng: random.Random) -> None:
        self.knocks: list[Record] = []
        self._table = table
        self._outbox = outbox
        self._rng = rng
        self._probes: dict[str, _Probe] = {}
        self._suspicions: dict[str, _Suspicion] = {}
        self._beat = -math.inf
        self._successor_next = False
        self._rotation = rng.randrange(1 << 30)
        self._heard = -math.inf
        self._heard_from = ""
        self._round_trip_s = 0.0
        self._slowness = 0  # Lifeguard's local health

    def deadline(self) -> float:
        due = math.inf if self._table.alone else self._beat
        for probe in self._probes.values():
            due = min(due, probe.due)
        for suspicion in self._suspicions.values():
            due = min(due, suspicion.due)
        return due

    def tick(self, now: float) -> None:
        for node, probe in list(self._probes.items()):
            if probe.due <= now:
                self._next_round(self._table.records[node], probe, now)
        for node, suspicion in list(self._suspicions.items()):
            if suspicion.due > now:
                continue
            if suspicion.verdict is not None:
                self._accept(suspicion.verdict, now)
            else:
                suspicion.due = self._review_time(now)
                self.probe(node, now)
        if self._beat <= now and not self._table.alone:
            self._beat = now + PERIOD_S
            self._successor_next = not self._successor_next
            if self._successor_next:
                self.probe(self._successor().id, now)
            else:
                self._rotation += 1
                steps = 1 + self._rotation % (len(self._table.ring) - 1)
                self.probe(self._table.ahead(steps).id, now, heartbeat=True)

    def _successor(self) -> Record:
        """Neighbours may fail together, so look past those that are being probed already."""
        steps = 1
        while steps < len(self._table.ring) - 1 and self._table.ahead(steps).id in self._probes:
            steps += 1
        return self._table.ahead(steps)

    def probe(self, node: str, now: float, heartbeat: bool = False) -> None:
        target = self._table.records.get(node)
        if target is None or not target.live or node == self._table.me.id:
            return
        if node not in self._probes and len(self._probes) < _PROBES_MAX:
            self._probes[node] = _Probe(target.boot, now, now + self._round_s())
        self.ping(target, now, heartbeat)

    def ping(self, target: Record, now: float, heartbeat: bool = False) -> None:
        """A member that is thought ill of is told so, which lets it refute that."""
        claim = None if target.state == "alive" else target
        self._outbox.send(Letter(target, Kind.PING, echo=now, heartbeat=heartbeat, claim=claim))

    def port_closed(self, target: Record) -> None:
        if (probe := self._probes.get(target.id)) and probe.boot == target.boot:
            probe.closed = True

    def accused(self) -> None:
        """Having to refute a suspicion is a sign that the fault lies here."""
        self._slowness = min(self._slowness + 1, _SLOWNESS_MAX)

    def start(self, now: float) -> None:
        """Begin, or begin again, with whatever the table has come to hold in the meantime."""
        self._probes.clear()
        self._suspicions = {
            record.id: _Suspicion(now, now)
            for record in self._table.records.values()
            if record.state == "suspect"
        }

    def _round_s(self) -> float:
        return max(ROUND_S, 2 * self._round_trip_s) * (1 + self._slowness / 4)

    def _review_time(self, now: float) -> float:
        return now + _REVIEW_S + self._rng.random() * len(self._table.ring) / 10

    def _next_round(self, target: Record, probe: _Probe, now: float) -> None:
        if now - probe.due > ROUND_S:
            self.accused()
        probe.rounds += 1
        probe.due = now + self._round_s()
        # A node that hears nobody is more likely deaf than right. It keeps its verdicts to itself.
        public = self._heard > now - 2 * SUSPECT_ROUNDS * ROUND_S and self._heard > probe.began
        if probe.rounds >= self._rounds_until_dead(target, probe):
            self._accept(self._verdict(target, "dead"), now, public)
            return
        if probe.rounds >= (SUSPECT_ROUNDS_CLOSED if probe.closed else SUSPECT_ROUNDS):
            target = self._verdict(target, "suspect")
            if target.id not in self._suspicions:
                self._accept(target, now, public=False)
            self._suspicions[target.id].witnesses.add(target.witness)
            if public and not probe.published:
                probe.published = True
                self._outbox.spread(target)
        if probe.rounds % 5 == 1:
            self.knocks.append(target)
        self.ping(target, now)
        for helper in self._helpers(target):
            self._outbox.send(Letter(helper, Kind.ASK, about=target.id, echo=now))
            if not public:  # an answer would show that this node is not deaf
                self.ping(helper, now)

    def _rounds_until_dead(self, target: Record, probe: _Probe) -> int:
        if probe.closed and target.state == "suspect":
            return DEAD_ROUNDS_CLOSED
        suspicion = self._suspicions.get(target.id)
        others = len(self._table.ring) - len(self._suspicions) - 1
        confirmed = suspicion is not None and (len(suspicion.witnesses) > 1 or others < 1)
        doublings = max(len(self._table.ring).bit_length() - 3, 0)
        return DEAD_ROUNDS + doublings * DEAD_ROUNDS_PER_DOUBLING + (0 if confirmed else UNCONFIRMED_ROUNDS)

    def _verdict(self, target: Record, state: State) -> Record:
        return replace(target, state=state, witness=self._table.me.id)

    def _helpers(self, target: Record) -> list[Record]:
        """The member heard last is known to get through to this node. The others are drawn."""
        table = self._table
        drawn = self._rng.sample(table.ring, min(len(table.ring), _HELPERS + 2))
        wanted = _HELPERS if target.state == "alive" else _HELPERS - 1
        return [
            helper
            for node in dict.fromkeys([self._heard_from, *drawn])
            if node not in (target.id, table.me.id)
            and (helper := table.records.get(node))
            and helper.state == "alive"
        ][:wanted]

    def receive(self, sender: Record, address: Address, datagram: Datagram, now: float) -> None:
        """Helpers keep no state: `about` carries the target on the way out, and the asker on the way back."""
        self._heard, self._heard_from = now, sender.id
        me, about = self._table.me, self._table.records.get(datagram.about)
        if not sender.live and datagram.kind != Kind.NEWS:
            self._outbox.send(Letter(sender, Kind.NEWS, claim=sender, address=address))
        match datagram.kind:
            case Kind.PING:
                doubted = any(
                    isinstance(rumour, Record) and rumour.id == me.id for rumour in datagram.rumours
                )
                heartbeat = datagram.heartbeat is not None
                claim = me if doubted else None
                self._outbox.send(
                    Letter(sender, Kind.ACK, datagram.about, datagram.echo, heartbeat, claim, address)
                )
            case Kind.ASK if about is not None:
                claim = None if about.state == "alive" else about
                self._outbox.send(Letter(about, Kind.PING, sender.id, datagram.echo, claim=claim))
            case Kind.ACK if about is not None:
                self._outbox.send(Letter(about, Kind.VOUCH, sender.id, datagram.echo))
            case Kind.ACK if not datagram.about:
                if self._answered(sender.id, datagram.echo):
                    self._round_trip_s += (min(now - datagram.echo, 0.5) - self._round_trip_s) / 8
            case Kind.VOUCH:
                self._answered(datagram.about, datagram.echo)
            case _:
                pass

    def _answered(self, node: str, sent: float) -> bool:
        probe = self._probes.get(node)
        if probe is None or sent < probe.began:
            return False
        del self._probes[node]
        self._slowness = max(self._slowness - 1, 0)
        return True

    def learn(self, record: Record, now: float, public: bool = True) -> None:
        """Take in a record of another member. A `public` one is passed on if it is news."""
        known = self._table.records.get(record.id)
        if known is None or not known.live:
            if known is None or record.rank > known.rank:
                self._accept(record, now, public)
        elif record.rank < known.rank:
            return
        elif record.state == "dead":
            self._hear_of_death(record, known, now, public)
        elif record.rank > known.rank:
            self._accept(record, now, public)
        elif record.state == "suspect":  # a second witness is news as well
            witnesses = self._suspicions[record.id].witnesses
            if public and len(witnesses) < 2 and record.witness not in witnesses:
                witnesses.add(record.witness)
                self._outbox.spread(record)

    def _hear_of_death(self, record: Record, known: Record, now: float, public: bool) -> None:
        """The word may come from across a partition that has just healed, so the member gets to answer."""
        suspect = replace(record, state="suspect")
        if suspect.rank > known.rank:
            self._accept(suspect, now, public=False)
            self.ping(suspect, now)
        suspicion = self._suspicions[record.id]
        if not public:  # a table says nothing about how old its verdicts are
            self.probe(record.id, now)
        elif suspicion.since + GRACE_S <= now:
            self._accept(record, now)
        elif suspicion.verdict is None:
            suspicion.verdict, suspicion.due = record, suspicion.since + GRACE_S
            self._outbox.spread(record)

    def _accept(self, record: Record, now: float, public: bool = True) -> None:
        self._table.put(record, now)
        self._suspicions.pop(record.id, None)
        probe = self._probes.get(record.id)
        if probe is not None and (record.state != "suspect" or probe.boot != record.boot):
            del self._probes[record.id]
        if record.id not in self._table.records:
            return
        if public:
            self._outbox.spread(record)
        if record.state == "suspect":
            self._suspicions[record.id] = _Suspicion(now, self._review_time(now), {record.witness})
            if record.id not in self._probes and self._table.distance(record.id) <= _WITNESSES:
                self.probe(record.id, now)
