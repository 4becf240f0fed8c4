"""The grant table: decides what starts, what is handed back and what is reported. It does no I/O.

Call any of the event methods, then `actions(now)` until it gives none, and again at `deadline()`. Times are
on the boot clock.

No task waits for the journal to reach the disk. The ledger has synced the grant, never sends it again, and
calls it lost if a new keeper has no record of it. So a task runs at most once whatever the journal loses.
"""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from ...protocol import limits
from ...protocol.grants import (
    FromKeeper,
    Grant,
    Inventory,
    Recall,
    Recorded,
    Renew,
    Renewed,
    Start,
    Stop,
    ToKeeper,
)
from ...protocol.job import Ending, Outcome
from .actions import Action, Begin, Cut, Extend, Halt, Kill, Record, Store, Tell, Took
from .held import Held, Phase, recover
from .orders import LEASE_REASON, time_limit_reason

HAND_BACK_S = 0.4
SYNC_AFTER_S = 1.0  # for what the ledger has not taken by then
_RENEW_S_MAX = 2.0
_RUNNER_PATIENCE_S = limits.KILL_GRACE_S + 3


class State(Struct):
    """What an upgrade in place carries over."""

    keeper: str
    last_grant: int
    grants: list[Held]
    renewed: float | None = None  # when the last answered `Renew` was sent


