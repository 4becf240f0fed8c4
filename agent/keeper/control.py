"""What an agent and its keeper tell each other on the keeper's socket, besides grants and reports.

A connection opens with `Settings`, which makes it the agent's, or with `Attach`, which makes it a stream.
"""

from msgspec import Struct

from ...protocol.grants import FromKeeper, ToKeeper
from ...protocol.local import Caller

SOCKET = "keeper.sock"  # in the keeper's folder


class Settings(Struct, tag="settings", frozen=True):
    node: str  # its name, for COVEY_NODE
    jar_digest: str  # a keeper that runs another one executes itself anew
    cpus: tuple[int, ...]  # on offer
    memory: int  # on offer
    no_pin: bool = False
    python: str = ""  # the interpreter that has the agent's code; `KeeperHandle` fills it in


class Attach(Struct, tag="attach"):
    caller: Caller


class Resync(Struct, tag="resync"):
    """Answered by exactly one `Inventory`."""


class Ping(Struct, tag="ping"):
    """Answered by a `Condition`."""


class Shutdown(Struct, tag="shutdown"):
    pass


class Condition(Struct, tag="condition", frozen=True):
    """The answer to `Settings`, and sent again soon after any change."""

    pid: int
    tasks: int
    trouble: str | None
    cgroup: str | None  # the folder of the cgroup that holds all tasks
    runners: int = 0  # shepherds at work, each on one of the tasks


Opening = Settings | Attach
FromAgent = ToKeeper | Resync | Ping | Shutdown
ToAgent = FromKeeper | Condition
