"""A value for each of many positions, stored as runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from msgspec import Struct


class Ranges(Struct, array_like=True, gc=False):
    """Maps the positions below `size` to integers. Neighbouring runs always differ."""

    size: int
    starts: list[int]
    values: list[int]

    def get(self, position: int) -> int:
        return self.values[bisect_right(self.starts, position) - 1]

    def runs(self, start: int, stop: int) -> Iterable[tuple[int, int, int]]:
        """(start, stop, value) of each run, cut to the span. Do not `set` while iterating."""
        if stop - start == 1:  # the usual case, and a generator would triple its cost
            return ((start, stop, self.get(start)),)
        return self._walk(start, stop)

    def _walk(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        at = bisect_right(self.starts, start)
        while start < stop:
            end = min(self.starts[at], stop) if at < len(self.starts) else stop
            yield start, end, self.values[at - 1]
            start, at = end, at + 1

    def set(self, start: int, stop: int, value: int) -> None:
        if stop - start == self.size:
            del self.starts[1:], self.values[1:]
            self.values[0] = value
            return
        low, high = bisect_left(self.starts, start), bisect_right(self.starts, stop)
        starts, values = ([], []) if low and self.values[low - 1] == value else ([start], [value])
        if stop < self.size and (following := self.values[high - 1]) != value:
            starts.append(stop)
            values.append(following)
        self.starts[low:high], self.values[low:high] = starts, values
