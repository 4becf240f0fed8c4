"""The promises of the grant table, under seeded random events and faults."""

import random
from collections import Counter

import pytest

from covey.agent.keeper.actions import Took
from covey.agent.keeper.tasks import HAND_BACK_S
from covey.protocol.grants import (
    GangHost,
    Grant,
    Inventory,
    Recall,
    Recorded,
    Renew,
    Renewed,
    Report,
    Run,
    Start,
    Stop,
)
from covey.protocol.job import Allocation, Ending, Program

from .world import Node

LEASE_S = 10.0


def grant(id, *sizes, lease=None, gang=False, time_limit=None):
    program = Program((b"true",), b"/", time_limit=time_limit)
    runs = [Run(1, "key", "me", program, 0, list(range(size)), lease=lease) for size in sizes]
    return Grant(id, Allocation((0,)), [b""], runs, gang=[GangHost("a", Allocation((0,)))] * gang)


class Leader:
    """Sends what a leader may, and checks all that the node says and does."""

    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.node = Node(self.hear, self.started)
        self.grants, self.outcomes, self.kept = {}, {}, {}
        self.closed, self.released, self.starts, self.stopped = set(), set(), set(), set()
        self.messages, self.renews = [], []
        self.renewed = None
        self.disk_failed = False

    def send(self, message):
        if isinstance(message, Grant) and message.id not in self.grants:
            self.grants[message.id], self.outcomes[message.id] = message, []
            self.kept[message.id] = sum(len(run.indexes) for run in message.runs)
        self.node.table.receive(message, self.node.now)
        self.node.step()

    def sync(self, ok=True):
        self.disk_failed |= not ok
        self.node.finish_sync(ok)
        self.node.step()

    def lease_of(self, id, offset):
        return [run.lease for run in self.grants[id].runs for _ in run.indexes][offset]

    def started(self, id, offset):
        assert (id, offset) not in self.starts, "ran twice"
        assert (id, offset) not in self.stopped, "started after its stop"
        assert offset < self.kept[id], "started after it was handed back"
        assert any(isinstance(each, Took) and each.grant == id for each in self.node.durable)
        assert not self.grants[id].gang or id in self.released
        self.starts.add((id, offset))
        self.check_leases()

    def check_leases(self):
        for id, runner in self.node.runners.items():
            if runner.running and (lease := self.lease_of(id, runner.offset)):
                assert self.node.now < self.renewed + lease, "alive past its lease"

    def hear(self, message):
        self.messages.append(message)
        if isinstance(message, Renew):
            self.renews.append(message.sent)
        elif isinstance(message, Report):
            self.record(message)
        else:
            for report in message.reports:
                self.record(report)

    def record(self, report):
        id, known = report.grant, self.outcomes[report.grant]
        assert report.first <= len(known), "a gap in the outcomes"
        end = report.first + len(report.outcomes)
        assert end <= self.kept[id] or self.disk_failed, "an outcome for a task that was handed back"
        if id in self.closed:
            return
        for offset, outcome in enumerate(report.outcomes, report.first):
            assert not outcome.succeeded or (id, offset) in self.starts
        known += report.outcomes[len(known) - report.first : self.kept[id] - report.first]
        if report.closed:
            self.closed.add(id)
            self.kept[id] = len(known)
        elif report.keep is not None:
            self.kept[id] = min(self.kept[id], report.keep)
        assert all(offset < self.kept[id] for each, offset in self.starts if each == id), (
            "ran, yet handed back"
        )

    def resync(self):
        seen = len(self.messages)
        self.node.table.resync()
        self.node.step()
        while not (inventories := [each for each in self.messages[seen:] if isinstance(each, Inventory)]):
            self.sync()
        for id in set(self.grants) - self.closed - {report.grant for report in inventories[0].reports}:
            self.record(Report(id, 0, [], closed=True))  # It never arrived, so it is placed again.
            self.grants[id] = None

    def act(self):
        pick, node = self.random, self.node
        id = pick.choice([*(id for id in self.grants if id not in self.closed), 10_000])
        runner = pick.choice([*node.runners, None])
        match pick.choices(*zip(*WEIGHTS.items(), strict=True))[0]:
            case "grant":
                gang = pick.random() < 0.15
                sizes = [1] if gang else [pick.randint(1, 4) for _ in range(pick.randint(1, 3))]
                message = grant(len(self.grants) + 1, *sizes, gang=gang, time_limit=pick.choice([None, 5]))
                for run in message.runs:
                    run.lease = pick.choice([None, None, LEASE_S])
                self.send(message)
            case "repeat" if self.grants and (message := pick.choice(list(self.grants.values()))):
                self.send(message)
            case "stop":
                first, count = pick.randint(0, 5), pick.randint(1, 4)
                self.stopped.update((id, offset) for offset in range(first, first + count))
                self.send(Stop(id, first, count, Ending.CANCELLED, "cancelled"))
            case "recall":
                self.send(Recall(id))
            case "start":
                self.released.add(id)
                self.send(Start(id))
            case "record" if self.grants:
                id = pick.choice(list(self.grants))
                self.send(Recorded(id, len(self.outcomes[id]), id in self.closed))
            case "renew":
                self.renew()
            case "sync":
                self.sync(pick.random() < 0.99)
            case "move" if runner:
                node.move(runner, decline=pick.random() < 0.03)
            case "collect" if runner:
                node.collect(runner)
            case "wedge" if runner and any(run.lease for run in node.runners[runner].begin.runs):
                node.runners[runner].wedged = True
            case "kill" if runner:
                node.kill_runner(runner)
            case "time":
                node.pass_time(pick.choice([0.01, 0.01, 0.1, 0.3, 3, 12]))
            case "crash":
                node.crash(pick.randint(0, len(node.cached)))
                self.resync()
            case "upgrade":
                node.upgrade()
                self.resync()
        node.step()
        self.check_leases()

    def renew(self):
        if self.renews:
            self.renewed = self.renews.pop()
            self.renews.clear()
            self.send(Renewed(self.renewed))

    def settle(self):
        for _ in range(200):
            self.sync()
            self.renew()
            for id in set(self.grants) - self.closed:
                self.released.add(id)
                self.send(Start(id))
            for id in list(self.node.runners):
                if self.node.runners[id].wedged:
                    self.node.kill_runner(id)
                else:
                    self.node.move(id)
                    self.node.collect(id)
            self.node.step()
            if self.closed == set(self.grants):
                return
            self.node.pass_time(0.05)


