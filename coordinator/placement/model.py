"""What the leader tells the scheduler, and what it gets back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import Struct

from ...protocol.job import Allocation, Needs
from ...protocol.node import NodeInfo

if TYPE_CHECKING:
    from .hostsets import Targets


@dataclass(frozen=True, slots=True)
class Host:
    info: NodeInfo
    down: str | None = None  # such as "is dead". It passes, so the host still counts for `impossible`
    unfit: str | None = None  # unhealthy, drained or set aside, which passes too
    refused: str | None = None  # not admitted, so the host does not count for `impossible`
    outside_load: float = 0.0  # 0 to 1: load that covey did not start. It lowers rank, and never excludes


class Demand(Struct, frozen=True, gc=False):
    """A job that has a task to start. Among equals, the lowest job id goes first."""

    job: int
    user: str
    needs: Needs
    priority: int = 0
    since: float = 0.0  # when it became runnable, on the clock that `now` comes from
    gang: int = 0  # this many distinct hosts at once, or none
    time_limit: float | None = None
    declined: tuple[tuple[str, str], ...] = ()  # (node id, reason): excluded for this job
    avoid: tuple[str, ...] = ()  # node ids where it failed, so that another is preferred
    only: "tuple[Targets, int] | None" = None  # --each-node; with their number, so that a change shows
    tasks: int = 1  # roughly how many could start now; a blocked job reserves up to that many hosts


class Placement(Struct, frozen=True, gc=False):
    job: int
    slots: tuple[tuple[str, Allocation], ...]  # (node id, allocation): one, or `gang` many
