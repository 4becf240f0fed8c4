"""The promises of the grant table, under seeded random events and faults."""

import random
from collections import Counter

import pytest

from covey.agent.keeper.tasks import HAND_BACK_S, SYNC_AFTER_S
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
from covey.protocol.job import Allocation, Ending, Outcome, Program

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
        self.keeper, self.repeatable = "keeper0", []

    def send(self, message):
        if isinstance(message, Grant) and message.id not in self.grants:
            self.grants[message.id], self.outcomes[message.id] = message, []
            self.repeatable.append(message)
            self.kept[message.id] = sum(len(run.indexes) for run in message.runs)
        self.node.table.receive(message, self.node.now)
        self.node.step()

    def lease_of(self, id, offset):
        return [run.lease for run in self.grants[id].runs for _ in run.indexes][offset]

    def started(self, id, offset):
        assert (id, offset) not in self.starts, "ran twice"
        assert (id, offset) not in self.stopped, "started after its stop"
        assert offset < self.kept[id], "started after it was handed back"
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
        beyond = report.outcomes[max(self.kept[id] - report.first, 0) :]
        assert all(each.ending is Ending.LOST for each in beyond), (
            "an outcome for a task that was handed back"
        )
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
        self.node.table.resync()
        self.node.step()
        inventory = next(each for each in reversed(self.messages) if isinstance(each, Inventory))
        for id in set(self.grants) - self.closed - {report.grant for report in inventory.reports}:
            assert inventory.keeper != self.keeper, "a living keeper forgot a grant"
            done = len(self.outcomes[id])
            self.record(Report(id, done, [Outcome(Ending.LOST)] * (self.kept[id] - done), closed=True))
        if inventory.keeper != self.keeper:
            self.keeper, self.repeatable = inventory.keeper, []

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
            case "repeat" if self.repeatable:
                self.send(pick.choice(self.repeatable))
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
            case "break_disk":
                node.disk_works = False
            case "repair_disk":
                node.repair_disk()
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
    "break_disk": 0.2,
    "repair_disk": 10,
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
            leader.node.pass_time(SYNC_AFTER_S)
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
    leader.renew()
    leader.node.move(message.id)
    return leader


def test_a_long_task_hands_back_the_rest():
    leader = running(grant(1, 5))
    leader.node.pass_time(HAND_BACK_S)
    assert leader.messages == [Report(1, 0, [], keep=1)]
    leader.node.crash(0)
    leader.resync()
    assert [outcome.ending for outcome in leader.outcomes[1]] == [Ending.LOST]


@pytest.mark.parametrize("recorded", [False, True])
def test_only_an_outcome_that_the_ledger_has_not_taken_is_synced(recorded):
    leader = running(grant(1, 1))
    leader.node.pass_time(5)
    leader.settle()
    if recorded:
        leader.send(Recorded(1, 1, True))
    leader.node.pass_time(SYNC_AFTER_S)
    assert bool(leader.node.durable) != recorded
    leader.node.crash(0)
    leader.resync()
    kept = [each.succeeded for report in leader.messages[-1].reports for each in report.outcomes]
    assert kept == ([] if recorded else [True])


def test_a_grant_that_cannot_be_stored_is_handed_back():
    leader = Leader()
    leader.node.disk_works = False
    leader.send(grant(1, 3))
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
    assert leader.renews
    assert 2 not in leader.node.runners