WEIGHTS = {
    "grant": 6,
    "repeat": 1,
    "stop": 2,
    "recall": 1,
    "start": 3,
    "record": 4,
    "renew": 4,
    "sync": 10,
    "move": 40,
    "collect": 10,
    "wedge": 0.5,
    "kill": 0.5,
    "time": 4,
    "crash": 0.5,
    "upgrade": 0.5,
}


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 1500), marks=pytest.mark.slow)])
def test_promises_hold_under_random_faults(seeds):
    endings = Counter()
    for seed in seeds:
        leader = Leader(seed)
        try:
            for _ in range(300):
                leader.act()
            leader.settle()
            assert leader.closed == set(leader.grants), "a grant never closed"
            for id, outcomes in leader.outcomes.items():
                leader.send(Recorded(id, len(outcomes), True))
                endings.update(outcome.ending for outcome in outcomes)
            assert len(leader.node.table.records()) == 1, "something was not forgotten"
            assert leader.node.table.deadline() is None
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert set(endings) >= {
        Ending.EXITED,
        Ending.CANCELLED,
        Ending.DECLINED,
        Ending.LOST,
        Ending.LEASE_EXPIRED,
    }


def running(message):
    leader = Leader()
    leader.send(message)
    leader.sync()
    leader.renew()
    leader.node.move(message.id)
    return leader


def test_a_long_task_hands_back_the_rest_once_that_is_on_disk():
    leader = running(grant(1, 5))
    leader.node.pass_time(HAND_BACK_S)
    assert leader.messages == []
    leader.sync()
    assert leader.messages == [Report(1, 0, [], keep=1)]
    leader.node.crash(0)
    leader.resync()
    assert [outcome.ending for outcome in leader.outcomes[1]] == [Ending.LOST]


def test_a_grant_that_cannot_be_stored_is_handed_back():
    leader = Leader()
    leader.send(grant(1, 3))
    leader.sync(ok=False)
    leader.sync(ok=False)
    assert leader.messages == [Report(1, 0, [], closed=True)]
    assert not leader.node.runners


def test_a_stop_in_the_middle_skips_only_those_tasks():
    leader = running(grant(1, 5))
    leader.send(Stop(1, 2, 2, Ending.CANCELLED, "cancelled"))
    for _ in range(8):
        leader.node.move(1) if 1 in leader.node.runners else None
        leader.node.collect(1) if 1 in leader.node.runners else None
        leader.node.step()
    assert [outcome.succeeded for outcome in leader.outcomes[1]] == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("options", "ending"),
    [({"time_limit": 5}, Ending.TIME_LIMIT), ({"lease": LEASE_S}, Ending.LEASE_EXPIRED)],
)
def test_the_keeper_steps_in_for_a_stuck_runner(options, ending):
    leader = running(grant(1, 1, **options))
    leader.node.runners[1].wedged = True
    leader.node.pass_time(60)
    assert [outcome.ending for outcome in leader.outcomes[1]] == [ending]


def test_only_leased_tasks_cause_renewals():
    leader = running(grant(1, 1))
    leader.node.pass_time(60)
    assert not leader.renews
    leader.send(grant(2, 1, lease=LEASE_S))
    leader.sync()
    assert leader.renews
    assert 2 not in leader.node.runners
