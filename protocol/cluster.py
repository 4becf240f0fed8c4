"""The session between an agent and the leader, on the coordinator's port.

The agent sends `Greeting` and `Hello`. A coordinator that does not lead answers `Redirect` and closes. The
leader answers `Refusal` and closes, or `View`. The agent then sends its keeper's `Inventory`, and a `Pulse`
every `PULSE_S` and on any change of health. Each pulse is echoed. In a crowded cluster, an agent that is
reporting tasks leaves out most pulses.
"""

from typing import Literal

from msgspec import Struct

from .grants import FromKeeper, ToKeeper
from .local import Caller, LeaderRequest, Reply
from .node import NodeInfo, Utilization

PULSE_S = 2.0
SESSION_TIMEOUT_S = 7.0
CROWD_NODES = 1000
# A view that omits a node may be older than its promotion to voter. So the node removes its ledger only
# once the session has lasted this long without a view that names it.
RETIRE_AFTER_S = 10.0


class Greeting(Struct):
    """The first message of any connection to a coordinator."""

    purpose: Literal["ledger", "uplink"]
    cluster_id: str
    node: str


class Hello(Struct, tag="hello"):
    node: NodeInfo
    boot: str  # random for each start of the agent
    term: int  # the highest that it has seen
    unhealthy: str | None = None


class Pulse(Struct, tag="pulse", omit_defaults=True):
    unhealthy: str | None = None
    utilization: Utilization | None = None
    leaving: bool = False  # `coveyd stop`: give it no more work


class Ask(Struct, tag="ask"):
    """A client's request, under an id that is unique within the session."""

    caller: Caller
    request: LeaderRequest


class Abandon(Struct, tag="abandon"):
    """The client of that request has gone."""

    id: int


class Redirect(Struct, tag="redirect"):
    term: int
    leader: str | None  # a node id


class Refusal(Struct, tag="refusal"):
    reason: str


class Echo(Struct, tag="echo"):
    time: float  # the leader's wall clock, for noticing skew


class View(Struct, tag="view", frozen=True, omit_defaults=True):
    """What every agent needs to know of the ledger. Sent again whenever it changes. Nodes are ids."""

    term: int
    leader: str
    voters: tuple[str, ...]
    coordinators: tuple[str, ...]  # who should run a coordinator: voters, and those on their way to it
    digests: tuple[str, ...]  # accepted jar digests
    ready: bool = True  # False until the founders have all become voters
    drained: tuple[str, ...] = ()
    set_aside: tuple[tuple[str, str], ...] = ()  # (node, reason)
    forgotten: tuple[str, ...] = ()  # the latest few
    problems: tuple[str, ...] = ()
    shutdown: bool = False  # a watchdog client has gone: stop everything
    crowded: bool = False  # it has over `CROWD_NODES` nodes


ToLeader = Hello | Pulse | Ask | Abandon | FromKeeper
FromLeader = Redirect | Refusal | Echo | View | Reply | ToKeeper
