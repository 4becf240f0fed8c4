"""Keeps small jobs from starving a large one that is ahead of them.

Nothing is reserved until a job is about to be overtaken on a host that could run it. It then claims that
host, and others get there only what it will not need, or what they will have handed back in time.
"""

from dataclasses import dataclass, field
from math import inf

from .fleet import Fleet, Node
from .line import LAST, Line
from .room import Booking, Room
from .room_filters import GPUS, MEMORY, RESOURCES, fits
from .shape import Shape
from .sieve import Sieve

GRACE_S = 5.0  # how long a job's equals may overtake it before its claims begin
CLEAR_LEAD = 2.0  # a user whose standing is this many times lower than another's is no equal
REVIEW_S = 2.0  # how often claims are looked at again, since guesses and standings drift
LEAST_GUESS_S = 60.0
LINES_PER_SIEVE = 4
HOSTS_PER_LINE = 16  # unless it is a gang


@dataclass(frozen=True, slots=True)
class Plan:
    start: float  # when the host is expected to have the room
    spare: Room  # what others may take without putting that off


@dataclass(slots=True, eq=False)
class Claim:
    line: Line
    node: Node
    plan: Plan | None = None


@dataclass(slots=True, eq=False)
class Reservation:
    overtaken_at: float
    rank: int
    claims: dict[Node, Claim] = field(default_factory=dict[Node, Claim])
    compared_at: float = -inf
    start: float | None = None  # a gang's: the latest of its hosts'


def _expected_end(booking: Booking, now: float) -> float:
    if booking.time_limit is not None:
        return max(booking.started + booking.time_limit, now)
    return now + max(now - booking.started, LEAST_GUESS_S)  # what has run long tends to run on


def plan(node: Node, shape: Shape, memory: int, now: float) -> Plan:
    """Let the host's tasks end in their expected order until the blocked one fits."""
    room, later, start = node.room, node.room.copy(), now
    if not fits(later, shape, memory):
        ends = sorted([(_expected_end(each, now), -grant, each) for grant, each in node.bookings.items()])
        for start, _, booking in ends:  # noqa: B007 (the last one is the answer)
            later.give(booking)
            if fits(later, shape, memory):
                break
        else:
            later = node.capacity
    # It holds the scarcest things first, so that no CPU stands idle for a job that lacks its licence.
    spare = room.copy()
    for name, count in shape.terms.resources:
        if count:
            spare.resources[name] = min(room.resources[name], later.resources[name] - count)
    if shape.terms.gpus:
        spare.gpus = room.gpus[: len(later.gpus) - shape.terms.gpus]
    if RESOURCES.passes(room, shape, memory) and GPUS.passes(room, shape, memory):
        spare.memory = min(room.memory, later.memory - memory)
        if MEMORY.passes(room, shape, memory):
            spare.hold_cpus(shape, later)
    return Plan(start, spare)


