"""Bugs are planted in the shipped code, one at a time, and the simulation must name the rule that breaks."""

import pytest
from msgspec.structs import replace

from covey.agent.keeper.tasks import Table as KeeperTable
from covey.coordinator import absence
from covey.coordinator.jobs import attempts, checkpoint, commands
from covey.coordinator.leader import Leader
from covey.coordinator.ledger.raft import Raft
from covey.coordinator.ledger.replica import Replica as LedgerReplica
from covey.coordinator.requests.jobs import JobRequests
from covey.coordinator.tracking import Tracker
from covey.coordinator.turn import Turn
from covey.protocol.grants import Grant
from covey.protocol.job import Outcome

from .cluster.run import simulate
from .ledger_faults import Violation

pytestmark = pytest.mark.slow

BUGS = []


def bug(*rules, faults):
    def register(plant):
        BUGS.append(pytest.param(plant, rules, faults, id=plant.__name__))

    return register


def wrap(patch, owner, name):
    """Replaces a function with the decorated one, which gets the original first."""
    original = getattr(owner, name)
    return lambda wrapper: patch.setattr(owner, name, lambda *arguments: wrapper(original, *arguments))


@bug("all voters commit the same entries", faults=("power_cut", "slow_disk"))
def the_ledger_does_not_wait_for_its_fsync(patch):
    patch.setattr(LedgerReplica, "written", lambda *_: None)

    @wrap(patch, LedgerReplica, "advance")
    def _(advance, self, now):
        if (work := advance(self, now)).write:
            self.raft.written(now)
            work.again = True
        return work


@bug("all voters commit the same entries", "has been succeeded", faults=("pause", "partition"))
def a_follower_accepts_an_old_term(patch):
    @wrap(patch, Raft, "receive")
    def _(receive, self, node, message, now):
        if message.term < self.term and not self.leading:
            self.promise = replace(self.promise, term=message.term)
        receive(self, node, message, now)


@bug("only a committed grant is dispatched", faults=("pause",))
def grants_leave_before_their_commit(patch):
    @wrap(patch, Turn, "send")
    def _(send, self, session, message):
        if isinstance(message, Grant):
            self.immediate.append((session, message))
        else:
            send(self, session, message)


@bug("the old attempt is dead", "on record as dead is dead", faults=("strand",))
def the_keeper_ignores_a_lease(patch):
    patch.setattr(KeeperTable, "_lease_end", lambda *_: None)


@bug("the old attempt is dead", "on record as dead is dead", faults=("strand",))
def the_leader_does_not_wait_for_a_lease(patch):
    patch.setattr(absence, "CLOCK_DRIFT", 0.0)


@bug("no more often than its owner asked", "its own attempt number", faults=("reboot",))
def a_new_keeper_is_taken_for_the_old_one(patch):
    @wrap(patch, Tracker, "inventory")
    def _(inventory, self, session, message):
        inventory(self, session, replace(message, keeper="the same"))


@bug("a token makes one job", faults=("crash_agent",))
def tokens_are_not_looked_up(patch):
    patch.setattr(JobRequests, "known", lambda *_: {})


@bug("results are true", faults=("step_clock",))
def a_killed_task_that_exits_with_0_succeeds(patch):
    patch.setattr(Outcome, "succeeded", property(lambda self: self.exit_code == 0))


@bug("promised twice", faults=("crash_coordinator",))
def a_new_leader_forgets_what_is_booked(patch):
    @wrap(patch, Leader, "prepare")
    def _(prepare, self, steps):
        self._unbooked.clear()
        return prepare(self, steps)


@bug("own troubles kill no work", faults=("crash_agent",))
def a_node_that_reconnects_is_emptied(patch):
    @wrap(patch, Tracker, "inventory")
    def _(inventory, self, session, message):
        inventory(self, session, message)
        for grant in self.grants_on(session.node):
            self._turn.do(commands.Evict(grant.id, "it was away"))


@bug("a checkpoint and the entries after it", "tables agree", faults=("strand",))
def a_checkpoint_misses_a_change(patch):
    @wrap(patch, checkpoint, "cut")
    def _(cut, state):
        state.unsaved.nodes -= {id for id, node in state.nodes.items() if node.away_since and node.keeper}
        return cut(state)


@bug("all work ends", faults=("step_clock",))
def a_failed_task_never_leaves_its_back_off(patch):
    patch.setattr(attempts, "_back_off", lambda *_: None)


@pytest.mark.parametrize(("plant", "rules", "faults"), BUGS)
def test_a_planted_bug_is_caught(plant, rules, faults, monkeypatch):
    plant(monkeypatch)
    others = []
    for seed in range(500):
        try:
            simulate(seed, only=faults)
        except Exception as error:
            if isinstance(error, Violation) and any(rule in str(error) for rule in rules):
                return
            others.append(f"{seed}: {error!r}")  # the code's own checks may trip first
    pytest.fail(f"no seed broke {rules}; other failures: {others[:5]}")
