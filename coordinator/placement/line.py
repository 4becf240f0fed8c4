"""Waiting jobs that differ in nothing that placement cares about. They are weighed as one."""

from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

from .hostsets import EVERY
from .model import Demand
from .shape import Shape
from .shares import PATIENCE_S, Account

if TYPE_CHECKING:
    from sortedcontainers import SortedList

    from .reservations import Reservation
    from .sieve import Entry, Sieve

LAST = 1 << 127  # a rank behind every job


def rank_of(priority: int, job: int) -> int:
    """A job's place in its user's queue. The lowest goes first."""
    return (-priority << 64) + job


@dataclass(slots=True, eq=False)
class Line:
    account: Account
    shape: Shape
    memory: int
    priority: int
    seconds: float  # the time limit
    prefer: tuple[tuple[str, int], ...]
    avoid: tuple[str, ...]
    first: int  # job
    rank: int  # of that job
    since: float  # it has waited without a start
    key: object = None
    behind: "SortedList[int] | None" = None  # its other jobs
    tasks: int = 0
    unseen: int = EVERY  # hosts that it has not been tried on. It fits on no other, unless that is opened
    entries: "tuple[tuple[Sieve, Entry], ...]" = ()
    reservation: "Reservation | None" = None

    @classmethod
    def of(cls, demand: Demand, shape: Shape, account: Account) -> "Line":
        needs, seconds = demand.needs, inf if demand.time_limit is None else demand.time_limit
        rank = rank_of(demand.priority, demand.job)
        return cls(
            account,
            shape,
            needs.memory,
            demand.priority,
            seconds,
            needs.prefer,
            demand.avoid,
            demand.job,
            rank,
            demand.since,
        )

    @property
    def overdue(self) -> bool:
        """Its user gets turns, but spends them on later jobs, as this one's hosts always go to others."""
        account = self.account
        if account.served_at < self.since + PATIENCE_S:
            return False
        return account.served_rank is not None and account.served_rank > self.rank
