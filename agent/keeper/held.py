"""One grant in the keeper's table, and how it is rebuilt from the journal."""

from collections.abc import Iterable, Iterator
from enum import Enum

from msgspec import Struct, structs

from ...protocol.grants import Grant, Recorded, Report, Run, Stop
from ...protocol.job import Ending, Outcome
from .actions import Kill, Record, Took

_LOST = Outcome(Ending.LOST, reason="its node's keeper died or its host was restarted")


class Phase(Enum):
    STORING = "storing"  # not yet in the journal
    CHECKING = "checking"  # a gang's task: are its user and directory here?
    READY = "ready"  # a gang's task, waiting for `Start`
    WAITING = "waiting"  # for a lease
    RUNNING = "running"
    CLOSED = "closed"


class Held(Struct):
    id: int
    size: int
    count: int  # of the tasks that were not handed back
    grant: Grant | None = None  # dropped on closing
    phase: Phase = Phase.STORING
    recorded: int = 0
    outcomes: list[Outcome] = []  # from offset `recorded` on
    told: int = 0  # how many outcomes were reported
    stops: list[Stop] = []
    checked: bool = False
    released: bool = False  # its gang may start
    recalled: bool = False  # start nothing more
    hand_back_at: float | None = None
    lease: float | None = None  # of the tasks that the runner has
    overdue: tuple[float, Kill] | None = None  # when the runner should long have ended its task

    @property
    def done(self) -> int:
        return self.recorded + len(self.outcomes)

    @property
    def busy(self) -> bool:
        return self.phase is Phase.RUNNING or self.phase is Phase.CHECKING

    def stop_for_next(self) -> Stop | None:
        return next((stop for stop in self.stops if 0 <= self.done - stop.first < stop.count), None)

    def remaining(self, end: int) -> Iterator[Run]:
        """The runs, cut to the tasks from the first without an outcome to before offset `end`."""
        first, at = self.done, 0
        for run in self.grant.runs if self.grant else ():
            size = len(run.indexes)
            if at >= end:
                return
            if first <= at and at + size <= end:
                yield run
            elif first < min(at + size, end):
                part = slice(max(first - at, 0), end - at)
                yield structs.replace(run, indexes=run.indexes[part], items=run.items[part])
            at += size

    def next_stretch(self) -> list[Run]:
        """As many tasks as one runner can take without a decision in between."""
        end = min([self.count, *(stop.first for stop in self.stops if stop.first > self.done)])
        rest = self.remaining(end)
        runs = [first := next(rest)]
        for run in rest:
            has_input = first.program.input != "none" or run.program.input != "none"
            unlike = (run.user, run.lease, run.program.unpinned) != (
                first.user,
                first.lease,
                first.program.unpinned,
            )
            if has_input or unlike:
                break
            runs.append(run)
        return runs

    def report(self, first: int) -> Report:
        closed = self.phase is Phase.CLOSED
        return Report(
            self.id,
            first,
            self.outcomes[first - self.recorded :],
            closed,
            ready=self.phase is Phase.READY,
            keep=self.count if self.count < self.size and not closed else None,
        )

    def forget(self, count: int) -> None:
        if count > self.recorded:
            del self.outcomes[: count - self.recorded]
            self.recorded = count

    def records(self) -> list[Record]:
        return [
            Took(self.id, self.size),
            Recorded(self.id, self.recorded, False),
            self.report(self.recorded),
        ]


def recover(records: Iterable[Record]) -> tuple[int, list[Held]]:
    """The last grant's id, and what a dead keeper held. Whatever may have started without ending is lost."""
    last, grants = 0, dict[int, Held]()
    for record in records:
        last = max(last, record.grant)
        if isinstance(record, Took):
            if record.count:
                grants[record.grant] = Held(record.grant, record.count, record.count, phase=Phase.CLOSED)
        elif (held := grants.get(record.grant)) is None:
            continue
        elif isinstance(record, Report):
            held.outcomes += [_LOST] * (record.first - held.done)  # where a damaged record was
            held.outcomes += record.outcomes[held.done - record.first :]
            held.count = held.done if record.closed else min(held.count, record.keep or held.count)
        elif record.closed:
            del grants[record.grant]
        else:
            held.forget(record.count)
    for held in grants.values():
        held.outcomes += [_LOST] * (held.count - held.done)
        held.told = held.count = held.done
    return last, list(grants.values())
