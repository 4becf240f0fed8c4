"""Who is let in: the guard against replays, the list of hosts kept out, and this node's own identity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from .envelope import Unreadable
from .messages import Outsider, Record, clip
from .outbox import Outbox
from .settings import Address, format_address
from .table import Table

REFUSALS = ("key", "cluster", "jar_digest", "replay", "malformed")
OUTSIDERS_MAX = 32
OUTSIDER_KEPT_S = 20.0
TAKEOVER_S = 30.0  # a twin waits so long for the first to come back from a restart

WRONG_KEY = "the cluster keys differ; give both hosts the same key file"
WRONG_NAME = "the cluster names differ; give both hosts the same --cluster"
OTHER_CLUSTER = (
    "the two hosts belong to separately founded clusters, which never merge; stop the one that should "
    "move, empty its --dir, and start it without --expect"
)

_WINDOW = 1024
_RESPREAD_S = 5.0


class Replays:
    """Each member's counters that have been seen, in a sliding window."""

    def __init__(self) -> None:
        self._windows: dict[str, tuple[str, int, int]] = {}  # boot id, the highest counter, a bit for each

    def fresh(self, sender: Record, counter: int) -> bool:
        boot, highest, seen = self._windows.get(sender.id, ("", 0, 0))
        if boot != sender.boot or counter >= highest + _WINDOW:
            highest, seen = counter, 0
        elif counter > highest:
            highest, seen = counter, (seen << (counter - highest)) & ((1 << _WINDOW) - 1)
        if highest - counter >= _WINDOW or seen >> (highest - counter) & 1:
            return False
        self._windows[sender.id] = sender.boot, highest, seen | 1 << (highest - counter)
        return True

    def keep_only(self, table: Table) -> None:
        self._windows = {node: window for node, window in self._windows.items() if node in table.records}


@dataclass(slots=True)
class _Sighting:
    outsider: Outsider
    renewed: float
    sought: bool  # this node wants to join that host, more than the other way round


class Outsiders:
    """Hosts that are kept out. The news is spread, so that `covey status` shows it on any member."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._sightings: dict[Address, _Sighting] = {}

    def see(self, address: Address, name: str, reason: str, now: float, sought: bool = False) -> None:
        outsider = Outsider(*address, name, clip(reason))
        if (known := self._sightings.get(address)) is not None:
            known.sought |= sought
            if now < known.renewed + _RESPREAD_S and (known.outsider.name or not name):
                return
            outsider = replace(outsider, name=name or known.outsider.name, serial=known.outsider.serial + 1)
        self.learn(outsider, now, sought)

    def see_unreadable(self, address: Address, what: Unreadable, founded: bool, now: float) -> None:
        """Other clusters may share the network. They are only worth a word while one side has no cluster."""
        if what.reason == "malformed":
            return
        related = what.reason == "key" or what.same_key
        if not what.broadcast or not founded or (related and not what.founded):
            reason = WRONG_KEY if what.reason == "key" else WRONG_NAME
            self.see(address, "", reason, now, sought=what.founded and not founded)

    def learn(self, outsider: Outsider, now: float, sought: bool = False) -> None:
        address = outsider.host, outsider.port
        known = self._sightings.get(address)
        if known is None and len(self._sightings) >= OUTSIDERS_MAX:
            return
        if known is None or outsider.serial > known.outsider.serial:
            self._sightings[address] = _Sighting(outsider, now, sought)
            self._outbox.spread(outsider)

    def admit(self, address: Address) -> None:
        self._sightings.pop(address, None)

    def clear(self) -> None:
        self._sightings.clear()

    def expire(self, now: float) -> None:
        for address, sighting in list(self._sightings.items()):
            if now > sighting.renewed + OUTSIDER_KEPT_S:
                del self._sightings[address]

    def all(self) -> list[Outsider]:
        return [sighting.outsider for _, sighting in sorted(self._sightings.items())]

    def sought(self) -> Outsider | None:
        return next((sighting.outsider for sighting in self._sightings.values() if sighting.sought), None)


class Identity:
    """Whether this node may use its id and its name.

    A node starts unsettled: it asks for member tables and appears in none. It stays so while a table shows a
    live rival. Two rivals that both settled, because they could not hear each other, go by who started first.
    """

    def __init__(self, table: Table) -> None:
        self.settled = False
        self.rival: Record | None = None
        self.unverified: Address | None = None  # of a possible rival, to be called
        self.waits_until = -math.inf
        self._table = table
        self._first: Record | None = None  # the last rival that answered in person
        self._rival_silent = False
        self._buried = ""  # the boot id of a rival that is known to have ended, whatever tables say
        self._incarnations: dict[str, int] = {}  # the first that was heard of each clashing boot id

    def clashes(self, record: Record) -> bool:
        me = self._table.me
        same = record.id == me.id or record.name.casefold() == me.name.casefold()
        return same and record.live and record.boot not in (me.boot, self._buried)

    def must_yield(self, record: Record, in_person: bool) -> bool:
        """Hearsay may be about an earlier start of this very node. So a settled node asks first."""
        me = self._table.me
        if not self.clashes(record) or (self.settled and me.age < record.age):
            return False
        if in_person or (not self.settled and record.address != me.address):
            return True
        self.unverified = record.address
        if len(self._incarnations) > OUTSIDERS_MAX:
            self._incarnations.clear()
        # A record that keeps changing has a live owner, even one that no call reaches.
        return record.incarnation > self._incarnations.setdefault(record.boot, record.incarnation) + 4

    def yield_to(self, rival: Record) -> None:
        self.settled, self.rival = False, rival

    def called(self, address: Address, answered_by: str | None, now: float, refused: bool = False) -> None:
        """A call has ended. `answered_by` is a boot id."""
        if self.rival is not None and self.rival.address == address:
            self._rival_silent = answered_by != self.rival.boot
            if not self._rival_silent:
                self._first, self.waits_until = self.rival, now + TAKEOVER_S
            elif refused or answered_by is not None:
                if self.waits_until <= now:  # else there is time for the tables to catch up
                    self._buried = self.rival.boot
                self.rival = None

    def review(self, records: Sequence[Record]) -> None:
        """Another member's table. The rival is gone if it is dead there, or is missing and also silent."""
        if self.rival is not None:
            boot = self.rival.boot
            record = next((record for record in records if record.boot == boot), None)
            if self._rival_silent if record is None else not record.live and record.rank > self.rival.rank:
                self.rival = None

    @property
    def refusal(self) -> str | None:
        rival = self.rival or self._first
        if self.settled or rival is None:
            return None
        first = f"{rival.name} at {format_address(rival.address)}"
        if rival.id == self._table.me.id:
            return f"{first} has the same node id, so the folder is a copy; start with an empty --dir"
        return f"{first} already has that name; choose another with --name"
