"""The job table's building blocks and its store."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.coordinator.health import FailureWatch
from covey.coordinator.jobs import checkpoint, commands, describe, indexes, store
from covey.coordinator.jobs.history import History
from covey.coordinator.jobs.ranges import Ranges
from covey.coordinator.jobs.records import Node
from covey.protocol.errors import ProtocolError
from covey.protocol.job import Allocation, JobSpec, Program
from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology


@given(st.lists(st.tuples(st.integers(0, 19), st.integers(1, 20), st.integers(0, 2))))
def test_ranges_are_a_list_with_no_needless_run(changes):
    ranges, plain = Ranges(20, [0], [0]), [0] * 20
    for start, count, value in changes:
        stop = min(start + count, 20)
        ranges.set(start, stop, value)
        plain[start:stop] = [value] * (stop - start)
    assert [value for start, stop, value in ranges.runs(3, 17) for _ in range(start, stop)] == plain[3:17]
    assert ranges.starts == [at for at in range(20) if at == 0 or plain[at] != plain[at - 1]]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=4))
def test_positions_and_indexes_agree(shapes):
    parts, every = [], []
    for gap, count, step in shapes:
        first = (every[-1] if every else -1) + gap
        parts.append((first, count, step))
        every += range(first, first + count * step, step)
    assert indexes.between(tuple(parts), 1, len(every)) == every[1:]
    for index in range(every[-1] + 3):
        assert indexes.count_below(tuple(parts), index) == sum(each < index for each in every)


def add(table, name="job", ended=True):
    id = table.summary.last_job + 1
    table.time = float(id)
    spec = JobSpec(f"token{id}", name, Program((b"true",), b"/"), items=(b"a\nb",))
    table.apply(commands.Add(id, f"key{id}", "alice", spec, b"%d" % id, b"sealed", (), ()))
    if ended:
        table.apply(commands.Steer(id, "cancel", 0, 2, "cancelled by alice"))


@pytest.mark.parametrize("released", [False, True])
def test_a_hold_reaches_a_task_that_waits_its_turn_in_a_grant(released):
    table, _ = store.Store(store.connect(":memory:"), "cluster").load()
    add(table, ended=False)
    offer = Offer(Topology((((0,),),), ()), (0,), 1, "x86_64")
    table.apply(commands.SetNode(Node(NodeInfo("id", "node1", "worker", "digest", offer))))
    table.apply(commands.Assign(1, "id", Allocation((0,)), [(1, 0, 2)]))
    table.apply(commands.Steer(1, "hold", 1, 2))
    if released:
        table.apply(commands.Steer(1, "release", 1, 2))
    table.apply(commands.Record(1, [], None, closed=True))
    views = describe.task_views(table.jobs[1].progress, {}, 0, 2, [], [])
    assert [view.state for view in views] == ["queued", "queued" if released else "held"]


def save(stored, table):
    saved = checkpoint.cut(table)
    stored.save(saved)
    checkpoint.release(table, saved)


def test_the_history_levels_off_and_keeps_what_is_unfinished(monkeypatch):
    for name, value in ("JOBS", 20), ("JOBS_MIN", 5), ("EVENTS", 30), ("BYTES", 100_000):
        monkeypatch.setattr(store, f"HISTORY_{name}", value)
    stored = store.Store(store.connect(":memory:"), "cluster")
    table, _ = stored.load()
    add(table, ended=False)
    for _ in range(200):
        add(table)
        save(stored, table)
    assert (list(table.jobs), table.retired, table.events, len(table.tokens)) == ([1], {}, [], 1)
    for name in "jobs", "specs", "items", "environments", "events":
        assert 21 <= stored.database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] <= 30
    assert [progress.id for progress in History(stored.database).progress([1, 2, 201])] == [1, 201]
    assert stored.load()[0].jobs[1].spec.items == (b"a\nb",)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE specs SET data = CAST(replace(data, 'precious', 'precioux') AS BLOB)",
        "DELETE FROM jobs",
        "DELETE FROM environments",
        "DROP TABLE nodes",
    ],
)
def test_damage_is_noticed(damage):
    stored = store.Store(store.connect(":memory:"), "cluster")
    table, _ = stored.load()
    add(table, "precious", ended=False)
    save(stored, table)
    stored.database.execute(damage)
    with pytest.raises(checkpoint.DamagedError):
        stored.load()


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    store.connect(tmp_path / "jobs").execute(f"PRAGMA user_version = {store.FORMAT + 1}").connection.close()
    with pytest.raises(ProtocolError, match="upgrade"):
        store.connect(tmp_path / "jobs")


def test_failures_that_are_as_common_elsewhere_blame_nobody():
    watch = FailureWatch()
    for _ in range(200):
        assert not watch.failed("a", "job", "exited with 1")
        assert not watch.failed("b", "job", "exited with 1")
        assert not watch.succeeded("b", "job", 1)


def test_a_host_is_set_aside_for_longer_each_time():
    watch, verdicts = FailureWatch(), []
    while len(verdicts) < 3:
        verdicts += watch.failed("a", "job", "exited with 1") + watch.succeeded("b", "job", 1)
    assert [(verdict.node, verdict.pause_s) for verdict in verdicts] == [("a", 60), ("a", 120), ("a", 240)]
