"""Keeps small jobs from starving a large one that is ahead of them.

Nothing is held until a job is about to be overtaken on a host that could run it. It then claims that host,
and others get there only what it will not need, or what they will have handed back in time.
"""

from dataclasses import dataclass, field
from math import ceil, inf
from typing import TypeVar

from .fleet import Fleet, Node
from .hostsets import Column, RoomIndex
from .line import LAST, Line
from .plans import Plan, Step, plan, steps
from .room import Room
from .room_filters import candidates
from .shape import Shape
from .shares import STANDING, Account
from .sieve import RANK, STALE, Sieve

GRACE_S = 5.0  # how long a job's equals may overtake it before it claims a host
CLEAR_LEAD = 2.0  # a user whose standing is this many times lower than another's is no equal
REVIEW_S = 2.0  # how often claims are looked at again, since guesses and standings drift
REVIEWS_PER_S = 20  # hosts; with more claimed than this rate covers, the reviews come further apart
LINES_PER_SIEVE = 2
HOSTS_PER_LINE = 16  # unless it is a gang

_T = TypeVar("_T")


@dataclass(slots=True, eq=False)
class Reservation:
    line: Line
    since: float
    hosts_wanted: int
    rank: int  # the line's, when its hosts were last offered to others
    claims: dict[Node, "Claim"] = field(default_factory=dict[Node, "Claim"])
    hosts: int = 0  # those of the claims
    compare_at: float = -inf  # when it next asks whether another host would serve it better
    start: float | None = None  # a gang's: the latest of its hosts'


@dataclass(slots=True, eq=False)
class Claim:
    line: Line
    reservation: Reservation
    node: Node
    backfill: set[int] = field(default_factory=set[int])  # the running grants that worked around it
    plan: Plan | None = None


def leads(account: Account, other: Account) -> bool:
    return account.standing * CLEAR_LEAD < other.standing


def reach(account: Account, blocked: Line) -> int:
    """A user's lines of a rank under this may take what `blocked` has claimed."""
    if account is blocked.account:
        return blocked.rank + 1
    return LAST if leads(account, blocked.account) and not blocked.overdue else -LAST


def _senior(line: Line, other: Account) -> bool:
    """There is one order among all who hold claims, so that no two of them wait for each other."""
    return bool(line.reservation and line.reservation.claims) and line.account.seniority < other.seniority


def passes(line: Line, blocked: Line, node: Node) -> bool:
    if line.rank < reach(line.account, blocked):
        return True
    own = line.reservation
    return own is not None and (line.shape.gang > 1 or node in own.claims) and _senior(line, blocked.account)


def shuns_claims(line: Line) -> bool:
    """Trying a gang on claimed hosts is costly, so only those near the head of the queue are."""
    return line.shape.gang > 1 and line.reservation is None


class _Unreserved:
    """A gap that takes any line without a reservation."""

    millicpus, memory, seconds, kinds = LAST, LAST, inf, -1

    def admits(self, shape: Shape, memory: int) -> bool:
        return True

    def takes(self, line: Line) -> bool:
        return line.reservation is None


