"""Notices a host on which tasks fail that succeed elsewhere.

Such a host empties a queue faster than any healthy one. The evidence is its unbroken run of failures, each
weighed by how seldom the same work has failed on other hosts since that run began.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

_EVIDENCE = math.log(10_000)  # chance would explain the run once in this many times
_FAILURES_MIN = 4
_KINDS_MAX = 64
_SUSPECTS_MAX = 64
PAUSE_S_MIN, PAUSE_S_MAX = 60.0, 3600.0


@dataclass(slots=True)
class _Tally:
    failed_here: int = 0
    failed_elsewhere: int = 0
    succeeded_elsewhere: int = 0

    def evidence(self) -> float:
        if self.succeeded_elsewhere <= self.failed_elsewhere:
            return 0.0
        chance = (self.failed_elsewhere + 1) / (self.failed_elsewhere + self.succeeded_elsewhere + 2)
        return -self.failed_here * math.log(chance)


@dataclass(slots=True)
class _Streak:
    last_reason: str = ""
    kinds: dict[Hashable, _Tally] = field(default_factory=dict[Hashable, _Tally])


@dataclass(frozen=True, slots=True)
class Verdict:
    node: str
    reason: str
    pause_s: float


class FailureWatch:
    def __init__(self) -> None:
        self.streaks: dict[str, _Streak] = {}
        self._pause_s: dict[str, float] = {}

    def succeeded(self, node: str, kind: Hashable, count: int) -> list[Verdict]:
        self.forget(node)
        if not self.streaks:
            return []
        for streak in self.streaks.values():
            if tally := streak.kinds.get(kind):
                tally.succeeded_elsewhere += count
        return self._judge(kind)

    def failed(self, node: str, kind: Hashable, reason: str) -> list[Verdict]:
        for other, streak in self.streaks.items():
            if other != node and (tally := streak.kinds.get(kind)):
                tally.failed_elsewhere += 1
        if node not in self.streaks and len(self.streaks) >= _SUSPECTS_MAX:
            del self.streaks[next(iter(self.streaks))]
        streak = self.streaks.setdefault(node, _Streak())
        if kind not in streak.kinds and len(streak.kinds) >= _KINDS_MAX:
            del streak.kinds[next(iter(streak.kinds))]
        streak.kinds.setdefault(kind, _Tally()).failed_here += 1
        streak.last_reason = reason
        return self._judge(kind)

    def forget(self, node: str) -> None:
        self.streaks.pop(node, None)
        self._pause_s.pop(node, None)

    def _judge(self, kind: Hashable) -> list[Verdict]:
        verdicts: list[Verdict] = []
        for node, streak in [item for item in self.streaks.items() if kind in item[1].kinds]:
            telling = [tally for tally in streak.kinds.values() if tally.evidence()]
            failures = sum(tally.failed_here for tally in telling)
            if failures >= _FAILURES_MIN and sum(tally.evidence() for tally in telling) >= _EVIDENCE:
                del self.streaks[node]
                pause = self._pause_s[node] = min(self._pause_s.get(node, PAUSE_S_MIN / 2) * 2, PAUSE_S_MAX)
                reason = f"{failures} tasks in a row failed here that succeed elsewhere"
                reason += f" (the last: {streak.last_reason})"
                verdicts.append(Verdict(node, reason, pause))
        return verdicts
