"""Particular histories of a simulated cluster. The simulation's own checks run throughout."""

import pytest

from covey.coordinator.jobs import cells
from covey.protocol import local
from covey.protocol.job import JobSpec, Needs, Program

from .cluster.run import Cluster
from .cluster.workload import Plan


class Case:
    def __init__(self):
        self.cluster = Cluster(seed=1, size=3)
        self.world, self.books = self.cluster.world, self.cluster.judge.books
        self.cluster.workload.picky = True
        self.cluster.form()
        self.until(lambda: self.cluster.redundant() and len(self.books.table.nodes) == 3)

    def until(self, condition):
        assert self.world.run(60, condition)

    def submit(self, kind, failing=0.0, **options):
        token = f"token{len(self.cluster.judge.plans)}"
        spec = JobSpec(token, "job", Program((kind, token.encode()), b"/"), lost_after=3.5, **options)
        self.cluster.workload.enqueue([plan := Plan(spec, "ann", failing)])
        self.until(lambda: plan.id)
        return plan

    def control(self, plan, action):
        """Gives the refusal, if any."""
        answers = []
        self.cluster.workload.control(plan, action, then=answers.extend)
        self.until(lambda: answers)
        return answers[0] and answers[0].message

    def progress(self, plan):
        return self.books.job(plan.id).progress

    def ending(self, plan):
        self.until(lambda: self.progress(plan).concluded)
        return self.progress(plan).final_state

    def strand(self, host):
        self.cluster.cuts["case"] = (
            [host],
            [other for other in self.cluster.present if other is not host],
            True,
        )
        self.cluster.apply_cuts()

    def heal(self):
        self.cluster.cuts.clear()
        self.cluster.apply_cuts()


@pytest.fixture
def case():
    case = Case()
    yield case
    case.cluster.close()


def run_on_stranded_node(case):
    plan = case.submit(b"long")
    case.until(lambda: plan.lives)
    life = plan.lives[0][0]
    (runner,) = life.host.runners.values()
    runner.wedge()  # so that it runs for as long as the test likes
    case.strand(life.host)
    return plan, life, runner


@pytest.mark.parametrize("lost_first", [True, False])
def test_a_task_cancelled_on_a_silent_node_is_retried_only_once_it_is_dead(case, lost_first):
    plan, life, runner = run_on_stranded_node(case)
    case.until(lambda: not lost_first or case.progress(plan).tally[cells.SILENT])
    case.control(plan, "cancel")
    assert case.ending(plan) == "cancelled" and life.alive
    assert "--lost" in case.control(plan, "retry")
    case.heal()
    runner.unwedge()
    case.until(lambda: not case.books.table.grants)
    assert case.control(plan, "retry") is None
    assert case.ending(plan) == "succeeded"


def test_a_retried_job_waits_for_its_dependency_again(case):
    first = case.submit(b"medium", failing=1.0)
    second = case.submit(b"short", after_ok=(first.id,))
    assert (case.ending(first), case.ending(second)) == ("failed", "cancelled")
    assert f"covey retry {first.id}" in case.control(second, "retry")
    first.failing = 0.0
    assert case.control(first, "retry") is None
    assert case.control(second, "retry") is None
    assert case.progress(second).waiting_for == (first.id,)
    assert (case.ending(first), case.ending(second)) == ("succeeded", "succeeded")


def test_a_gang_that_has_not_started_outlives_a_power_cut(case):
    case.cluster.present[0].keeper_process.pause()
    plan = case.submit(b"short", gang=3)
    case.until(lambda: len(case.books.table.grants) == 3)
    for host in case.cluster.present:
        host.power_off()
    for host in case.cluster.present:
        host.power_on()
    assert case.ending(plan) == "succeeded"


def test_a_gang_that_has_not_started_is_not_lost_with_a_dead_keeper(case):
    case.cluster.present[0].keeper_process.pause()
    plan = case.submit(b"short", gang=3)
    case.until(lambda: len(case.books.table.grants) == 3)
    case.cluster.leader.host.kill_coordinator()
    case.world.run(8)
    assert case.progress(plan).ended is None
    case.cluster.present[0].keeper_process.resume()
    assert case.ending(plan) == "succeeded"


def test_a_forgotten_node_that_returns_ends_its_tasks_before_it_gets_more(case):
    plan, life, _ = run_on_stranded_node(case)
    case.cluster.judge.disowned.add(life.host.id)
    case.until(lambda: case.progress(plan).tally[cells.SILENT])
    case.cluster.workload.ask("root", local.Maintain("forget", life.host.name))
    assert case.ending(plan) == "lost"
    needs = Needs(millicpus=0, hosts=(life.host.name,))
    follower = case.submit(b"short", needs=needs, queue_anyway=True)
    case.heal()
    assert case.ending(follower) == "succeeded"
    assert not life.alive


def test_a_clock_that_is_set_back_does_not_lengthen_back_offs(case):
    plan = case.submit(b"medium", failing=1.0, retries=1, array=((1, 3, 1),))
    case.until(lambda: case.progress(plan).tally[cells.BACKOFF] == 3)
    case.cluster.leader.host.clock_error -= 3600
    assert case.world.run(10, lambda: case.progress(plan).concluded)


def test_the_founders_settings_outlive_a_crash_before_the_first_commit():
    cluster = Cluster(seed=1, size=3)
    assert cluster.world.run(10, lambda: cluster.leader)
    founder = cluster.leader.host
    founder.folder.ledger.disk.sync = 1.0
    cluster.world.run(0.1)
    founder.folder.ledger.disk._unsynced.clear()
    founder.kill_coordinator()
    founder.folder.ledger.disk.sync = cluster.sync
    cluster.form()
    assert cluster.judge.books.table.summary.cluster.expect == 2
    cluster.close()