class Reservations:
    def __init__(self, fleet: Fleet) -> None:
        self.claimed = 0  # hosts
        self.review_at = -inf
        self.changes = 0  # goes up whenever who may start where could have changed
        self.gangs: dict[Account, list[Line]] = {}  # those with a reservation
        self.least_gang = LAST  # the fewest millicpus that any of those needs on a host
        self._fleet = fleet
        self._claiming: dict[Account, list[Reservation]] = {}
        self._turns = 0
        self._spare = RoomIndex()  # of each claimed host: what anybody may use
        self._window = Column()  # and for how many seconds at most there is more
        self._windows: dict[int, int] = {}
        self._unindexed: dict[int, Node] = {}

    def obstacles(self, line: Line, node: Node) -> tuple[Claim, ...]:
        return tuple([claim for claim in node.claims if not passes(line, claim.line, node)])

    def room_for(self, line: Line, node: Node, now: float) -> Room:
        if not node.claims:
            return node.room
        for until, room in self.steps(node, self.obstacles(line, node), now):
            if now + line.seconds <= until:
                return room
        raise RuntimeError("the last step has no time limit")

    def steps(self, node: Node, claims: tuple[Claim, ...], now: float) -> list[Step]:
        found = node.steps.get(claims)
        if found is None:
            plans = [(self._start(claim, now), self._plan(claim, now).spare) for claim in claims]
            found = node.steps[claims] = steps(node.room, plans)
        return found

    def _plan(self, claim: Claim, now: float) -> Plan:
        if claim.plan is None:
            claim.plan = plan(claim.node, claim.line.shape, claim.line.memory, claim.backfill, now)
        return claim.plan

    def _start(self, claim: Claim, now: float) -> float:
        if not claim.line.shape.gang:
            return self._plan(claim, now).start
        reservation = claim.reservation
        if reservation.start is None:
            reservation.start = max(self._plan(each, now).start for each in reservation.claims.values())
        return reservation.start

    def accessible(self, hosts: int, line: Line, now: float) -> int:
        """`hosts`, less claimed ones where the line is sure to get too little."""
        closed = hosts & self.claimed
        if not closed or shuns_claims(line):
            return hosts ^ closed
        own, passed = line.account, 0
        if line.rank <= own.last_reserved:
            for reservation in self._claiming.get(own, ()):
                if line.rank <= reservation.line.rank:
                    passed |= reservation.hosts
        if line.reservation or leads(own, max(self._claiming, key=STANDING)):
            for account, reservations in self._claiming.items():
                if account is not own and (leads(own, account) or _senior(line, account)):
                    for reservation in reservations:
                        passed |= reservation.hosts
        if closed := closed ^ (closed & passed):
            self._index(now)
            closed ^= candidates(self._spare, closed, line.shape, line.memory)
            if line.seconds < inf:
                closed ^= self._window.at_least(closed, int(line.seconds))
        return hosts ^ closed

    def _index(self, now: float) -> None:
        while self._unindexed:
            slot, node = self._unindexed.popitem()
            spare, window = None, 0
            if node.claims and node.room.millicpus:
                *_, (start, _), (_, spare) = self.steps(node, tuple(node.claims), now)
                window = max(ceil(start - now), 0)
            self._spare.enter(slot, node.bit, spare)
            self._window.change(node.bit, self._windows.get(slot, 0), window)
            self._windows[slot] = window

    def draining_for(self, node: Node, now: float) -> list[Line]:
        return [claim.line for claim in node.claims if self._plan(claim, now).draining]

    def cutoff(self, sieve: Sieve) -> int:
        """Lines of this rank or later get no reservation, as enough of those before them have one."""
        if sieve.cutoff == STALE:
            sieve.cutoff = (
                LAST if len(sieve.reserved) < LINES_PER_SIEVE else max(map(RANK, sieve.reserved)) + 1
            )
            newcomer = sieve.first(_Unreserved(), sieve.cutoff)
            sieve.newcomer = newcomer.rank if newcomer else LAST
        return sieve.cutoff

    def may_object(self, sieve: Sieve, before: int, line: Line, node: Node, now: float) -> bool:
        """False if no line of a rank under `before` objects. Mostly only those with a reservation could."""
        if sieve.cutoff == STALE:
            self.cutoff(sieve)
        if sieve.newcomer < before:
            return True
        for blocked in sieve.reserved:
            if (
                blocked.shape.least_millicpus <= node.capacity.millicpus
                and blocked.rank < before
                and self.objects(blocked, line, node, now)
            ):
                return True
        return False

    def objects(self, blocked: Line, line: Line, node: Node, now: float) -> bool:
        """Whether `protect` has anything to do when `line` overtakes `blocked` on this host."""
        reservation = blocked.reservation
        if reservation is None:
            return True
        if now < reservation.compare_at and len(reservation.claims) >= reservation.hosts_wanted:
            return False
        return node not in reservation.claims and not self._tolerates(reservation, line, node, now)

    def _tolerates(self, reservation: Reservation, line: Line, node: Node, now: float) -> bool:
        blocked = reservation.line
        if now < reservation.since + GRACE_S:
            if line.account is blocked.account:
                return line.priority == blocked.priority
            if not leads(blocked.account, line.account) and not blocked.overdue:
                return True
        return passes(line, blocked, node)

    def protect(self, blocked: Line, line: Line, node: Node, now: float) -> None:
        """`line` is about to overtake `blocked` on this host."""
        reservation = blocked.reservation or self._reserve(blocked, now)
        if self._tolerates(reservation, line, node, now):
            return
        claim = Claim(blocked, reservation, node)
        if len(reservation.claims) >= reservation.hosts_wanted:
            # It has hosts enough, but this one may be ready sooner. Each of them is compared in turn.
            reservation.compare_at = now + REVIEW_S
            rival = reservation.claims.pop(next(iter(reservation.claims)))
            reservation.claims[rival.node] = rival
            if self._readiness(claim, now) >= self._readiness(rival, now):
                return
            self._release(rival)
        if not reservation.claims:
            self._claiming.setdefault(blocked.account, []).append(reservation)
        reservation.claims[node] = claim
        reservation.hosts |= node.bit
        reservation.start = None
        node.claims.append(claim)
        self.claimed |= node.bit
        self._reopen(node)

    def _readiness(self, claim: Claim, now: float) -> tuple[int, float]:
        """A host is ready later for every other job that has claimed it."""
        return sum(each is not claim for each in claim.node.claims), self._plan(claim, now).start

    def enrol(self, gang: Line, now: float) -> None:
        """A gang near the head of the queue has its reservation from the start."""
        if gang.reservation is None and any(gang.rank < self.cutoff(sieve) for sieve, _ in gang.entries):
            self._reserve(gang, now)

    def _reserve(self, line: Line, now: float) -> Reservation:
        reservation = line.reservation = Reservation(line, now, _hosts_wanted(line), line.rank)
        if not line.account.reservations:
            self._take_turn(line.account)
        line.account.reservations += 1
        line.account.last_reserved = max(line.account.last_reserved, line.rank)
        if line.shape.gang > 1:
            self.gangs.setdefault(line.account, []).append(line)
            self._measure_gangs()
        for sieve, _ in line.entries:
            if len(sieve.reserved) >= LINES_PER_SIEVE:
                last = max(sieve.reserved, key=RANK)
                if last.rank > line.rank:
                    self.drop(last)
            sieve.reserved.append(line)
            sieve.cutoff = STALE
        return reservation

    def _measure_gangs(self) -> None:
        sizes = [line.shape.least_millicpus for lines in self.gangs.values() for line in lines]
        self.least_gang = min(sizes, default=LAST)

    def _take_turn(self, account: Account) -> None:
        self._turns += 1
        account.seniority = self._turns

    def _release(self, claim: Claim) -> None:
        reservation, node = claim.reservation, claim.node
        del reservation.claims[node]
        reservation.hosts ^= node.bit
        reservation.start = None
        if not reservation.claims:
            _unlist(self._claiming, claim.line.account, reservation)
        node.claims.remove(claim)
        if not node.claims:
            self.claimed ^= node.bit
        self._reopen(node)

    def _reopen(self, node: Node) -> None:
        self.changes += 1
        node.steps.clear()
        self._unindexed[node.slot] = node
        self._fleet.opened |= node.bit

    def drop(self, line: Line) -> None:
        if (reservation := line.reservation) is None:
            return
        for claim in list(reservation.claims.values()):
            self._release(claim)
        for sieve, _ in line.entries:
            sieve.reserved.remove(line)
            sieve.cutoff = STALE
        if line.shape.gang > 1:
            _unlist(self.gangs, line.account, line)
            self._measure_gangs()
        line.account.reservations -= 1
        line.reservation = None
        self.changes += 1

    def started(self, line: Line, node: Node, grant: int) -> None:
        """A task of the line has been booked. Other users' reservations now come before this user's next."""
        for claim in node.claims:
            if not passes(line, claim.line, node):
                claim.backfill.add(grant)
        if (reservation := line.reservation) is None or not reservation.claims:
            return
        if all(line.rank <= each.line.rank for each in self._claiming[line.account]):
            self._take_turn(line.account)
        for claim in list(reservation.claims.values()):
            if line.shape.gang or claim.node is node:
                self._release(claim)

    def trim(self, line: Line) -> None:
        """The line may have fewer tasks than before, or have fallen behind those that it kept out."""
        if (reservation := line.reservation) is not None:
            reservation.hosts_wanted = _hosts_wanted(line)
            while len(reservation.claims) > reservation.hosts_wanted:
                self._release(next(reversed(reservation.claims.values())))
            if line.rank != reservation.rank:
                reservation.rank = line.rank
                line.account.last_reserved = max(line.account.last_reserved, line.rank)
                self._fleet.opened |= reservation.hosts

    def replan(self, node: Node) -> None:
        """The host's bookings have changed."""
        for claim in node.claims:
            claim.plan = None
            if claim.backfill:
                claim.backfill &= node.bookings.keys()
        self._reopen(node)

    def review(self, now: float) -> None:
        self.review_at = now + max(REVIEW_S, self.claimed.bit_count() / REVIEWS_PER_S)
        for node in self._fleet.each(self.claimed):
            self.replan(node)
            for claim in node.claims:
                claim.reservation.start = None

    def clear(self, node: Node) -> None:
        """The host is about to change or go."""
        for claim in list(node.claims):
            self._release(claim)

    def drop_hopeless(self, lines: list[Line]) -> None:
        """One that too few hosts can run now would keep a reservation from the lines behind it."""
        for line in lines:
            if self._fleet.able(line.shape, line.memory).bit_count() < (line.shape.gang or 1):
                self.drop(line)


def _hosts_wanted(line: Line) -> int:
    return line.shape.gang or max(1, min(line.tasks, HOSTS_PER_LINE))


def _unlist(lists: dict[Account, list[_T]], account: Account, item: _T) -> None:
    lists[account].remove(item)
    if not lists[account]:
        del lists[account]
