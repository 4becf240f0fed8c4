"""What the grant table asks of the world. Its shell carries these out in order."""

from msgspec import Struct

from ...protocol.grants import FromKeeper, Grant, Recorded, Report, Run
from ...protocol.job import Ending


class Took(Struct, tag="took"):
    """All that the journal knows of a grant: no command and no environment."""

    grant: int
    count: int


Record = Took | Report | Recorded


class Store(Struct):
    """Append to the journal, and answer `Table.stored` at once. With `sync`, put all so far on the disk."""

    records: list[Record]
    sync: bool


class Tell(Struct):
    message: FromKeeper


class Begin(Struct):
    """Run these tasks, which are one user's, in turn. Answered by `finished` calls and then one `rested`.

    A task starts only after the outcome before it is ready to be collected. None follows a declined one.
    """

    grant: Grant
    first: int  # the offset of the first task of `runs`
    runs: list[Run]
    until: float | None = None  # on the boot clock: start nothing after it, and kill what runs then
    check: bool = False  # start nothing; only give the outcome that would decline the first task


class Extend(Struct, tag="extend"):
    grant: int
    until: float


class Halt(Struct, tag="halt"):
    """End the running task if its offset lies from `first` to before `stop`. Rest on reaching any other."""

    grant: int
    first: int
    stop: int
    ending: Ending
    reason: str
    at_once: bool = False  # without its grace


class Cut(Struct, tag="cut"):
    """Start no task from offset `keep` on. Once the runner is sure to see this before it starts another,
    collect its outcomes and then answer `Table.cut`.
    """

    grant: int
    keep: int


class Kill(Struct):
    """The runner has failed to end its task: kill both. Answered as `Begin` is, with this ending."""

    grant: int
    ending: Ending
    reason: str


Action = Store | Tell | Begin | Extend | Halt | Cut | Kill
