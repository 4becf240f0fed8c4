"""The keeper's shepherds: carries out the table's actions with them, and tells it what came of that.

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
from .orders import (
    Accepted,
    Born,
    Dismiss,
    Ended,
    Fed,
    Feed,
    Hold,
    Mute,
    News,
    Order,
    Printed,
    Rested,
    Stuck,
    Work,
)
from .output import Logs
from .space import Bounds
from .tasks import Table

log = logging.getLogger(__name__)

_SWEEP_S = 0.02
_FALSE_STARTS_MAX = 3
_REASON_CHARS = 1000


class Crew:
    def __init__(
        self, folder: str, table: Table, nursery: Nursery, settings: Settings, on_change: Callable[[], None]
    ) -> None:
        """`on_change` follows events that the crew has given the table by itself."""
        self.settings = settings
        self.members: list[Member] = []
        self.working: dict[int, Member] = {}  # by grant
        self.logs = Logs(f"{folder}/output", self, Bounds())
        self._table = table
        self._nursery = nursery
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._idle: list[Member] = []
        self._retirement: asyncio.TimerHandle | None = None
        self._sweeping = False
        self._false_starts = 0

    def adopt(self, member: Member) -> None:
        """Take over a shepherd from before an upgrade. It runs the old code, so it gets no more work."""
        member.retires_at = 0
        self._enrol(member)
        if shift := member.shift:
            self.working[shift.begin.grant.id] = member
            for run in shift.attended_runs:
                self.logs.begin(run)
                self._send(member, Hold(run.key, False))
                self.logs.begun(run)
        else:
            self._dismiss(member)

    # The table's actions.

    def begin(self, begin: Begin) -> None:
        grant, first = begin.grant, begin.runs[0]
        unpinned = first.program.unpinned or grant.binding in ("env", "pe")
        affinity = () if self.settings.no_pin else self.settings.cpus if unpinned else grant.allocation.cpus
        shift = Shift(begin, Task(time.time()), begin.first)
        member = None
        try:
            member = self._find(first.user, affinity)
            if member.cell:
                member.cell.confine(affinity, grant.allocation.memory)
            for run in shift.attended_runs:
                with self.logs.using(run.key):
                    pass
        except OSError as error:
            if member:
                self._dismiss(member)
            failure = Outcome(Ending.NOT_STARTED, 125, reason=f"its node cannot set it up: {error}")
            self._table.finished(grant.id, [failure], processes.now())
            self._table.rested(grant.id, processes.now())
            return
        member.shift, member.affinity = shift, affinity
        self.working[grant.id] = member
        self._rank(member, shift)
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
            [run.key for run in shift.attended_runs if self.logs.begin(run)],
        )
        self._send(member, work)
        for run in shift.attended_runs:
            self.logs.begun(run)

    def relay(self, order: Extend | Halt | Cut) -> None:
        if (member := self.working.get(order.grant)) and member.shift:
            member.shift.cut_due |= isinstance(order, Cut)
            self._send(member, order)

    def kill(self, order: Kill) -> None:
        if member := self.working.get(order.grant):
            self._kill(member, Outcome(order.ending, signal=signal.SIGKILL.value, reason=order.reason))

    def collect_all(self) -> None:
        for member in list(self.working.values()):
            self._collect(member)

    def dismiss_all(self) -> None:
        while self._idle:
            self._dismiss(self._idle.pop())

    # What the logs ask of running tasks.

    def hold(self, key: str, held: bool) -> None:
        for member in self._attending(key):
            self._send(member, Hold(key, held))

    def feed(self, key: str, message: Input | Resize | None) -> None:
        for member in self._attending(key):
            self._send(member, Feed(message))

    def running_keys(self) -> set[str]:
        return {run.key for each in self.working.values() if each.shift and (run := each.shift.run)}

    def _attending(self, key: str) -> list[Member]:
        shifts = ((member, member.shift) for member in self.working.values())
        return [
            member for member, shift in shifts if shift and any(r.key == key for r in shift.attended_runs)
        ]

    # The pool.

    def _find(self, user: str, affinity: tuple[int, ...]) -> Member:
        fitting = [member for member in self._idle if member.user == user]
        if not fitting:
            return self._enrol(self._nursery.hatch(user))
        member = next((each for each in fitting if each.affinity == affinity), fitting[0])
        self._idle.remove(member)
        return member

    def _enrol(self, member: Member) -> Member:
        self.members.append(member)
        self._loop.add_reader(member.orders, self._answer_bell, member)
        return member

    def _rank(self, member: Member, shift: Shift) -> None:
        score = memory.oom_score(shift.begin.grant.allocation, self.settings)
        if member.pid and not member.reaped and score != member.oom_score:
            member.oom_score = score
            with contextlib.suppress(OSError):
                contain.write(f"/proc/{member.pid}/oom_score_adj", score)

    def _release(self, member: Member, usable: bool) -> None:
        fit = usable and processes.now() < member.retires_at and (not member.cell or member.cell.reusable)
        if fit and len(self._idle) < 2 * len(self.settings.cpus) + 8:
            self._idle.append(member)
            self._plan_retirement()
        else:
            self._dismiss(member)

    def _plan_retirement(self) -> None:
        if self._idle and not self._retirement:
            due = min(member.retires_at for member in self._idle)
            self._retirement = self._loop.call_later(due - processes.now() + 0.01, self._retire)

    def _retire(self) -> None:
        self._retirement = None
        for member in [each for each in self._idle if each.retires_at <= processes.now()]:
            self._idle.remove(member)
            self._dismiss(member)
        self._plan_retirement()

    def _dismiss(self, member: Member) -> None:
        member.dismissed = True
        self._send(member, Dismiss())

    # Talking to a shepherd.

    def _send(self, member: Member, order: Order) -> None:
        if not member.gone:
            member.queue(order)
            if member.pid:  # A newborn must be ranked before it starts anything.
                self._flush(member)

    def _flush(self, member: Member) -> None:
        if not member.flush():
            self._loop.add_writer(member.orders, self._resume_flush, member)
        elif (shift := member.shift) and shift.cut_due:
            shift.cut_due = False
            self._collect(member)
            self._table.cut(shift.begin.grant.id)

    def _resume_flush(self, member: Member) -> None:
        self._loop.remove_writer(member.orders)
        self._flush(member)
        self._on_change()

    def _answer_bell(self, member: Member) -> None:
        try:
            closed = not os.read(member.orders, 4096)
        except BlockingIOError:
            return
        except OSError:
            closed = True
        if closed:
            member.gone = True
            self._loop.remove_reader(member.orders)
            self._loop.remove_writer(member.orders)
            if member in self._idle:
                self._idle.remove(member)
            self._start_sweeping()
        self._collect(member)
        self._on_change()

    def _collect(self, member: Member) -> None:
        outcomes: list[Outcome] = []
        shift, rested = member.shift, None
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
            member.unparsed, rested = b"", None
            self._kill(member, Outcome(Ending.LOST, reason="the process that watched it misbehaved"))
        if shift and outcomes:
            self._table.finished(shift.begin.grant.id, outcomes, processes.now())
        if shift and rested:
            self._end_shift(member, shift)
            if not member.gone and not shift.verdict:
                self._release(member, rested.usable)

    def _greet(self, member: Member) -> None:
        if not member.gone:
            if member.shift:
                self._rank(member, member.shift)
            self._flush(member)
            self._on_change()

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
                    self._loop.call_soon(self._mute, member, shift, shift.offset)
            case Accepted():
                shift.accepted, self._false_starts = True, 0
            case Fed():
                self.logs.fed(run.key, news)
            case Stuck():
                self._kill(member, news.outcome)
            case _:
                pass
        return None

    def _mute(self, member: Member, shift: Shift, offset: int) -> None:
        if member.shift is shift:
            self._send(member, Mute(offset))

    def _conclude(self, member: Member, shift: Shift, outcome: Outcome) -> Outcome:
        """Add what only the keeper knows, and go on to the next task."""
        task = shift.task
        if member.cell:
            outcome = member.cell.account(outcome)
        reason = outcome.reason or (task.unkept and f"some of its output was not kept: {task.unkept}")
        if reason or task.output or task.peak_bytes or outcome.output:
            peak = max(task.peak_bytes, outcome.peak_memory_bytes or 0) or None
            reason = reason and reason[:_REASON_CHARS]
            outcome = structs.replace(outcome, reason=reason, output=task.output, peak_memory_bytes=peak)
        shift.ran |= outcome.ending is not Ending.DECLINED
        if run := shift.run:
            shift.advance(run, outcome.ended or time.time())
        return outcome

    def _end_shift(self, member: Member, shift: Shift) -> None:
        member.shift = None
        del self.working[shift.begin.grant.id]
        for run in shift.attended_runs:
            self.logs.rest(run, shift.ran)
        self._table.rested(shift.begin.grant.id, processes.now())

    # Deaths. The keeper adopts what a dead shepherd leaves, and reports its task once all that is gone.

    def _kill(self, member: Member, verdict: Outcome) -> None:
        if member.shift and not member.shift.verdict:
            member.shift.verdict = verdict
        if member.cell:
            member.cell.kill()
        if not member.pid:
            self._send(member, Dismiss())
        elif not member.reaped:
            os.kill(member.pid, signal.SIGKILL)  # an unreaped child, so the id is still its own
            self._start_sweeping()

    def reap(self) -> None:
        """Due on SIGCHLD. A shepherd's user may stop it, but it has limits to keep."""
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if os.WIFSTOPPED(child[1]):
                    os.kill(child[0], signal.SIGCONT)
                    continue
                self._learn_pids()
                for member in self.members:
                    member.reaped |= member.pid == child[0]
        self._on_change()

    def _learn_pids(self) -> None:
        for member in [each for each in self.members if not each.pid]:
            self._collect(member)

    def _start_sweeping(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(0.002, self._sweep, _SWEEP_S)

    def _sweep(self, pause: float) -> None:
        self.reap()
        dead = [each for each in self.members if each.gone and (each.reaped or not each.pid)]
        dying = [
            each
            for each in self.members
            if each not in dead and (each.gone or (each.shift and each.shift.verdict))
        ]
        strays = self._kill_strays(dying) if any(each.shift for each in dead + dying) else False
        for member in dead:
            if member.cell and member.cell.populated:
                member.cell.kill()
            elif not (member.shift and strays):
                self._bury(member)
        self._sweeping = bool(dying) or any(each.gone for each in self.members)
        if self._sweeping:
            self._loop.call_later(pause, self._sweep, min(pause * 1.2, 1.0))

    def _kill_strays(self, dying: list[Member]) -> bool:
        census = processes.Census()
        self._learn_pids()  # after the census: a newborn leaves the keeper's session only once it is known
        living = {each.pid for each in self.members if not each.reaped and each not in dying}
        children = census.children(os.getpid())
        strays = [each for each in children if each.session != os.getsid(0) and each.pid not in living]
        processes.send(census.families(strays), signal.SIGKILL)
        return any(each.pid not in {member.pid for member in dying} for each in strays)

    def _bury(self, member: Member) -> None:
        self._collect(member)
        if shift := member.shift:
            if shift.run and (outcome := self._cause_of_death(member, shift)):
                self._table.finished(
                    shift.begin.grant.id, [self._conclude(member, shift, outcome)], processes.now()
                )
            self._end_shift(member, shift)
        self.members.remove(member)
        os.close(member.orders)
        os.close(member.news)
        if member.cell:
            member.cell.remove()
        if member.pid and not member.dismissed:
            self._loop.run_in_executor(None, self._nursery.remove_scratch, member.pid)

    def _cause_of_death(self, member: Member, shift: Shift) -> Outcome | None:
        """None if nothing had started, and another shepherd may try."""
        killed = signal.SIGKILL.value
        if shift.verdict:
            outcome = shift.verdict
        elif member.cell and member.cell.out_of_memory:
            limit = member.cell.memory if member.cell.reached_limit else 0
            outcome = Outcome(Ending.OUT_OF_MEMORY, signal=killed, reason=memory.reason(limit))
        elif shift.accepted:
            outcome = Outcome(Ending.LOST, signal=killed, reason="the process that watched it was killed")
        else:
            self._false_starts += 1
            if self._false_starts < _FALSE_STARTS_MAX:
                return None
            return Outcome(
                Ending.NOT_STARTED, 125, reason="its node cannot start processes; see its keeper's log"
            )
        return structs.replace(outcome, started=outcome.started or shift.task.since, ended=time.time())
