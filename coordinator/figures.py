"""Counts for `/metrics`."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from ..protocol.launch import Histogram

_BRIEF_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)
_LONG_S = (0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 21600.0, 86400.0)


class Buckets:
    def __init__(self, bounds: tuple[float, ...] = _BRIEF_S) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += times
        self._total += seconds * times

    def histogram(self) -> Histogram:
        return Histogram(self._bounds, tuple(self._counts), self._total)


@dataclass(slots=True)
class Meters:
    elections: int = 0
    outcomes: Counter[str] = field(default_factory=Counter[str])
    ledger_sync: Buckets = field(default_factory=Buckets)
    dispatch_latency: Buckets = field(default_factory=Buckets)
    queue_wait: Buckets = field(default_factory=lambda: Buckets(_LONG_S))
