"""The leader's view of who waits and what is free. It is rebuilt after an election, and does no I/O.

A decision starts from whatever changed. A host that gained room looks for the first line that fits it, and a
new line looks for its best host. Before a task is placed, that host is offered to the lines ahead of it.
So neither the hosts nor the blocked jobs are ever gone through one by one.
"""

from itertools import chain, islice
from math import inf

from msgspec import Struct

from ...protocol.job import Allocation
from ...protocol.views import Explanation
from . import explain
from .fleet import Fleet, Node, same_terms
from .hostsets import Targets
from .line import Line
from .matcher import Matcher
from .model import Demand, Host, Placement
from .preferences import Preferences, holds_out, until
from .queue import Queue
from .reservations import Reservations
from .room import Booking
from .shape import Shapes
from .shares import Account, Shares, charge

__all__ = ["Demand", "Host", "Placement", "Scheduler", "Targets"]

_WIDENED_PER_STEP = 500


class _Decision(Struct):
    job: int
    rank: int
    line: Line
    nodes: set[Node]


class Scheduler:
    def __init__(self) -> None:
        self._fleet = Fleet()
        self._shares = Shares()
        self._shapes = Shapes()
        self._queue = Queue(self._fleet, self._shares)
        self._reservations = Reservations(self._fleet)
        self._preferences = Preferences(self._fleet, self._shapes)
        self._matcher = Matcher(self._fleet, self._shares, self._queue, self._reservations)
        self._bookings: dict[int, Booking] = {}
        self._decided: _Decision | None = None  # the last answer of `next`
        self._now = -inf

    def set_host(self, host: Host) -> None:
        """Add or update a host. Its bookings survive a changed offer."""
        node = self._fleet.nodes.get(host.info.id)
        if node is not None and same_terms(node.host, host):
            self._fleet.set(host)
            return
        names = [host.info.name]
        reserved: list[Line] = []
        if node is not None:
            names.append(node.host.info.name)
            reserved = self._queue.reserved(node)
            self._reservations.clear(node)
        self._fleet.set(host)
        self._hosts_changed(names, reserved)

    def remove_host(self, node: str) -> None:
        """Its bookings count until they are released, and apply again if it returns."""
        if (gone := self._fleet.nodes.get(node)) is not None:
            self._reservations.clear(gone)
            self._fleet.remove(gone)
            self._hosts_changed([gone.host.info.name], self._queue.reserved(gone))

    def _hosts_changed(self, names: list[str], reserved: list[Line]) -> None:
        self._reservations.drop_hopeless(reserved)
        for name in dict.fromkeys(names):
            for demand in self._preferences.preferring(name):
                self._file(demand)

    def want(self, demand: Demand) -> None:
        """The job has at least one task to start. Adds it, or updates it."""
        old = self._queue.jobs.get(demand.job)
        if old is None or old[0] != demand:
            self._file(demand)

    def _file(self, demand: Demand) -> None:
        watched = holds_out(demand, self._now)
        shape = self._preferences.shape(demand, self._now) if watched else self._shapes.of(demand)
        if (old := self._queue.jobs.get(demand.job)) is not None:
            self._preferences.forget(demand.job)
            if old[1] is not self._queue.line_for(demand, shape):
                self.withdraw(demand.job)
        line = self._queue.add(demand, shape)
        if line.reservation:
            self._reservations.trim(line)
        elif demand.gang > 1 and self._fleet.able(shape, line.memory).bit_count() >= demand.gang:
            self._reservations.enrol(line, self._now)
        if watched:
            self._preferences.watch(demand)

    def withdraw(self, job: int) -> None:
        """The job has no task to start now. An unknown job is no error."""
        if (waiting := self._queue.jobs.get(job)) is None:
            return
        line = waiting[1]
        if line.prefer:
            self._preferences.forget(job)
        if line.reservation and not line.behind:
            self._reservations.drop(line)
        self._queue.remove(job)
        if line.reservation:
            self._reservations.trim(line)

    def next(self, now: float) -> Placement | None:
        """The next decision. It books nothing: before calling again, book it, and withdraw a job that has no
        more tasks to start."""
        self._now = now
        if now >= self._reservations.review_at or now >= self._preferences.deadline:
            self._catch_up(now)
        fleet, untried = self._fleet, self._queue.untried
        if untried and len(untried) > len(fleet.nodes):  # then asking each host is the shorter way
            for line in untried:
                line.unseen = 0
            untried.clear()
            fleet.opened = fleet.every()
        if not self._queue.jobs:
            fleet.opened = 0
        matcher = self._matcher
        while True:
            if fleet.opened:
                fleet.opened &= fleet.free.roomy
            if fleet.opened:
                node = matcher.next_opened()
                if (line := matcher.first_on(node, now)) is None:
                    fleet.opened ^= node.bit
                elif placement := self._settle(line, node, now):
                    return placement
            elif not untried:
                return None
            elif placement := self._settle(next(iter(untried)), None, now):
                return placement

    def _catch_up(self, now: float) -> None:
        for _ in range(_WIDENED_PER_STEP):
            if now < self._preferences.deadline:
                break
            self._file(self._preferences.first_due())
        if now >= self._reservations.review_at:
            self._shares.advance(now)
            self._reservations.review(now)

    def _settle(self, line: Line, first_on: Node | None, now: float) -> Placement | None:
        """Place this line, or one ahead of it that wants the same host. It is known to be the first line for
        `first_on`. None means that it was blocked or that something was reserved, so the search goes on."""
        matcher = self._matcher
        nodes = matcher.hosts_for(line, now, first_on)
        if not nodes:
            line.unseen = 0
            self._queue.untried.pop(line, None)
            return None
        position = 0
        while position < len(nodes):
            node = nodes[position]
            if node is not first_on and (ahead := matcher.first_on(node, now, line)):
                line, first_on, nodes, position = ahead, node, matcher.hosts_for(ahead, now, node), 0
            elif (ahead := matcher.overtaken(line, node, now)) and (free := matcher.hosts_for(ahead, now)):
                line, first_on, nodes, position = ahead, None, free, 0
            elif blocked := ahead or matcher.neglected(line, node, now):
                changes = self._reservations.changes
                self._reservations.protect(blocked, line, node, now)
                if self._reservations.changes != changes:
                    return None
            else:
                position += 1
        self._decided = _Decision(line.first, line.rank, line, set(nodes))
        slots: list[tuple[str, Allocation]] = []
        for node in nodes:
            room = self._reservations.room_for(line, node, now)
            slots.append((node.host.info.id, room.allocate(line.shape, line.memory)))
        return Placement(line.first, tuple(slots))

    def book(
        self,
        grant: int,
        node: str,
        user: str,
        allocation: Allocation,
        now: float,
        time_limit: float | None = None,
    ) -> None:
        """Record a grant, new or found after an election. `now` is its start, and `time_limit` is for all
        of it."""
        if grant in self._bookings:
            self.release(grant, now)
        booking = self._bookings[grant] = Booking(node, user, allocation, now, time_limit)
        booked = self._fleet.book(grant, booking)
        booking.charge = charge(allocation, booked.room.offer if booked else None)
        self._shares.change(user, booking.charge, now)
        if booked is not None:
            if (decided := self._decided) and booked in decided.nodes:
                line = decided.line
                if booked.claims or line.reservation:
                    self._reservations.started(line, booked, grant)
                line.since = now
                line.account.served(decided.rank, now)
            if booked.claims:
                self._reservations.replan(booked)

    def release(self, grant: int, now: float) -> None:
        """An unknown grant is no error."""
        if (booking := self._bookings.pop(grant, None)) is None:
            return
        self._shares.change(booking.user, -booking.charge, now)
        if (node := self._fleet.release(grant, booking)) and node.claims:
            self._reservations.replan(node)

    def alike(self, job: int, node: str, limit: int) -> list[int]:
        """The next waiting jobs after `job` that could take its place on that node, in order."""
        line, host = self._line_of(job), self._fleet.nodes.get(node)
        if line is None or host is None or line.shape.gang or not self._fleet.scope(line.shape) & host.bit:
            return []
        first = [line.first] if line.first > job and line.entries else []
        return list(islice(chain(first, line.behind.irange(job + 1) if line.behind else ()), max(limit, 0)))

    def waiting_alike(self, job: int) -> int:
        """How many such jobs wait, `job` included."""
        line = self._line_of(job)
        return len(line.behind or ()) + 1 if line and line.entries else 0

    def _line_of(self, job: int) -> Line | None:
        if waiting := self._queue.jobs.get(job):
            return waiting[1]
        return self._decided.line if self._decided and self._decided.job == job else None

    def slots(self, demand: Demand) -> int:
        """Roughly how many such tasks the usable hosts could hold at once when empty."""
        return self._fleet.slots(self._shapes.of(demand), demand.needs.memory)

    def deadline(self) -> float | None:
        """When `next` may answer differently by time alone."""
        deadline = min(
            self._preferences.deadline, self._reservations.review_at if self._reservations.claimed else inf
        )
        return None if deadline == inf else deadline

    def eligible(self, demand: Demand) -> list[str]:
        """The admitted nodes that could ever run one such task, whatever their present use and health."""
        hosts = self._fleet.eligible(self._shapes.of(demand), demand.needs.memory)
        return [node.host.info.id for node in self._fleet.each(hosts)]

    def impossible(self, demand: Demand) -> Explanation | None:
        """Why the admitted nodes could never run the job, or None if they could."""
        shape, memory, wanted = self._shapes.of(demand), demand.needs.memory, demand.gang or 1
        if self._fleet.able(shape, memory).bit_count() >= wanted:  # mostly cached, unlike `eligible`
            return None
        eligible = self._fleet.eligible(shape, memory).bit_count()
        return None if eligible >= wanted else explain.impossible(self._fleet, shape, memory, eligible)

    def why(self, demand: Demand, now: float) -> Explanation:
        """What keeps the job off each node, by the filters that `next` uses."""
        shape = self._preferences.shape(demand, now)
        line = self._queue.line_for(demand, shape)
        if line is None:
            line = Line.of(demand, shape, self._shares.accounts.get(demand.user) or Account(demand.user))
        return explain.why(self._matcher, line, until(demand) - now, now)