class Table:
    def __init__(self, state: State) -> None:
        self._keeper = state.keeper
        self._last_grant = state.last_grant
        self._renewed = state.renewed
        self._grants = {held.id: held for held in state.grants}
        self._open = {held.id: held for held in state.grants if held.grant}
        self._leases = {id_: lease for id_, held in self._open.items() if (lease := _shortest_lease(held))}
        self._asked: float | None = None  # when the last `Renew` was sent
        self._evicting = False
        self._changed: dict[int, Held] = {}
        self._actions: list[Action] = []
        self._records: list[Record] = []
        self._messages: list[FromKeeper] = []
        self._unstored: list[Held] = []
        self._sync_at: float | None = None
        self._sync_due = False

    @classmethod
    def recovered(cls, keeper: str, records: Iterable[Record]) -> Self:
        """A new keeper's table. All processes of the old one must be dead by now."""
        return cls(State(keeper, *recover(records)))

    def state(self) -> State:
        return State(self._keeper, self._last_grant, list(self._grants.values()), self._renewed)

    def records(self) -> list[Record]:
        """What can replace the whole journal."""
        return [
            Took(self._last_grant, 0),
            *(each for held in self._grants.values() for each in held.records()),
        ]

    @property
    def tasks_held(self) -> int:
        return sum(held.count - held.done for held in self._open.values())

    @property
    def idle(self) -> bool:
        return not self._open

    # Events from the leader.

    def receive(self, message: ToKeeper, now: float) -> None:
        if isinstance(message, Grant):
            self._take(message)
        elif isinstance(message, Recorded):
            self._forget(message)
        elif isinstance(message, Renewed):
            self._extend(message.sent, now)
        elif held := self._open.get(message.grant):
            match message:
                case Start():
                    held.released = True
                case Stop():
                    self._stop(held, message, now)
                case Recall():
                    self._recall(held, 0)
            self._advance(held, now)

    def resync(self) -> None:
        """Open a session with a leader."""
        self._report_changes()
        reports = [held.report(held.recorded) for held in self._grants.values()]
        self._messages.append(Inventory(self._keeper, self._last_grant, reports))
        self._asked = None

    def evict(self, reason: str, now: float) -> None:
        """End what runs, and hand back everything else from now on."""
        self._evicting = True
        for held in list(self._open.values()):
            held.recalled = True
            if held.busy:
                self._actions.append(Halt(held.id, 0, held.size, Ending.EVICTED, reason))
                self._expect_end(held, now + _RUNNER_PATIENCE_S, Ending.EVICTED, reason)
            self._advance(held, now)

    # Events from the journal and the runners.

    def stored(self, ok: bool, now: float) -> None:
        """A node that could not keep a grant's outcomes hands it back."""
        taken, self._unstored = self._unstored, []
        for held in taken:
            held.phase = Phase.WAITING
            held.recalled |= not ok
            held.hand_back_at = now + HAND_BACK_S if held.count > 1 else None
            self._advance(held, now)

    def finished(self, grant: int, outcomes: list[Outcome], now: float) -> None:
        held = self._open[grant]
        # A runner that died blames the task after its last outcome, which may have been handed back.
        held.outcomes += outcomes[: held.count - held.done]
        held.recalled |= outcomes[-1].ending is Ending.DECLINED
        self._changed[grant] = held
        if not self._evicting:
            held.overdue = None
            self._watch(held, now)

    def rested(self, grant: int, now: float) -> None:
        held = self._open[grant]
        held.phase, held.lease, held.overdue = Phase.WAITING, None, None
        self._advance(held, now)

    def cut(self, grant: int) -> None:
        """The runner starts no more, so only the task after its last outcome can have started."""
        if (held := self._open.get(grant)) and held.done + 1 < held.count:
            held.count = held.done + 1
            self._changed[grant] = held

    # Time, and what comes out.

    def deadline(self) -> float | None:
        """When `tick` is next due."""
        times = [self._renew_at(), self._sync_at]
        for held in self._open.values():
            times += held.hand_back_at, held.overdue and held.overdue[0], self._kill_at(held)
        return min((time for time in times if time is not None), default=None)

    def tick(self, now: float) -> None:
        """Collect the runners' outcomes first, or a keeper that was frozen takes them for stuck."""
        if self._sync_at is not None and self._sync_at <= now:
            self._sync_at = None
            self._sync_due = any(held.outcomes or held.count < held.size for held in self._grants.values())
        for held in list(self._open.values()):
            if (kill_at := self._kill_at(held)) is not None and kill_at <= now:
                held.lease = None
                self._actions.append(Kill(held.id, Ending.LEASE_EXPIRED, LEASE_REASON))
            elif held.overdue and held.overdue[0] <= now:
                self._actions.append(held.overdue[1])
                held.overdue = None
            if held.hand_back_at is not None and held.hand_back_at <= now:
                held.hand_back_at = None
                if held.busy or held.done:
                    self._recall(held, held.done + 1)
                    self._advance(held, now)
                else:
                    self.cut(held.id)

    def actions(self, now: float) -> list[Action]:
        self._report_changes()
        if self._leases and (self._renew_at() or now) <= now:
            self._asked = now
            self._messages.append(Renew(now))
        actions, self._actions = self._actions, []
        if self._records or self._sync_due:
            if self._sync_at is None and not self._sync_due:
                self._sync_at = now + SYNC_AFTER_S
            actions.append(Store(self._records, self._sync_due))
            self._records, self._sync_due = [], False
        actions += map(Tell, self._messages)
        self._messages.clear()
        return actions

    # Grants.

    def _take(self, grant: Grant) -> None:
        if grant.id <= self._last_grant:
            return
        size = sum(len(run.indexes) for run in grant.runs)
        held = Held(grant.id, size, size, grant, recalled=self._evicting)
        self._last_grant = grant.id
        self._grants[grant.id] = self._open[grant.id] = held
        if lease := _shortest_lease(held):
            self._leases[grant.id] = lease
        self._records.append(Took(grant.id, size))
        self._unstored.append(held)

    def _forget(self, message: Recorded) -> None:
        if held := self._grants.get(message.grant):
            held.forget(min(message.count, held.told))
            closed = message.closed and held.phase is Phase.CLOSED and held.id not in self._changed
            if closed:
                del self._grants[held.id]
            self._records.append(Recorded(held.id, held.recorded, closed))

    def _stop(self, held: Held, stop: Stop, now: float) -> None:
        if stop in held.stops or stop.count < 1 or stop.first + stop.count <= held.done:
            return
        held.stops.append(stop)
        if held.busy:
            self._actions.append(Halt(held.id, stop.first, stop.first + stop.count, stop.ending, stop.reason))
            self._watch(held, now)

    def _recall(self, held: Held, keep: int) -> None:
        held.recalled = True
        if held.phase is Phase.RUNNING:
            self._actions.append(Cut(held.id, keep))

    def _advance(self, held: Held, now: float) -> None:
        """Take the next step with a grant that is on disk and has no runner."""
        if held.grant is None or held.busy or held.phase is Phase.STORING:
            return
        while held.done < held.count and (stop := held.stop_for_next()):
            held.outcomes.append(Outcome(stop.ending, reason=stop.reason))
            self._changed[held.id] = held
        if held.recalled or held.done == held.count:
            held.phase, held.grant, held.count, held.stops = Phase.CLOSED, None, held.done, []
            self._changed[held.id] = self._open.pop(held.id)
            self._leases.pop(held.id, None)
        elif held.grant.gang and not held.checked:
            held.phase, held.checked = Phase.CHECKING, True
            self._actions.append(Begin(held.grant, held.done, held.next_stretch(), check=True))
        else:
            self._begin(held, held.grant, now)

    def _begin(self, held: Held, grant: Grant, now: float) -> None:
        runs = held.next_stretch()
        lease = runs[0].lease
        if lease is not None and (self._renewed is None or self._renewed + lease / 2 <= now):
            return
        if grant.gang and not held.released:
            if held.phase is not Phase.READY:
                held.phase = Phase.READY
                self._changed[held.id] = held
            return
        held.phase, held.lease = Phase.RUNNING, lease
        self._actions.append(Begin(grant, held.done, runs, self._lease_end(held, 1.0)))
        self._watch(held, now)

    def _watch(self, held: Held, now: float) -> None:
        """Note by when the runner must have ended its present task."""
        if stop := held.stop_for_next():
            self._expect_end(held, now + _RUNNER_PATIENCE_S, stop.ending, stop.reason)
        elif held.overdue is None:
            run = next(held.remaining(held.count), None)
            if run and (limit := run.program.time_limit) is not None:
                due = now + limit + _RUNNER_PATIENCE_S
                self._expect_end(held, due, Ending.TIME_LIMIT, time_limit_reason(limit))

    def _expect_end(self, held: Held, due: float, ending: Ending, reason: str) -> None:
        if held.overdue is None or due < held.overdue[0]:
            held.overdue = due, Kill(held.id, ending, reason)

    # Leases. The runner kills a task shortly before its lease ends, and the keeper half as long before.

    def _lease_end(self, held: Held, early: float) -> float | None:
        if held.lease is None or self._renewed is None:
            return None
        return self._renewed + held.lease - early * min(held.lease / 5, 1.0)

    def _kill_at(self, held: Held) -> float | None:
        return self._lease_end(held, 0.5)

    def _renew_at(self) -> float | None:
        if not self._leases or self._asked is None:
            return None
        return self._asked + min(min(self._leases.values()) / 5, _RENEW_S_MAX)

    def _extend(self, sent: float, now: float) -> None:
        if sent > now or (self._renewed is not None and sent <= self._renewed):
            return
        self._renewed = sent
        for held in [self._open[id_] for id_ in self._leases]:
            if (until := self._lease_end(held, 1.0)) is not None:
                self._actions.append(Extend(held.id, until))
            self._advance(held, now)

    # Reports.

    def _report_changes(self) -> None:
        for held in self._changed.values():
            report = held.report(held.told)
            self._records.append(report)
            self._messages.append(report)
            held.told = held.done
        self._changed.clear()


def _shortest_lease(held: Held) -> float | None:
    runs = held.grant.runs if held.grant else ()
    return min((run.lease for run in runs if run.lease is not None), default=None)
