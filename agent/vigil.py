"""Decides when a session with the leader needs a pulse, and when it has fallen silent. Reads no clock."""

from ..protocol.cluster import PULSE_S, SESSION_TIMEOUT_S

_SILENT_PULSES = int(SESSION_TIMEOUT_S / PULSE_S)
_SPARED_PULSES = 7  # in a row; the leader's idea of the node's load ages meanwhile


class Vigil:
    """Silence is counted in pulses, so a pause of this process is not held against the leader."""

    def __init__(self) -> None:
        self.heard = True  # these two are for the caller to set, and hold until the next `beat`
        self.reported = False
        self._silent = self._spared = 0

    @property
    def expired(self) -> bool:
        return self._silent >= _SILENT_PULSES

    def beat(self, crowded: bool) -> bool:
        """Due every `PULSE_S`. Gives whether to send a pulse. In a crowd, reports stand in for one."""
        self._silent = 0 if self.heard or self._spared else self._silent + 1
        spare = crowded and self.heard and self.reported and self._spared < _SPARED_PULSES
        self._spared = self._spared + 1 if spare else 0
        self.heard = self.reported = False
        return not spare
