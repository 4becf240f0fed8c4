"""Pairs lines with hosts, from either side: the best hosts for a line, and the first line for a host."""

from math import inf

from msgspec import Struct

from . import weighers
from .fleet import Fleet, Node
from .line import LAST, Line
from .queue import Queue, Shelf
from .reservations import Claim, Reservations, leads, reach, shuns_claims
from .room import Room
from .room_filters import candidates, fits
from .shape import Shape
from .shares import PATIENCE_S, STANDING, Account, Shares
from .sieve import Sieve

_ROUNDING_S = 1e-3


class Matcher:
    def __init__(self, fleet: Fleet, shares: Shares, queue: Queue, reservations: Reservations) -> None:
        self.fleet = fleet
        self.reservations = reservations
        self._shares = shares
        self._queue = queue
        self._misses = 0
        self._scene = weighers.Scene(fleet, queue, reservations)

    def may_start(self, line: Line, node: Node, now: float) -> bool:
        """Every filter, for one task on one host."""
        if not (fits(node.room, line.shape, line.memory) and self.fleet.scope(line.shape) & node.bit):
            return False
        if not node.claims:
            return True
        room = self.reservations.room_for(line, node, now)
        return not shuns_claims(line) and (room is node.room or fits(room, line.shape, line.memory))

    def hosts_for(self, line: Line, now: float, known: Node | None = None) -> list[Node]:
        """The best host for a task, or all of a gang's, or none. It is `known` to fit on that host."""
        fleet, shape = self.fleet, line.shape
        wanted = shape.gang or 1
        hosts = fleet.scope(shape)
        if wanted == 1:
            hosts &= line.unseen | fleet.opened if line.unseen else fleet.opened
            if known is not None and hosts == known.bit:
                return [known]
        hosts = hosts and candidates(fleet.free, hosts, shape, line.memory)
        if hosts and self.reservations.claimed:
            hosts = self.reservations.accessible(hosts, line, now)
        if known is not None:
            hosts |= known.bit  # what its claims allow may have changed since the line was tried on it
        chosen: list[Node] = []
        while hosts and (wanted == 1 or len(chosen) + hosts.bit_count() >= wanted):
            best = weighers.best(hosts, line, self._scene)
            for node in fleet.each(best):
                if node is known or self.may_start(line, node, now):
                    chosen.append(node)
                    if len(chosen) == wanted:
                        return chosen
                elif wanted == 1:
                    line.unseen &= ~node.bit
                    self._misses |= node.bit
            hosts ^= best
        return []

    def next_opened(self) -> Node:
        """An opened host. Those that a line was tried on in vain come first, or it would try them again."""
        if self._misses:
            self._misses &= self.fleet.opened
        return self.fleet.at((self._misses or self.fleet.opened).bit_length() - 1)

    def ready(self, line: Line, node: Node, now: float) -> bool:
        """Whether it may start on the host, and a gang on enough others too."""
        return self.may_start(line, node, now) and (line.shape.gang < 2 or bool(self.hosts_for(line, now)))

    def first_on(self, node: Node, now: float, ahead_of: Line | None = None) -> Line | None:
        """The first line in the queue that may start on the host now."""
        room = node.room
        if not room.millicpus:
            return None
        shelves = self._queue.shelves(node)
        last, last_rank = (ahead_of.account, ahead_of.rank) if ahead_of else (None, LAST)
        gangs = self.reservations.gangs if self.reservations.least_gang <= room.millicpus else None
        searches: list[tuple[dict[Account, Sieve], _Opening]] = []
        for gap in self._gaps(node, tuple(node.claims), now):
            for shelf in shelves:
                if shelf.kinds & gap.kinds:
                    searches.append((shelf.sieves, gap))
        claimants, heaviest = (), None
        if node.claims:
            claimants = [claim.line.account for claim in node.claims]
            heaviest = max(claimants, key=STANDING)
        elif not (searches or gangs):
            return None
        for account in self._shares.waiting:
            best, before = None, last_rank if account is last else LAST
            if heaviest and not leads(account, heaviest):
                heaviest = None  # nor do the users after this one
            if heaviest or account in claimants:
                best = self._past_claims(account, shelves, node, now, before)
                before = best.rank if best else before
            for sieves, gap in searches:
                if account in sieves and (found := sieves[account].first(gap, before)):
                    best, before = found, found.rank
            if gangs and account in gangs:
                for line in gangs[account]:
                    small = line.shape.least_millicpus <= room.millicpus
                    if small and line.rank < before and self.ready(line, node, now):
                        best, before = line, line.rank
            if best or account is last:
                return best
        return None

    def _gaps(self, node: Node, claims: tuple[Claim, ...], now: float) -> list["_Opening"]:
        """What these claims leave: the longer a task may run, the less."""
        gangs = False  # those that an opening takes need this host and others to be unclaimed
        if not node.claims:
            roomy = self.fleet.free.roomy
            gangs = roomy ^ (roomy & self.reservations.claimed) != node.bit
        gaps: list[_Opening] = []
        for until, room in self.reservations.steps(node, claims, now) if claims else ((inf, node.room),):
            if room.millicpus:
                memory, seconds = room.memory if room.memory > 0 else 0, until - now + _ROUNDING_S
                gaps.append(
                    _Opening(room.millicpus, memory, seconds, room.kinds(gangs), self, node, now, room)
                )
        return gaps

    def _past_claims(
        self, account: Account, shelves: list[Shelf], node: Node, now: float, before: int
    ) -> Line | None:
        """The first of those of a user's lines that may pass some of the host's claims."""
        best = None
        reaches = {claim: reach(account, claim.line) for claim in node.claims}
        for claim in node.claims:
            line = claim.line
            if line.account is account and line.rank < before and self.ready(line, node, now):
                best, before = line, line.rank
        sieves = [shelf.sieves[account] for shelf in shelves if account in shelf.sieves]
        for bound in set(reaches.values()):
            ahead = [sieve for sieve in sieves if sieve.root.rank < bound]
            if ahead:
                for gap in self._gaps(node, tuple([each for each in reaches if reaches[each] < bound]), now):
                    for sieve in ahead:
                        if found := sieve.first(gap, min(bound, before)):
                            best, before = found, found.rank
        return best

    def overtaken(self, line: Line, node: Node, now: float) -> Line | None:
        """The first line ahead of this one that would be put off by its start, and has a reason to object."""
        waiting = self._shares.waiting
        return self._objector(waiting[: waiting.index(line.account) + 1], line, node, now, overdue=False)

    def neglected(self, line: Line, node: Node, now: float) -> Line | None:
        """Likewise an overdue line of a user whose turn comes later. A host looks for one now and then."""
        if now < node.overdue_asked_at + PATIENCE_S / 2:
            return None
        waiting = self._shares.waiting
        found = self._objector(waiting[waiting.index(line.account) + 1 :], line, node, now, overdue=True)
        if found is None:
            node.overdue_asked_at = now
        return found

    def _objector(
        self, accounts: list[Account], line: Line, node: Node, now: float, overdue: bool
    ) -> Line | None:
        gap, reservations = None, self.reservations
        shelves = self._queue.shelves(node)
        draining_for = reservations.draining_for(node, now) if node.claims else ()
        for account in accounts:
            best, before = None, line.rank if account is line.account else LAST
            if overdue:
                before = -LAST if account.served_rank is None else account.served_rank
            else:
                for other in draining_for:  # a line that must wait for another job here anyway loses nothing
                    before = min(before, reach(account, other))
            for shelf in shelves:
                sieve = shelf.sieves.get(account)
                if (
                    sieve
                    and sieve.root.rank < before
                    and reservations.may_object(sieve, before, line, node, now)
                ):
                    gap = gap or _Contest.of(self, node, now, line, overdue)
                    if found := sieve.first(gap, min(before, reservations.cutoff(sieve))):
                        best, before = found, found.rank
            if best:
                return best
        return None


