"""What a cluster keeps in etcd, and how a node tells that etcd has lost some of it."""

from msgspec import Struct

from ..records import Entry, epoch_of

PAST_TERMS = 64


class Tip(Struct, frozen=True, array_like=True):
    """The end of the log."""

    term: int
    token: int  # random for each term, since a rewound etcd would hand out the same terms again
    index: int
    written: int  # about how many bytes of log have ever been stored


class Batch(Struct, frozen=True, array_like=True):
    first: int
    written: int  # as in the tip that came with it
    entries: list[Entry]


class Snapshot(Struct, frozen=True, array_like=True):
    name: str  # later ones sort later
    index: int
    chunks: int
    size: int  # as stored
    written: int  # the tip's, when it was taken


class Head(Struct, frozen=True):
    cluster_id: str
    voters: tuple[str, ...]
    snapshot: Snapshot | None = None
    past: tuple[Tip, ...] = ()  # where the latest terms of this epoch ended
    rewound: bool = False  # a node has noticed, and stops the others


def descends(seen: Tip, head: Head, tip: Tip) -> bool:
    """Whether this history contains what a node has seen, or has replaced it by a recovery."""
    if epoch_of(seen.term) != epoch_of(tip.term):
        return seen.term < tip.term
    ends = (*head.past, tip)
    for end in ends:
        if end.term == seen.term:
            return end.token == seen.token and seen.index <= end.index
    return seen.term < ends[0].term
