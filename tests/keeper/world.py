"""The grant table with a fake disk and fake shepherds, which keep the contracts of `actions.py`."""

import itertools
import math
from dataclasses import dataclass, field

import msgspec

from covey.agent.keeper.actions import Begin, Cut, Extend, Halt, Kill, Store, Tell
from covey.agent.keeper.tasks import State, Table
from covey.protocol.job import Ending, Outcome


@dataclass
class Runner:
    begin: Begin
    offset: int
    limit: int
    until: float
    running: bool = False
    verdict: Ending = Ending.EXITED
    halts: list = field(default_factory=list)
    news: list = field(default_factory=list)
    resting: bool = False
    wedged: bool = False  # it does nothing more until it is killed


class Node:
    """Nothing happens by itself: the caller chooses when the disk fails and when each runner moves."""

    def __init__(self, on_message, on_start):
        self.now = 0.0
        self.table = Table.recovered("keeper0", [])
        self._keepers = itertools.count(1)
        self.durable, self.cached = [], []
        self.disk_works = True
        self.runners = {}
        self.on_message, self.on_start = on_message, on_start

    def step(self):
        while actions := self.table.actions(self.now):
            for action in actions:
                self._carry_out(action)

    def _carry_out(self, action):
        match action:
            case Store():
                if self.disk_works:
                    self._store(action)
                self.table.stored(self.disk_works, self.now)
            case Tell():
                self.on_message(action.message)
            case Begin():
                assert action.grant.id not in self.runners
                limit = action.first + sum(len(run.indexes) for run in action.runs)
                self.runners[action.grant.id] = Runner(action, action.first, limit, action.until or math.inf)
            case _ if action.grant not in self.runners:
                pass
            case Extend():
                self.runners[action.grant].until = action.until
            case Halt():
                runner = self.runners[action.grant]
                runner.halts.append(action)
                if runner.running and action.first <= runner.offset < action.stop:
                    runner.verdict = action.ending
            case Cut():
                runner = self.runners[action.grant]
                runner.limit = min(runner.limit, action.keep)
                self.collect(action.grant)
                self.table.cut(action.grant)
            case Kill():
                self.kill_runner(action.grant, action.ending)

    def _store(self, action):
        self.cached += msgspec.msgpack.decode(
            msgspec.msgpack.encode(action.records), type=Store.__annotations__["records"]
        )
        if action.sync:
            self.durable, self.cached = self.durable + self.cached, []

    def repair_disk(self):
        if not self.disk_works:
            self.durable, self.cached, self.disk_works = self.table.records(), [], True

    def move(self, grant, decline=False):
        """The runner ends its task, or starts the next, or rests."""
        runner = self.runners[grant]
        if runner.resting or runner.wedged:
            return
        halted = any(halt.first <= runner.offset < halt.stop for halt in runner.halts)
        if runner.running:
            self._end_task(runner, runner.verdict)
        elif runner.offset >= runner.limit or halted or self.now >= runner.until:
            runner.resting = True
        elif decline:
            self._end_task(runner, Ending.DECLINED)
            runner.resting = True
        elif runner.begin.check:
            runner.resting = True
        else:
            runner.running, runner.verdict = True, Ending.EXITED
            self.on_start(grant, runner.offset)

    def _end_task(self, runner, ending):
        runner.news.append(Outcome(ending, 0 if runner.running else None))
        runner.running = False
        runner.offset += 1

    def collect(self, grant):
        runner = self.runners[grant]
        if runner.news:
            news, runner.news = runner.news, []
            self.table.finished(grant, news, self.now)
        if runner.resting:
            del self.runners[grant]
            self.table.rested(grant, self.now)

    def kill_runner(self, grant, ending=Ending.LOST):
        runner = self.runners[grant]
        if not runner.resting and runner.offset < runner.begin.first + sum(
            len(run.indexes) for run in runner.begin.runs
        ):
            self._end_task(runner, ending)
        runner.resting = True
        self.collect(grant)

    def pass_time(self, seconds):
        end = self.now + seconds
        while (deadline := self.table.deadline()) is not None and deadline <= end:
            self._set_clock(max(deadline, self.now))
            for grant in list(self.runners):
                self.collect(grant)
            self.table.tick(self.now)
            self.step()
        self._set_clock(end)

    def _set_clock(self, now):
        self.now = now
        for runner in self.runners.values():
            if runner.running and not runner.wedged and now >= runner.until:
                self._end_task(runner, Ending.LEASE_EXPIRED)
                runner.resting = True

    def crash(self, surviving):
        """All processes die, and only so many of the unsynced records survive."""
        self.table = Table.recovered(f"keeper{next(self._keepers)}", self.durable + self.cached[:surviving])
        self.durable, self.cached, self.runners = self.table.records(), [], {}

    def upgrade(self):
        self.table = Table(msgspec.msgpack.decode(msgspec.msgpack.encode(self.table.state()), type=State))
