"""What a voter stores, and what voters say to each other."""

from enum import IntEnum

from msgspec import Struct

EPOCH_SHIFT = 32
_EPOCH_ZERO_S = 1_735_689_600  # the start of 2025; 31 bits of seconds then last until 2093


def epoch_of(term: int) -> int:
    return term >> EPOCH_SHIFT


def recovery_term(now: float, above_term: int) -> int:
    """The first term of a new epoch. The wall clock makes it outrank epochs that a backup never saw."""
    by_clock = min(int(now) - _EPOCH_ZERO_S, 2**31 - 2**20)
    return max(by_clock, epoch_of(above_term) + 1) << EPOCH_SHIFT


class Voter(Struct, frozen=True, array_like=True):
    node: str
    identity: int  # random, and lost with the ledger: a node that forgot its promises cannot vote on them


Voters = tuple[Voter, ...]


class Kind(IntEnum):
    WHOLE = 0  # one of the machine's entries, or the last fragment of one
    FRAGMENT = 1
    OPENING = 2  # a leader's first entry
    VOTERS = 3


class Entry(Struct, frozen=True, array_like=True, gc=False):
    term: int
    kind: Kind
    data: bytes = b""


class Base(Struct, frozen=True, array_like=True):
    """The point where a log begins. Without voters it is blank, and needs a snapshot before any entry."""

    index: int = 0
    term: int = 0
    voters: Voters = ()


class Promise(Struct, frozen=True, array_like=True):
    identity: int
    term: int = 0
    vote: str | None = None


class Record(Struct, frozen=True, array_like=True):
    """One atomic write, which replaces every entry from `first` on. A whole ledger has this shape too."""

    promise: Promise
    base: Base
    first: int
    entries: list[Entry]

    @property
    def last(self) -> int:
        return self.first + len(self.entries) - 1


def blank(identity: int) -> Record:
    return Record(Promise(identity), Base(), 1, [])


def founded(node: str, identity: int, index: int = 0, term: int = 0) -> Record:
    """The ledger of a sole voter whose machine stands at `index`."""
    return Record(Promise(identity, term), Base(index, term, (Voter(node, identity),)), index + 1, [])


class _Message(Struct, frozen=True, array_like=True, gc=False):
    term: int  # the sender's
    identity: int


class Append(_Message, frozen=True, tag=0):
    """Without entries it is a heartbeat or a probe, and is answered without waiting for the disk."""

    previous: int
    previous_term: int
    entries: list[Entry]
    commit: int
    sent_at: float
    timeout: float  # how much silence the leader asks to be forgiven
    round_trip: float


class Canvass(_Message, frozen=True, tag=1):
    """Asks for a vote. A trial (a pre-vote) asks whether one would be given in the next term."""

    trial: bool
    last: int
    last_term: int


class Ack(_Message, frozen=True, tag=2):
    agreed: int  # the follower's log equals the leader's up to here
    durable: int  # and is synced up to here
    echo: float | None  # a heartbeat's `sent_at`


class Mismatch(_Message, frozen=True, tag=3):
    previous: int
    hint: int  # where the logs may agree, or -1 from a blank one


class Ballot(_Message, frozen=True, tag=4):
    trial: bool


class Refusal(_Message, frozen=True, tag=5):
    """Carries only the sender's term."""


Request = Append | Canvass
Message = Append | Canvass | Ack | Mismatch | Ballot | Refusal