class Reservations:
    def __init__(self, fleet: Fleet) -> None:
        self.claimed = 0  # hosts
        self._fleet = fleet
        self._lines: dict[Line, Reservation] = {}
        self._turns = 0

    def passes(self, line: Line, blocked: Line, now: float) -> bool:
        """Whether `line` may take what `blocked` has reserved, by its place in the queue."""
        ours, theirs = line.account, blocked.account
        grace = blocked.reservation is None or now < blocked.reservation.overtaken_at + GRACE_S
        if ours is theirs:
            return line.rank <= blocked.rank or (grace and line.priority == blocked.priority)
        if ours.standing * CLEAR_LEAD < theirs.standing:
            return True
        # One order among all who hold claims, so that no two of them wait for each other.
        if line.reservation and line.reservation.claims and ours.seniority < theirs.seniority:
            return True
        return grace and ours.standing <= theirs.standing * CLEAR_LEAD

    def obstacles(self, line: Line, node: Node, now: float) -> list[Claim]:
        """The claims on a host that the line must work around."""
        return [
            claim
            for claim in node.claims
            if not self.passes(line, claim.line, now)
            and (line.seconds == inf or now + line.seconds > self.start(claim, now))
        ]

    def room_for(self, line: Line, node: Node, now: float) -> Room:
        room = node.room
        if node.claims:
            for claim in self.obstacles(line, node, now):
                spare = self.plan(claim, now).spare
                room = spare if room is node.room else room.common(spare)
        return room

    def plan(self, claim: Claim, now: float) -> Plan:
        if claim.plan is None:
            claim.plan = plan(claim.node, claim.line.shape, claim.line.memory, now)
        return claim.plan

    def start(self, claim: Claim, now: float) -> float:
        reservation = claim.line.reservation
        if reservation is None or not claim.line.shape.gang:
            return self.plan(claim, now).start
        if reservation.start is None:
            reservation.start = max(self.plan(each, now).start for each in reservation.claims.values())
        return reservation.start

    def cutoff(self, sieve: Sieve) -> int:
        """Lines of this rank or later get no reservation, as enough of those before them have one."""
        if len(sieve.reserved) < LINES_PER_SIEVE:
            return LAST
        return max([line.rank for line in sieve.reserved]) + 1

    def objects(self, blocked: Line, line: Line, node: Node, now: float) -> bool:
        """Whether `protect` has anything to do when `line` overtakes `blocked` on this host."""
        reservation = blocked.reservation
        if reservation is None:
            return True
        if node in reservation.claims or self.passes(line, blocked, now):
            return False
        return len(reservation.claims) < _hosts_wanted(blocked) or now >= reservation.compared_at + REVIEW_S

    def protect(self, blocked: Line, line: Line, node: Node, now: float) -> None:
        reservation = blocked.reservation or self._reserve(blocked, now)
        if self.passes(line, blocked, now):
            return
        claim = Claim(blocked, node)
        if len(reservation.claims) >= _hosts_wanted(blocked):
            # It has hosts enough, but this one may be ready sooner. Each of them is compared in turn.
            reservation.compared_at = now
            rival = reservation.claims.pop(next(iter(reservation.claims)))
            reservation.claims[rival.node] = rival
            if self._readiness(claim, now) >= self._readiness(rival, now):
                return
            self._release(reservation, rival)
        reservation.claims[node] = claim
        reservation.start = None
        node.claims.append(claim)
        self.claimed |= node.bit

    def _readiness(self, claim: Claim, now: float) -> tuple[int, float]:
        """A host is ready later if the same user's earlier job has claimed it too."""
        line = claim.line
        ahead = [each for each in claim.node.claims if each.line.account is line.account]
        return sum(each.line.rank < line.rank for each in ahead), self.plan(claim, now).start

    def _reserve(self, line: Line, now: float) -> Reservation:
        reservation = line.reservation = self._lines[line] = Reservation(now, line.rank)
        if not line.account.reservations:
            self._take_turn(line)
        line.account.reservations += 1
        for sieve, _ in line.entries:
            if len(sieve.reserved) >= LINES_PER_SIEVE:
                last = max(sieve.reserved, key=lambda each: each.rank)
                if last.rank > line.rank:
                    self.drop(last)
            sieve.reserved.append(line)
        return reservation

    def _take_turn(self, line: Line) -> None:
        self._turns += 1
        line.account.seniority = self._turns

    def _release(self, reservation: Reservation, claim: Claim) -> None:
        node = claim.node
        del reservation.claims[node]
        reservation.start = None
        node.claims.remove(claim)
        if not node.claims:
            self.claimed ^= node.bit
        self._fleet.opened |= node.bit

    def drop(self, line: Line) -> None:
        if (reservation := line.reservation) is None:
            return
        for claim in list(reservation.claims.values()):
            self._release(reservation, claim)
        for sieve, _ in line.entries:
            sieve.reserved.remove(line)
        line.account.reservations -= 1
        line.reservation = None
        del self._lines[line]

    def started(self, line: Line, node: Node) -> None:
        """A task of the line has been booked. Other users' reservations now come before this user's next."""
        if (reservation := line.reservation) is None or not reservation.claims:
            return
        if all(line.rank <= each.rank for sieve, _ in line.entries for each in sieve.reserved):
            self._take_turn(line)
        for claim in list(reservation.claims.values()):
            if line.shape.gang or claim.node is node:
                self._release(reservation, claim)

    def trim(self, line: Line) -> None:
        """The line may have fewer tasks than before, or have fallen behind those that it kept out."""
        if (reservation := line.reservation) is not None:
            while len(reservation.claims) > _hosts_wanted(line):
                self._release(reservation, next(reversed(reservation.claims.values())))
            if line.rank != reservation.rank:
                reservation.rank = line.rank
                self._fleet.opened |= sum(node.bit for node in reservation.claims)

    def replan(self, node: Node) -> None:
        """The host's bookings have changed."""
        for claim in node.claims:
            claim.plan = None
            if claim.line.reservation is not None:
                claim.line.reservation.start = None
        self._fleet.opened |= node.bit

    def review(self) -> None:
        for node in self._fleet.each(self.claimed):
            self.replan(node)

    def clear(self, node: Node) -> None:
        """The host is about to change or go."""
        for claim in list(node.claims):
            if claim.line.reservation is not None:
                self._release(claim.line.reservation, claim)

    def drop_hopeless_gangs(self) -> None:
        for line in [line for line in self._lines if line.shape.gang]:
            if self._fleet.able(line.shape, line.memory).bit_count() < line.shape.gang:
                self.drop(line)


def _hosts_wanted(line: Line) -> int:
    return line.shape.gang or max(1, min(line.tasks, HOSTS_PER_LINE))