class _Opening(Struct):
    """A gap that takes the lines which may start on a host now."""

    millicpus: int
    memory: int
    seconds: float
    kinds: int
    matcher: Matcher
    node: Node
    now: float
    room: Room

    def admits(self, shape: Shape, memory: int) -> bool:
        if not (fits(self.room, shape, memory) and self.matcher.fleet.scope(shape) & self.node.bit):
            return False
        return shape.gang < 2 or self._hosts(shape, memory).bit_count() >= shape.gang

    def _hosts(self, shape: Shape, memory: int) -> int:
        if self.node.claims:
            return 0
        fleet = self.matcher.fleet
        return candidates(fleet.free, fleet.scope(shape) & ~self.matcher.reservations.claimed, shape, memory)

    def takes(self, line: Line) -> bool:
        if line.shape.gang < 2:
            return self.matcher.may_start(line, self.node, self.now)
        # `first_on` asks the gangs that have a reservation.
        return shuns_claims(line) and self.matcher.ready(line, self.node, self.now)


class _Contest(_Opening):
    """Takes the lines that could start on the host if its tasks ended, and that object to `line`."""

    line: Line
    overdue: bool

    @classmethod
    def of(cls, matcher: Matcher, node: Node, now: float, line: Line, overdue: bool) -> "_Contest":
        # The whole of everything that the line would take from, and what is free of the rest.
        free, whole, terms = node.room, node.capacity, line.shape.terms
        resources = free.resources
        if terms.resources:
            resources = resources | {name: whole.resources[name] for name, count in terms.resources if count}
        memory, gpus = (whole if line.memory else free).memory, (whole if terms.gpus else free).gpus
        room = Room(
            whole.offer, whole.layout, whole.cpus, whole.shares, memory, gpus, resources, whole.millicpus
        )
        memory, kinds = memory if memory > 0 else 0, room.kinds(gangs=True)
        return cls(room.millicpus, memory, inf, kinds, matcher, node, now, room, line, overdue)

    def _hosts(self, shape: Shape, memory: int) -> int:
        return self.matcher.fleet.able(shape, memory)

    def takes(self, line: Line) -> bool:
        objects = self.matcher.reservations.objects(line, self.line, self.node, self.now)
        return objects and (line.overdue or not self.overdue) and self.admits(line.shape, line.memory)
