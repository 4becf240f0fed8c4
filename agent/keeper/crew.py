"""Carries out the table's actions with shepherds, and tells it what came of that.

A shepherd runs as a user, so what it says counts only for the tasks that it was given.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable

import msgspec
from msgspec import structs

from ...protocol.errors import ProtocolError
from ...protocol.job import Ending, Outcome
from ...protocol.streams import STDERR, STDOUT, Input, Resize
from . import contain, memory, processes
from .actions import Begin, Cut, Extend, Halt, Kill
from .control import Settings
from .member import Member, Shift, Task
from .nursery import Nursery
from .orders import Accepted, Born, Ended, Fed, Feed, Hold, Mute, News, Printed, Rested, Stuck, Work
from .output import Logs
from .pool import Pool
from .space import Bounds
from .tasks import Table

log = logging.getLogger(__name__)

_FALSE_STARTS_MAX = 5  # shepherds in a row that died before they took their work
_REASON_CHARS = 1000
_KILLED = signal.SIGKILL.value


class Crew:
    def __init__(
        self,
        folder: str,
        table: Table,
        nursery: Nursery,
        settings: Settings,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` follows events that the crew has given the table by itself."""
        self.settings = settings
        self.pool = Pool(nursery, self)
        self.logs = Logs(f"{folder}/output", self, Bounds())
        self.working: dict[int, Member] = {}  # by grant
        self._node_folder = os.fsencode(os.path.dirname(folder))
        self._table = table
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._false_starts = 0

    def adopt(self, member: Member) -> None:
        """Take over a shepherd from before an upgrade. It runs the old code, so it gets no more work."""
        member.retires_at = 0
        self.pool.enrol(member)
        if shift := member.shift:
            self.working[shift.begin.grant.id] = member
            for run in shift.attended_runs:
                self.pool.send(member, Hold(run.key, self.logs.begin(run)))
                self.logs.begun(run)
        else:
            self.pool.dismiss(member)
        if member.doomed:
            self.pool.kill(member)
        if member.pid:
            self._loop.call_soon(self._greet, member)

    # The table's actions.

    def begin(self, begin: Begin) -> None:
        grant, first = begin.grant, begin.runs[0]
        unpinned = first.program.unpinned or grant.binding in ("env", "pe")
        affinity = () if self.settings.no_pin else self.settings.cpus if unpinned else grant.allocation.cpus
        shift = Shift(begin, Task(time.time()), begin.first)
        if not begin.check:
            shift.attended_runs = [
                run for run in begin.runs if run.program.attached or run.program.input != "none"
            ]
        member = None
        try:
            member = self.pool.take(first.user, affinity)
            if member.cell:
                member.cell.confine(affinity, grant.allocation.memory)
            held = [run.key for run in shift.attended_runs if self.logs.begin(run)]
        except OSError as error:
            if member:
                self.pool.dismiss(member)
            failure = Outcome(Ending.NOT_STARTED, 125, reason=f"its node cannot set it up: {error}")
            self._table.finished(grant.id, [failure], processes.now())
            self._table.rested(grant.id, processes.now())
            return
        member.shift, member.affinity = shift, affinity
        self.working[grant.id] = member
        self._rank(member)
        work = Work(
            begin.first,
            begin.runs,
            {run.environment: grant.environments[run.environment] for run in begin.runs},
            self.settings.node,
            grant.allocation,
            affinity,
            grant.binding,
            [(host.name, host.allocation) for host in grant.gang],
            begin.until,
            begin.check,
            held,
            self._node_folder,
        )
        self.pool.send(member, work)
        for run in shift.attended_runs:
            self.logs.begun(run)

    def relay(self, order: Extend | Halt | Cut) -> None:
        if (member := self.working.get(order.grant)) and member.shift:
            self.pool.send(member, order)
            if isinstance(order, Cut):
                member.shift.cut_due = True
                self.collect(member)

    def kill(self, order: Kill) -> None:
        if member := self.working.get(order.grant):
            self._condemn(member, Outcome(order.ending, signal=_KILLED, reason=order.reason))

    def _condemn(self, member: Member, verdict: Outcome) -> None:
        if member.shift and not member.shift.verdict:
            member.shift.verdict = verdict
        self.pool.kill(member)

    def _rank(self, member: Member) -> None:
        if member.shift and member.pid and not member.reaped:
            score = memory.oom_score(member.shift.begin.grant.allocation, self.settings)
            if score != member.oom_score:
                member.oom_score = score
                with contextlib.suppress(OSError):
                    contain.write(f"/proc/{member.pid}/oom_score_adj", score)

    # What the logs ask of running tasks.

    def hold(self, key: str, held: bool) -> None:
        for member in self._attending(key):
            self.pool.send(member, Hold(key, held))

    def feed(self, key: str, message: Input | Resize | None) -> None:
        for member in self._attending(key):
            self.pool.send(member, Feed(message))

    def running_keys(self) -> set[str]:
        return {run.key for each in self.working.values() if each.shift and (run := each.shift.run)}

    def _attending(self, key: str) -> list[Member]:
        return [
            member
            for member in self.working.values()
            if member.shift and any(run.key == key for run in member.shift.attended_runs)
        ]

    # What the pool says of shepherds.

    def attend(self, member: Member) -> None:
        self.collect(member)
        self._on_change()

    def collect(self, member: Member) -> None:
        outcomes: list[Outcome] = []
        shift, rested = member.shift, None
        # Only news that were read after the order left can show what it came too late for.
        cut = shift and shift.cut_due and not member.outbox
        try:
            for news in member.collect():
                if isinstance(news, Born) and not member.pid:
                    member.pid = news.pid
                    self._loop.call_soon(self._greet, member)
                elif isinstance(news, Rested):
                    rested = news
                    break
                elif shift and (outcome := self._hear(member, shift, news)):
                    outcomes.append(outcome)
        except (ProtocolError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.error("killing a shepherd of %s that talks nonsense: %s", member.user, error)
            member.unparsed, cut = b"", False
            self._condemn(member, Outcome(Ending.LOST, reason="the process that watched it misbehaved"))
        if shift is None:
            return
        if outcomes:
            self._table.finished(shift.begin.grant.id, outcomes, processes.now())
        if rested:
            self._end_shift(member, shift)
            if not rested.usable:
                member.retires_at = 0
            if not member.gone and not member.doomed:
                self.pool.release(member, idle_max=2 * len(self.settings.cpus) + 8)
        elif cut:
            shift.cut_due = False
            self._table.cut(shift.begin.grant.id)

    def mourn(self, member: Member) -> None:
        self.collect(member)
        if shift := member.shift:
            if shift.run and (outcome := self._cause_of_death(member, shift)):
                outcomes = [self._conclude(member, shift, outcome)]
                self._table.finished(shift.begin.grant.id, outcomes, processes.now())
            self._end_shift(member, shift)
        self._on_change()

    def _greet(self, member: Member) -> None:
        if not member.gone:
            self._rank(member)
            self.pool.flush(member)
            self.attend(member)

    def _hear(self, member: Member, shift: Shift, news: News) -> Outcome | None:
        if (run := shift.run) is None:
            return None
        task = shift.task
        match news:
            case Ended():
                return self._conclude(member, shift, news.outcome)
            case Printed() if news.stream in (STDOUT, STDERR) and not task.unkept:
                index = run.indexes[shift.position]
                start, end, task.unkept = self.logs.append(run, index, news.stream, news.data, task.printed)
                task.printed += len(news.data)
                task.output = task.output[0] if task.output else start, end
                if task.unkept:
                    self.pool.send(member, Mute(shift.offset))
            case Accepted():
                shift.accepted, self._false_starts = True, 0
            case Fed():
                self.logs.fed(run.key, news)
            case Stuck():
                self._condemn(member, news.outcome)
            case _:
                pass
        return None

    def _conclude(self, member: Member, shift: Shift, outcome: Outcome) -> Outcome:
        """Add what only the keeper knows, and go on to the next task."""
        task, cell = shift.task, member.cell
        if cell:
            outcome = cell.account(outcome)
            # The kernel kills the shepherd too, but not always before it has seen the task die.
            if not outcome.succeeded and cell.out_of_memory:
                member.retires_at = 0
                reason = memory.reason(cell.memory if cell.reached_limit else 0)
                outcome = structs.replace(outcome, ending=Ending.OUT_OF_MEMORY, reason=reason)
        reason = outcome.reason or (task.unkept and f"some of its output was not kept: {task.unkept}")
        if reason or task.output or task.peak_bytes or outcome.output:
            peak = max(task.peak_bytes, outcome.peak_memory_bytes or 0) or None
            reason = reason and reason[:_REASON_CHARS]
            outcome = structs.replace(outcome, reason=reason, output=task.output, peak_memory_bytes=peak)
        shift.ran |= outcome.ending is not Ending.DECLINED
        shift.advance(outcome.ended or time.time())
        return outcome

    def _end_shift(self, member: Member, shift: Shift) -> None:
        member.shift = None
        del self.working[shift.begin.grant.id]
        for run in shift.attended_runs:
            self.logs.rest(run, shift.ran)
        self._table.rested(shift.begin.grant.id, processes.now())

    def _cause_of_death(self, member: Member, shift: Shift) -> Outcome | None:
        """None if nothing had started, and another shepherd may try."""
        if shift.verdict:
            outcome = shift.verdict
        elif shift.accepted or (member.cell and member.cell.reached_limit):
            outcome = Outcome(Ending.LOST, signal=_KILLED, reason="the process that watched it was killed")
        else:
            self._false_starts += 1
            if self._false_starts < _FALSE_STARTS_MAX:
                return None
            return Outcome(Ending.DECLINED, reason="it cannot start processes; see its keeper's log")
        return structs.replace(outcome, started=outcome.started or shift.task.since, ended=time.time())
