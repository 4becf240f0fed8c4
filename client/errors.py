"""Errors that arise in the client. The rest are in `protocol/errors.py`."""

from ..protocol.errors import CoveyError, UnavailableError


class TimedOutError(CoveyError, TimeoutError):
    """A wait reached its time-out. The jobs go on."""

    kind = "timeout"


class UnknownOutcomeError(UnavailableError):
    """A submission may or may not have been stored. Submitting again with `token` makes at most one job."""

    token: str


class SilenceError(UnavailableError):
    """The daemon is connected, but did not answer in time."""


class FrozenError(UnavailableError):
    """The daemon is connected, but answers nothing at all. Asking again would not help."""


class DisconnectedError(UnavailableError):
    """The connection broke or could not be made."""
