"""Fair share: whoever holds least, and has used least of late, goes first."""

from bisect import insort
from dataclasses import dataclass
from operator import attrgetter

from ...protocol.job import Allocation
from ...protocol.node import Offer
from .shape import CPU

HALF_LIFE_S = 300.0
PATIENCE_S = 60.0  # until a job is overdue, if its user's turns go to jobs behind it
_FORGOTTEN = 1e-3  # millicpus
STANDING = attrgetter("standing")


@dataclass(slots=True, eq=False)
class Account:
    user: str
    held: int = 0  # millicpus
    recent: float = 0.0  # a moving average of `held`
    updated: float = 0.0
    standing: float = 0.0  # their sum. The lowest goes first
    lines: int = 0
    served_rank: int | None = None  # the furthest back in its queue that a job was lately started from
    served_at: float = 0.0
    reservations: int = 0
    last_reserved: int = 0  # no line with a reservation has a later rank
    seniority: int = 0  # of its reservations, against other users'. The lowest goes first

    def served(self, rank: int, now: float) -> None:
        if self.served_rank is None or rank >= self.served_rank or now > self.served_at + PATIENCE_S:
            self.served_rank, self.served_at = rank, now

    def advance(self, now: float, change: int = 0) -> None:
        if now > self.updated:
            self.recent = self.held + (self.recent - self.held) * 0.5 ** ((now - self.updated) / HALF_LIFE_S)
        self.updated = now
        self.held += change
        self.standing = self.held + self.recent


def charge(allocation: Allocation, offer: Offer | None) -> int:
    """Its CPUs, or as many as match its part of the host's memory or GPUs, if that is more."""
    millicpus = len(allocation.cpus) * allocation.share
    if offer is not None:
        whole = CPU * len(offer.cpus)
        if offer.memory and (part := whole * allocation.memory // offer.memory) > millicpus:
            millicpus = part
        if offer.gpus and (part := whole * len(allocation.gpus) // len(offer.gpus)) > millicpus:
            millicpus = part
    return millicpus


class Shares:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.waiting: list[Account] = []  # those with waiting jobs, in their turn

    def account(self, user: str) -> Account:
        account = self.accounts.get(user)
        if account is None:
            account = self.accounts[user] = Account(user)
        return account

    def join(self, account: Account) -> None:
        insort(self.waiting, account, key=STANDING)

    def leave(self, account: Account) -> None:
        self.waiting.remove(account)

    def change(self, user: str, millicpus: int, now: float) -> None:
        account = self.accounts.get(user) or self.account(user)
        account.advance(now, millicpus)
        if account.lines:
            self.waiting.remove(account)
            insort(self.waiting, account, key=STANDING)

    def advance(self, now: float) -> None:
        """Let everybody's past use fade, and forget those who have gone."""
        for account in list(self.accounts.values()):
            account.advance(now)
            if now > account.served_at + HALF_LIFE_S:
                account.served_rank = None
            if account.standing < _FORGOTTEN and not account.lines:
                del self.accounts[account.user]
        self.waiting.sort(key=STANDING)
