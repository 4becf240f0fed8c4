"""Errors that reach people. Each message names the cause and the way out."""


class CoveyError(Exception):
    """Base of everything that covey raises on purpose. `kind` is its name on the wire."""

    kind = "error"


class UsageError(CoveyError):
    """An option, a value or a file is malformed."""

    kind = "usage"


class RefusedError(CoveyError):
    """The request is well formed, but the cluster cannot or will not do it."""

    kind = "refused"


class NotFoundError(CoveyError):
    """No such job, task, node or output."""

    kind = "not_found"


class DeniedError(CoveyError):
    """The caller lacks the right."""

    kind = "denied"


class UnavailableError(CoveyError):
    """No daemon, coordinator or node answered. The same request may work later."""

    kind = "unavailable"


class ProtocolError(CoveyError):
    """The other end sent something that this version cannot read."""

    kind = "protocol"


def from_wire(kind: str, message: str) -> CoveyError:
    return next((cls for cls in CoveyError.__subclasses__() if cls.kind == kind), CoveyError)(message)
