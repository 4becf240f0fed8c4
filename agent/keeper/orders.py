"""What the keeper and a shepherd tell each other. A shepherd may outlive an upgrade, so only add to these.

Orders travel on a socket. News travel on a pipe that the keeper does not watch: the shepherd writes each
outcome there before it starts the next task, so its death loses none, and rings on the socket when the
keeper should look. That is how a run of short tasks wakes the keeper only now and then.
"""

from msgspec import Struct

from ...protocol.grants import Run
from ...protocol.job import Allocation, Outcome
from ...protocol.streams import Input, Resize
from ...protocol.units import format_duration
from .actions import Cut, Extend, Halt

NEWS_BYTES = 2 << 20  # the largest message that a shepherd may send
LEASE_REASON = "killed because its node lost touch with the coordinator and it asked for --rerun-lost"


def time_limit_reason(limit: float) -> str:
    return f"ran past its time limit of {format_duration(limit)}"


class Hatch(Struct):
    """Asks the zygote for a shepherd. The socket and the pipe come with it."""

    user: str
    cgroup: str | None
    scratch: str  # how the paths of its temporary folders begin


class Work(Struct, tag="work", omit_defaults=True):
    first: int
    runs: list[Run]
    environments: dict[int, bytes]
    node: str
    allocation: Allocation
    affinity: tuple[int, ...]  # empty: leave it alone
    binding: str | None = None
    gang: list[tuple[str, Allocation]] = []
    until: float | None = None
    check: bool = False
    held: list[str] = []  # keys, as in `Hold`
    folder: bytes = b""  # the node's, so that a task can submit


class Hold(Struct, tag="hold"):
    """Stop or resume taking the output of a job whose reader is behind."""

    key: str
    held: bool


class Mute(Struct, tag="mute"):
    """The output of the task at this offset is no longer kept."""

    offset: int


class Feed(Struct, tag="feed"):
    message: Input | Resize | None  # None: whoever gave the input is gone


class Dismiss(Struct, tag="dismiss"):
    pass


class Born(Struct, tag="born"):
    """The first news, written before the shepherd gives up its rights."""

    pid: int


class Accepted(Struct, tag="accepted"):
    """Before this, no task of the `Work` has started."""


class Printed(Struct, tag="printed"):
    stream: int
    data: bytes


class Ended(Struct, tag="ended"):
    outcome: Outcome


class Stuck(Struct, tag="stuck"):
    """The task has ended so, but left processes that the shepherd cannot kill."""

    outcome: Outcome


class Fed(Struct, tag="fed"):
    offset: int
    closed: bool


class Rested(Struct, tag="rested"):
    usable: bool = True


Order = Work | Extend | Halt | Cut | Hold | Mute | Feed | Dismiss
News = Born | Accepted | Printed | Ended | Stuck | Fed | Rested
