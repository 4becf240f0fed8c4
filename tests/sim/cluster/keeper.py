"""Stands where the keeper's process does, around the real table. Runners keep `actions.py`'s contracts."""

from collections import deque
from math import inf

import msgspec

from covey.agent.keeper.actions import Begin, Cut, Extend, Halt, Kill, Record, Store, Tell
from covey.agent.keeper.control import Condition, Resync
from covey.agent.keeper.tasks import Table
from covey.protocol.grants import ToKeeper
from covey.protocol.job import Ending, Outcome

from ..ledger_faults import require
from .wire import End

_JOURNAL_RETRY_S = 2.0
_HURRIED_S = 0.2  # once the faults have stopped, long tasks would only cost time
_from_agent = msgspec.msgpack.Decoder(ToKeeper | Resync)
_record = msgspec.msgpack.Decoder(Record)


class Journal:
    def __init__(self, host):
        self._world = host.world
        self.disk = host.folder.ledger.disk  # only for whether it is slow or full
        self.records = []
        self.durable = 0

    def append(self, records):
        self.records += map(msgspec.msgpack.encode, records)

    def sync(self, count):
        self.durable = max(self.durable, count)

    def rewrite(self, records):
        self.records, self.durable = [], 0
        self.append(records)
        self.sync(len(self.records))

    def lose_unsynced(self):
        random = self._world.random
        del self.records[random.choice((self.durable, random.randint(self.durable, len(self.records)))) :]


class Keeper:
    def __init__(self, host):
        self.host, self.process, self._journal = host, host.keeper_process, host.journal
        identity = f"{host.world.random.getrandbits(64):016x}"
        self.table = Table.recovered(identity, map(_record.decode, self._journal.records))
        self._agent = self._trouble = None
        self._step_due = False
        self._tick_at = inf
        self._rewrite_journal()

    def accept(self):
        if self._agent:
            self._agent.close()
        self._agent = End(self.host, self.process, _from_agent, self._receive, lambda _: None)
        self.process.after(0, self._send_condition)
        return self._agent

    def _receive(self, _, message):
        if isinstance(message, Resync):
            self.table.resync()
        else:
            self.table.receive(message, self.host.uptime)
        if not self._step_due:
            self._step_due = True
            self.process.after(0, self._step)

    def _step(self):
        self._step_due = False
        while actions := self.table.actions(self.host.uptime):
            for action in actions:
                self._carry_out(action)
        if (deadline := self.table.deadline()) is not None and deadline < self._tick_at:
            self._tick_at = deadline
            self.process.after(deadline - self.host.uptime + 0.001, self._keep_time, deadline)

    def _keep_time(self, deadline):
        if deadline == self._tick_at:
            self._tick_at = inf
            for runner in list(self.host.runners.values()):
                self._collect(runner)
            self.table.tick(self.host.uptime)
            self._step()

    def _carry_out(self, action):
        runners = self.host.runners
        match action:
            case Store():
                self._store(action)
            case Tell():
                if self._agent:
                    self._agent.send(action.message)
            case Begin():
                require(action.grant.id not in runners, "a grant has one runner")
                runners[action.grant.id] = Runner(self, action)
            case _ if action.grant not in runners:
                pass
            case Extend():
                runners[action.grant].extend(action.until)
            case Halt():
                runners[action.grant].halt(action)
            case Cut():
                runners[action.grant].keep = min(runners[action.grant].keep, action.keep)
                self._collect(runners[action.grant])
                self.table.cut(action.grant)
            case Kill():
                runners[action.grant].kill(action)

    def hear(self, runner):
        self._collect(runner)
        self._step()

    def _collect(self, runner):
        runner.calling = False
        if runner.news:
            news, runner.news = runner.news, []
            self.table.finished(runner.grant.id, news, self.host.uptime)
        if runner.resting and self.host.runners.get(runner.grant.id) is runner:
            del self.host.runners[runner.grant.id]
            self.table.rested(runner.grant.id, self.host.uptime)

    # The journal

    def _store(self, store):
        journal = self._journal
        if journal.disk.failing:
            self._fail()
        if not self._trouble:
            journal.append(store.records)
        if store.sync and not self._trouble:
            journal.sync(len(journal.records))
        self.table.stored(not self._trouble, self.host.uptime)

    def _fail(self):
        if not self._trouble:
            self._trouble = "its keeper cannot write its journal"
            self._send_condition()
            self.process.after(_JOURNAL_RETRY_S, self._rewrite_journal)

    def _rewrite_journal(self):
        if not self._journal.disk.failing:
            self._journal.rewrite(self.table.records())
            self._trouble = None
            self._send_condition()
        elif self._trouble:
            self.process.after(_JOURNAL_RETRY_S, self._rewrite_journal)
        else:
            self._fail()

    def _send_condition(self):
        if self._agent:
            self._agent.send(Condition(0, 0, self._trouble, None))


