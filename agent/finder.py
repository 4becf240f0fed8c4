"""Decides which coordinator to try next, and when. Reads no clock and owns no socket."""

import random
from collections.abc import Sequence

_PAUSE_S_MIN = 0.02
_PAUSE_S_MAX = 1.0
_PAUSE_S_PER_NODE = 0.001  # Each try costs a voter a handshake, so a large cluster tries less often.


class Finder:
    def __init__(self, rng: random.Random) -> None:
        self.term = 0  # the highest with a known leader
        self.leader: str | None = None
        self._rng = rng
        self._tries = 0

    def hear(self, term: int, leader: str | None) -> bool:
        """Somebody says that `leader` leads `term`. Gives whether that is news."""
        if leader is None or (self.leader is not None and term <= self.term):
            return False
        self.term, self.leader, self._tries = term, leader, 0
        return True

    def succeeded(self) -> None:
        self._tries = 0

    def pause(self, nodes: int) -> float:
        """How long to wait before the next try, unless there is news."""
        if not self._tries:
            return 0.0
        pause = min(_PAUSE_S_MIN * 1.15 ** min(self._tries, 50), _PAUSE_S_MAX)
        return max(pause, nodes * _PAUSE_S_PER_NODE) * self._rng.uniform(0.5, 1.0)

    def pick(self, voters: Sequence[str], others: Sequence[str]) -> str | None:
        """The known leader on every other try. Between those a voter, and at times a node that may be one."""
        tries, self._tries = self._tries, self._tries + 1
        if self.leader and tries % 2 == 0:
            return self.leader
        voters = [node for node in voters if node != self.leader]
        choices = others if not voters or (others and tries % 8 == 7) else voters
        return self._rng.choice(choices) if choices else self.leader
