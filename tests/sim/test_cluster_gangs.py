"""Races within a gang that are too narrow for random faults to find often, put to the job table directly."""

import msgspec

from covey.coordinator.jobs import cells, commands
from covey.coordinator.jobs.records import Node
from covey.coordinator.jobs.state import Summary
from covey.coordinator.jobs.table import Table
from covey.protocol.job import Allocation, Ending, JobSpec, Outcome, Program

from ..placement.world import host

FAILURE = Outcome(Ending.EXITED, 1, started=1.0)


def start_gang(table):
    ids = table.summary.last_grant + 1, table.summary.last_grant + 2
    for rank, id in enumerate(ids):
        table.apply(commands.Assign(id, f"id-n{rank}", Allocation((0,)), [(1, rank, 1)]))
    table.apply(commands.Open(1))
    return ids


def make_table():
    table = Table(Summary())
    for name in "n0", "n1":
        table.apply(commands.SetNode(Node(host(name).info)))
    spec = JobSpec("token", "job", Program((b"true",), b"/"), gang=2, retries=1)
    table.apply(commands.Add(1, "key", "ann", spec, b"digest", b"sealed", (), ()))
    return table, table.jobs[1].progress


def test_a_cancelled_gang_does_not_start_again_when_its_last_task_exits_by_itself():
    table, progress = make_table()
    first, second = start_gang(table)
    table.apply(commands.Record(first, [FAILURE], None, True))
    table.apply(commands.Steer(1, "cancel", 0, 2, "cancelled by ann"))
    table.apply(commands.Record(second, [FAILURE], None, True))
    assert progress.concluded


def test_a_gang_shares_one_attempt_that_none_of_its_tasks_has_had():
    table, progress = make_table()
    first, second = start_gang(table)
    table.apply(commands.Steer(1, "cancel", 0, 2, "cancelled by ann"))
    table.apply(commands.Record(second, [Outcome(Ending.CANCELLED, started=1.0)], None, True))
    table.apply(commands.Record(first, [], None, True))  # it never started, which costs no attempt
    job = table.retired[1]
    table.apply(commands.Revive(job.spec, msgspec.msgpack.encode(progress), b"sealed"))
    table.apply(commands.Steer(1, "retry", 0, 2))
    start_gang(table)
    assert [cells.attempts(table.jobs[1].progress.tasks.get(rank)) for rank in (0, 1)] == [2, 2]