class Runner:
    """A shepherd and its tasks. It goes on while its keeper is frozen, and starts nothing once it is dead."""

    def __init__(self, keeper, begin):
        self.grant = begin.grant
        self.keep = inf
        self.news = []
        self.resting = self.calling = False
        self.wedged = False  # it does nothing until it is woken or killed
        self._postponed = []
        self._keeper, self._host, self._world = keeper, keeper.host, keeper.host.world
        self._judge = keeper.host.cluster.judge
        self._check, self._offset = begin.check, begin.first
        self._tasks = deque((run, at) for run in begin.runs for at in range(len(run.indexes)))
        self._halts = []
        self._life = self._verdict = self._natural_end = None
        self._started = self._host.wall
        self._until = inf
        if begin.until is not None:
            self.extend(begin.until)
        self._after(2e-4, self._next)

    def extend(self, until):
        self._until = until
        self._after(until - self._host.uptime, self._end_lease, until)

    def _end_lease(self, until):
        if until == self._until and self._life:
            self._condemn(self._life, Ending.LEASE_EXPIRED, "its lease ran out", at_once=True)

    def halt(self, halt):
        self._do(self._halt, halt)

    def _halt(self, halt):
        self._halts.append(halt)
        if self._life and halt.first <= self._offset < halt.stop:
            self._condemn(self._life, halt.ending, halt.reason, halt.at_once)

    def kill(self, kill):
        if not self.resting:
            if self._life:
                self._judge.killed(self._life, kill.ending)
            if self._tasks:
                self.news.append(
                    Outcome(kill.ending, None, 9, self._started, self._host.wall, reason=kill.reason)
                )
            self.destroy()
            self._call()

    def hurry(self):
        if self._life:
            self._after(5 * _HURRIED_S * self._world.random.random(), self._exit, *self._natural_end)

    def wedge(self):
        # With its keeper dead or frozen too, nobody would be left to keep a lease.
        self.wedged = self._until == inf

    def unwedge(self):
        if self.wedged:
            self.wedged = False
            for action, arguments in self._postponed:
                action(*arguments)
            self._postponed = []

    def _after(self, delay, action, *arguments):
        self._world.after(delay, self._do, action, *arguments)

    def _do(self, action, *arguments):
        if self.wedged:
            self._postponed.append((action, arguments))
        else:
            action(*arguments)

    def destroy(self):
        self.resting = True
        if self._life:
            self._judge.ended(self._life, None)
            self._life = None

    def _next(self):
        if self.resting:
            return
        halted = any(halt.first <= self._offset < halt.stop for halt in self._halts)
        orphan = self._host.keeper is not self._keeper
        if (
            not self._tasks
            or self._offset >= self.keep
            or halted
            or orphan
            or self._host.uptime >= self._until
        ):
            self._rest()
            return
        run, at = self._tasks[0]
        plan = self._judge.plan_of(run)
        if self._host.name in plan.lacking:
            self.news.append(Outcome(Ending.DECLINED, reason="no such directory"))
            self._rest()
        elif self._check:
            self._rest()
        else:
            self._life = life = self._judge.started(self._host, self.grant, run, at)
            self._verdict, self._started = None, self._host.wall
            seconds, code = plan.behaviour(self._world.random)
            self._natural_end = life, code
            if self._host.cluster.workload.stopped:
                seconds = min(seconds, _HURRIED_S * self._world.random.random())
            self._after(seconds, self._exit, life, code)
            if (limit := run.program.time_limit) is not None and limit < seconds:
                self._after(limit, self._condemn, life, Ending.TIME_LIMIT, "it ran too long")

    def _condemn(self, life, ending, reason, at_once=False):
        if life is self._life:
            self._judge.killed(life, ending)
            self._verdict = self._verdict or (ending, reason)
            # It may catch the signal, and exit with 0.
            self._after(0 if at_once else life.plan.grace, self._exit, life, 0)

    def _exit(self, life, code):
        if life is not self._life:
            return
        ending, reason = self._verdict or (Ending.EXITED, None)
        self._judge.ended(life, None if self._verdict else code)
        self._life = None
        self.news.append(Outcome(ending, code, None, self._started, self._host.wall, reason=reason))
        self._tasks.popleft()
        self._offset += 1
        self._call(0.01)
        self._next()

    def _rest(self):
        self.resting, self.calling = True, False
        self._call()

    def _call(self, delay=0.0):
        if not self.calling and self._host.keeper is self._keeper:
            self.calling = True
            self._keeper.process.after(delay, self._keeper.hear, self)
