"""Time-outs that follow what this node measures."""

HEARTBEAT_S = 0.07
TIMEOUT_S_MIN = 0.33
TIMEOUT_S_MAX = 5.0
_STALL_HALF_LIFE_S = 20.0
_SMOOTHING = 0.2


class Timing:
    def __init__(self) -> None:
        self.round_trip = 0.0
        self.sync = 0.0
        self.patience = 0.0  # the machine's
        self._stall = 0.0
        self._stalled_at = 0.0

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip += _SMOOTHING * (min(seconds, TIMEOUT_S_MAX) - self.round_trip)

    def note_sync(self, seconds: float) -> None:
        self.sync += _SMOOTHING * (min(seconds, TIMEOUT_S_MAX) - self.sync)

    def note_stall(self, seconds: float, now: float) -> None:
        if seconds > self._recent_stall(now):
            self._stall, self._stalled_at = min(seconds, TIMEOUT_S_MAX), now

    @property
    def vote(self) -> float:
        """How long a vote takes: the candidate syncs, asks, and the voter syncs."""
        return self.round_trip + 2 * self.sync

    def timeout(self, now: float) -> float:
        """The silence after which a leader is given up."""
        silence = max(TIMEOUT_S_MIN + self.patience, HEARTBEAT_S + 3 * self._recent_stall(now))
        return min(silence + 2 * self.vote, TIMEOUT_S_MAX)

    def _recent_stall(self, now: float) -> float:
        return self._stall * 0.5 ** (max(now - self._stalled_at, 0) / _STALL_HALF_LIFE_S)
