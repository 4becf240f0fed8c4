"""Pairs lines with hosts, from either side: the best hosts for a line, and the first line for a host."""

from dataclasses import dataclass
from math import inf

from . import weighers
from .fleet import Fleet, Node
from .line import LAST, Line
from .queue import Queue
from .reservations import Reservations
from .room import Room
from .room_filters import candidates, fits
from .shape import Shape
from .shares import Shares
from .sieve import Sieve


class Matcher:
    def __init__(self, fleet: Fleet, shares: Shares, queue: Queue, reservations: Reservations) -> None:
        self.fleet = fleet
        self.reservations = reservations
        self._shares = shares
        self._scene = weighers.Scene(fleet, queue, reservations)

    def may_start(self, line: Line, node: Node, now: float) -> bool:
        """Every filter, for one task on one host."""
        room = self.reservations.room_for(line, node, now) if node.claims else node.room
        return fits(room, line.shape, line.memory) and self.fleet.scope(line.shape) & node.bit != 0

    def hosts_for(self, line: Line, now: float, known: Node | None = None) -> list[Node]:
        """The best host for a task, or all of a gang's, or none. It is `known` to fit on that host."""
        fleet, shape = self.fleet, line.shape
        wanted = shape.gang or 1
        if wanted > 1:
            hosts = fleet.scope(shape)
        elif line.unseen:
            hosts = fleet.scope(shape) & (line.unseen | fleet.opened)
        else:
            hosts = fleet.scope(shape) & fleet.opened
        if known is not None:
            if wanted == 1 and hosts == known.bit:
                return [known]
            hosts |= known.bit  # what its claims allow may have changed since the line was tried on it
        hosts = hosts and candidates(fleet.free, hosts, shape, line.memory)
        chosen: list[Node] = []
        while hosts and (wanted == 1 or len(chosen) + hosts.bit_count() >= wanted):
            best = weighers.best(hosts, line, self._scene)
            for node in fleet.each(best):
                if node is known or self.may_start(line, node, now):
                    chosen.append(node)
                    if len(chosen) == wanted:
                        return chosen
                elif line.unseen and not fleet.opened & node.bit:
                    line.unseen &= ~node.bit
            hosts ^= best
        return []

    def first_on(self, node: Node, now: float, ahead_of: Line | None = None) -> Line | None:
        """The first line in the queue that may start on the host now."""
        if not node.room.millicpus:
            return None
        gap = _Opening(self, node, now, node.room)
        for account in self._shares.waiting:
            last = ahead_of is not None and account is ahead_of.account
            best, before = None, ahead_of.rank if ahead_of and last else LAST
            for anchor in node.anchors:
                if (sieve := account.sieves.get(anchor)) is not None:
                    found = (
                        self._around_claims(sieve, gap, before) if node.claims else sieve.first(gap, before)
                    )
                    if found:
                        best, before = found, found.rank
            if best or last:
                return best
        return None

    def _around_claims(self, sieve: Sieve, gap: "_Opening", before: int) -> Line | None:
        """As `sieve.first`, without trying one by one all the lines that a claim keeps out."""
        node, now = gap.node, gap.now
        top = sieve.first(_Unclaimed(self, node, now, node.room), before)
        if top is None or gap.takes(top):
            return top
        # A claim that `top` may not pass stops those behind it too, unless they are small, short or senior.
        claims = [claim for claim in node.claims if not self.reservations.passes(top, claim.line, now)]
        spare = node.room
        for claim in claims:
            spare = spare.common(self.reservations.plan(claim, now).spare)
        best = sieve.first(_Opening(self, node, now, spare), before) if spare.millicpus else None
        if sieve.has_time_limits:
            window = max([self.reservations.start(claim, now) for claim in claims], default=inf) - now
            short = _Opening(self, node, now, node.room, window + 1e-6)
            best = sieve.first(short, best.rank if best else before) or best
        for line in sieve.reserved:
            if line.rank < (best.rank if best else before) and gap.takes(line):
                best = line
        return best

    def overtaken(self, line: Line, node: Node, now: float) -> Line | None:
        """The first line ahead of this one that would be put off by its start, and has a reason to object."""
        gap = None
        for account in self._shares.waiting:
            last = account is line.account
            best, before = None, line.rank if last else LAST
            for anchor in node.anchors:
                if (sieve := account.sieves.get(anchor)) is not None and sieve.rank < before:
                    gap = gap or _Contest(self, node, now, _contested(line, node), line=line)
                    if found := sieve.first(gap, min(before, self.reservations.cutoff(sieve))):
                        best, before = found, found.rank
            if best or last:
                return best
        return None


def _contested(line: Line, node: Node) -> Room:
    """The whole of everything that the line would take from, and what is free of the rest."""
    room, capacity, terms = node.room, node.capacity, line.shape.terms
    resources = room.resources
    if terms.resources:
        resources = resources | {name: capacity.resources[name] for name, count in terms.resources if count}
    memory, gpus = (capacity if line.memory else room).memory, (capacity if terms.gpus else room).gpus
    return Room(room.offer, room.layout, capacity.cpus, capacity.shares, memory, gpus, resources)


@dataclass(slots=True)
class _Opening:
    """A gap that takes the lines which may start on a host now."""

    matcher: Matcher
    node: Node
    now: float
    room: Room
    seconds: float = inf
    line: Line | None = None
    millicpus: int = 0
    memory: int = 0

    def __post_init__(self) -> None:
        self.millicpus, self.memory = self.room.millicpus, max(self.room.memory, 0)

    def admits(self, shape: Shape, memory: int) -> bool:
        fleet = self.matcher.fleet
        if not (fits(self.room, shape, memory) and fleet.scope(shape) & self.node.bit):
            return False
        return shape.gang < 2 or self._hosts(shape, memory).bit_count() >= shape.gang

    def _hosts(self, shape: Shape, memory: int) -> int:
        fleet = self.matcher.fleet
        return candidates(fleet.free, fleet.scope(shape), shape, memory)

    def takes(self, line: Line) -> bool:
        if not self.matcher.may_start(line, self.node, self.now):
            return False
        return line.shape.gang < 2 or bool(self.matcher.hosts_for(line, self.now))


class _Unclaimed(_Opening):
    """Takes the lines that could start if nothing were reserved."""

    __slots__ = ()

    def takes(self, line: Line) -> bool:
        return self.admits(line.shape, line.memory)


class _Contest(_Opening):
    """Takes the lines that could start on the host if its tasks ended, and that object to `line`."""

    __slots__ = ()

    def _hosts(self, shape: Shape, memory: int) -> int:
        return self.matcher.fleet.able(shape, memory)

    def takes(self, line: Line) -> bool:
        return (
            self.line is not None
            and self.matcher.reservations.objects(line, self.line, self.node, self.now)
            and self.admits(line.shape, line.memory)
        )
