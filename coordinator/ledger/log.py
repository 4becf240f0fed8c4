"""The entries since the last compaction, in memory, and how much of them is on disk."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import cast

import msgspec

from .records import Base, Entry, Kind, Promise, Record, Voters

ENTRY_OVERHEAD_BYTES = 256  # so that a bound on bytes also bounds the number of tiny entries
_decode_voters = msgspec.msgpack.Decoder(Voters).decode


class Log:
    def __init__(self, saved: Record) -> None:
        self.reset(saved.base)
        for entry in saved.entries:
            self.append(entry)
        self.durable = self.last

    def reset(self, base: Base) -> None:
        self.base = base
        self.last = base.index
        self.durable = 0
        self._saving = 0  # where `durable` will stand when the write under way ends
        self._entries: list[Entry] = []
        self._sizes = [0]  # running totals, the first for the base
        self._changes = [(base.index, base.voters)]

    @property
    def blank(self) -> bool:
        return not self.base.voters

    @property
    def voters(self) -> Voters:
        """The latest set, which counts from the moment that it is appended."""
        return self._changes[-1][1]

    @property
    def voters_index(self) -> int:
        return self._changes[-1][0]

    def voters_at(self, index: int) -> Voters:
        for changed, voters in reversed(self._changes):
            if changed <= index:
                return voters
        return self.base.voters

    def entry(self, index: int) -> Entry:
        if index <= self.base.index:
            raise IndexError(f"entry {index} has been compacted")
        return self._entries[index - self.base.index - 1]

    def term_at(self, index: int) -> int:
        return self.base.term if index == self.base.index else self.entry(index).term

    def holds(self, index: int, term: int) -> bool:
        return self.base.index <= index <= self.last and self.term_at(index) == term

    def base_at(self, index: int) -> Base:
        return Base(index, self.term_at(index), self.voters_at(index))

    def size(self, after: int, upto: int) -> int:
        offset = self.base.index
        return self._sizes[max(upto - offset, 0)] - self._sizes[max(after - offset, 0)]

    def read(self, after: int, limit_bytes: int) -> list[Entry]:
        """The next entries that fit the limit, and one even if it does not."""
        start = after - self.base.index
        end = bisect_right(self._sizes, self._sizes[start] + limit_bytes, start) - 1
        return self._entries[start : max(end, start + 1)]

    def append(self, entry: Entry) -> None:
        self._entries.append(entry)
        self._sizes.append(self._sizes[-1] + len(entry.data) + ENTRY_OVERHEAD_BYTES)
        self.last += 1
        if entry.kind is Kind.VOTERS:
            self._changes.append((self.last, _decode_voters(entry.data)))

    def truncate(self, last: int) -> None:
        keep = last - self.base.index
        del self._entries[keep:], self._sizes[keep + 1 :]
        self._changes = [change for change in self._changes if change[0] <= last]
        self.last = last
        self.durable = min(self.durable, last)
        self._saving = min(self._saving, last)

    def compact(self, upto: int, keep_bytes: int) -> None:
        """Drop entries, but none after `upto`, and none of the newest `keep_bytes`."""
        count = min(upto - self.base.index, bisect_left(self._sizes, self._sizes[-1] - keep_bytes))
        if count > 0:
            self.base = base = self.base_at(self.base.index + count)
            del self._entries[:count], self._sizes[:count]
            self._changes = [(base.index, base.voters), *(c for c in self._changes if c[0] > base.index)]

    def start_saving(self, promise: Promise, limit_bytes: int) -> Record:
        after = max(self.durable, self.base.index)
        record = Record(promise, self.base, after + 1, self.read(after, limit_bytes))
        self._saving = record.last
        return record

    def finish_saving(self) -> None:
        self.durable = self._saving


def split(entry: bytes, size: int) -> Iterator[tuple[Kind, bytes]]:
    last = max(len(entry) - 1, 0) // size * size
    for start in range(0, last, size):
        # A view encodes as bytes do. Copying a huge entry would stall the loop.
        yield Kind.FRAGMENT, cast(bytes, memoryview(entry)[start : start + size])
    yield Kind.WHOLE, entry[last:]


class Joiner:
    """Puts the machine's entries together from their fragments."""

    def __init__(self) -> None:
        self._fragments: list[bytes] = []

    def feed(self, entry: Entry) -> bytes | None:
        if entry.kind is Kind.FRAGMENT:
            self._fragments.append(entry.data)
            return None
        # Any other kind follows fragments only where their leader fell before it had sent the rest.
        fragments, self._fragments = self._fragments, []
        return b"".join([*fragments, entry.data]) if entry.kind is Kind.WHOLE else None
