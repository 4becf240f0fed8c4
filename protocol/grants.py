"""What the leader and a node's keeper tell each other. The node's agent passes it on.

A grant reserves one allocation for a list of tasks, which run there one after another. Outcomes therefore
come in order, and a task is named by its offset in the grant. The leader sends a node its grants in order
of id, so a keeper ignores any id that is not above the last one it took.
"""

from typing import Literal

from msgspec import Struct

from .job import Allocation, Ending, Outcome, Program


class Run(Struct, omit_defaults=True, gc=False):
    """Consecutive tasks of a grant that belong to one job."""

    job: int
    key: str  # unique for ever, unlike the id, and safe as a file name
    user: str
    program: Program
    environment: int  # a position in `Grant.environments`
    indexes: list[int]
    attempt: int = 1
    items: list[bytes] = []  # one for each index, or none
    lease: float | None = None  # --rerun-lost: the task runs only this long past the last answered `Renew`


class GangHost(Struct):
    name: str
    allocation: Allocation


class Grant(Struct, tag="grant", omit_defaults=True):
    id: int
    allocation: Allocation
    environments: list[bytes]
    runs: list[Run]
    binding: Literal["set", "env", "pe"] | None = None
    gang: list[GangHost] = []  # in order of rank. The keeper checks, reports `ready` and waits for `Start`


class Start(Struct, tag="start"):
    grant: int


class Stop(Struct, tag="stop"):
    """End the tasks at these offsets. One that has not started never does, and gets the same ending."""

    grant: int
    first: int
    count: int
    ending: Ending
    reason: str


class Recall(Struct, tag="recall"):
    """Hand back whatever has not started."""

    grant: int


class Recorded(Struct, tag="recorded"):
    """The ledger holds a grant's first `count` outcomes, and with `closed` the keeper may forget it."""

    grant: int
    count: int
    closed: bool


class Renewed(Struct, tag="renewed"):
    """A leader with a majority got that `Renew`. Stops for the node's grants were sent before this."""

    sent: float


class Report(Struct, tag="report", omit_defaults=True):
    grant: int
    first: int  # the offset of the first of `outcomes`
    outcomes: list[Outcome]
    closed: bool = False  # nothing runs, and the tasks after these never will: they are handed back
    ready: bool = False
    keep: int | None = None  # the grant is cut down to this many tasks; the rest are handed back


class Inventory(Struct, tag="inventory"):
    """Opens each session with a leader: every grant not yet forgotten, from its first unrecorded outcome."""

    keeper: str  # random for each start of a keeper; an upgrade in place keeps it
    last_grant: int
    reports: list[Report]


class Renew(Struct, tag="renew"):
    sent: float  # on the keeper's boot clock


ToKeeper = Grant | Start | Stop | Recall | Recorded | Renewed
FromKeeper = Report | Inventory | Renew
