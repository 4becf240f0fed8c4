"""covey's Python API: see docs/python.md.

Names load on first use, so that the `covey` command pays only for what it needs.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..protocol.errors import CoveyError as CoveyError
    from ..protocol.errors import DeniedError as DeniedError
    from ..protocol.errors import NotFoundError as NotFoundError
    from ..protocol.errors import ProtocolError as ProtocolError
    from ..protocol.errors import RefusedError as RefusedError
    from ..protocol.errors import UnavailableError as UnavailableError
    from ..protocol.errors import UsageError as UsageError
    from .aio import AsyncCluster as AsyncCluster
    from .aio import AsyncJob as AsyncJob
    from .blocking import Cluster as Cluster
    from .blocking import Job as Job
    from .errors import TimedOutError as TimedOutError
    from .errors import UnknownOutcomeError as UnknownOutcomeError
    from .keywords import JobKeywords as JobKeywords
    from .records import Event as Event
    from .records import Explanation as Explanation
    from .records import JobDetail as JobDetail
    from .records import JobInfo as JobInfo
    from .records import Node as Node
    from .records import NodeUsage as NodeUsage
    from .records import Output as Output
    from .records import Status as Status
    from .records import Task as Task
else:
    _EXPORTS = {
        "..protocol.errors": "CoveyError DeniedError NotFoundError ProtocolError RefusedError "
        "UnavailableError UsageError",
        ".aio": "AsyncCluster AsyncJob",
        ".blocking": "Cluster Job",
        ".errors": "TimedOutError UnknownOutcomeError",
        ".keywords": "JobKeywords",
        ".records": "Event Explanation JobDetail JobInfo Node NodeUsage Output Status Task",
    }
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(_HOMES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
