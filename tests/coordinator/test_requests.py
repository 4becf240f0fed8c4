"""Odd but well-typed requests, put to a real leader over a stored history."""

import asyncio
import contextlib
import math
import socket
import time

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from covey.coordinator import server
from covey.coordinator.jobs import indexes
from covey.coordinator.requests import waits
from covey.coordinator.requests.catalog import Catalog
from covey.coordinator.requests.waits import Waits
from covey.protocol import cluster, limits, local
from covey.protocol.channel import over_unix
from covey.protocol.errors import UsageError
from covey.protocol.launch import Peer
from tests.coordinator.lone import ANN, BOB, NODE, ROOT, Lone, enqueue, job

ints = st.integers(0, 5) | st.sampled_from([-(2**63), -1, 20, 2**31, 2**40 + 1, 2**63 - 1, 2**63, 2**64 - 1])
floats = st.sampled_from([0.0, -1.0, 1e-300, 0.5, 20.0, 1e300, math.inf, -math.inf, math.nan])
texts = st.sampled_from(["", " ", "ann", "node", "true", "a\0b", "%_'\"", "\U0001f600", "a" * 64, "1 2"])
amounts, flags, ids = ints | floats | texts, st.booleans(), st.lists(ints, max_size=3)


def maybe(values):
    return st.none() | values


def one_of(*values):
    return st.sampled_from(values)


CHANGES = {
    **dict.fromkeys(["nodes", "limit", "cpus", "memory", "gpus", "time_limit", "retries"], amounts),
    **dict.fromkeys(["lost_after", "rerun_lost", "priority", "prefer_wait"], amounts),
    **dict.fromkeys(["each_node", "hold", "queue_anyway", "attached", "unpinned"], flags),
    **dict.fromkeys(["after_ok", "after_any"], ids),
    **dict.fromkeys(["node", "prefer"], st.lists(texts | st.just(f"node={2**63 - 1}"), max_size=2)),
    "name": texts,
    "array": one_of("0", "1-10000000%1", "2147483647", "0-2147483647:2147483647", "1,1,3-9:3"),
    "binding": one_of("linear:1", "linear:2:0,1", "striding:2:9", "explicit:0,0:0,1", "pe explicit:7,7"),
    "resource": one_of(["seat=1"], ["seat=2147483647"]),
}
change = st.sampled_from(sorted(CHANGES)).flatmap(lambda name: st.tuples(st.just(name), CHANGES[name]))
submissions = st.builds(
    lambda token, changes: job(token, **dict(changes)), one_of(*"15678"), st.lists(change, max_size=3)
)
filters = {"user": maybe(texts), "name": maybe(texts), "after": ints}
requests = st.one_of(
    st.builds(local.Submit, st.lists(submissions, min_size=1, max_size=2)),
    st.builds(local.Show, ints),
    st.builds(local.Why, ints),
    st.builds(
        local.Jobs, one_of("unfinished", "ended", "all"), **filters, limit=ints, newest=flags, detail=flags
    ),
    st.builds(
        local.Overview,
        one_of("unfinished", "given", "ended", "unstarted", "dismiss"),
        **filters,
        placed=flags,
        jobs=ids,
        within=floats,
        tag=texts,
    ),
    st.builds(local.Tasks, ints, ints, maybe(ints), ints),
    st.builds(local.Results, ints, ints),
    st.builds(local.Watch, ints, maybe(ints), maybe(floats)),
    st.builds(local.Wait, ids, flags, maybe(floats)),
    st.builds(
        local.Control,
        one_of("cancel", "hold", "release", "retry", "retry_lost"),
        st.lists(st.builds(local.Target, ints, maybe(ints), maybe(ints)), max_size=4),
        texts,
    ),
    st.builds(local.Events, maybe(ints), maybe(ints), ints, flags),
    st.builds(local.Maintain, one_of("drain", "resume", "forget"), texts, maybe(amounts)),
    st.builds(local.Jar, one_of("allow", "revoke"), texts),
    st.builds(local.Rules, one_of(None, b"", b" ", b"\xff")),
    st.builds(local.Usage),
    st.builds(local.Totals),
)


@settings(max_examples=150)
@given(st.lists(st.tuples(one_of(ANN, ROOT, BOB), requests), min_size=3, max_size=8))
@example([(BOB, local.Events(job=2**64 - 1))])
@example([(BOB, local.Jobs("all", detail=True)), (BOB, local.Results(1)), (BOB, local.Tasks(2))])
def test_no_request_ends_the_leader_or_shows_a_stranger_secrets(asks):
    lone = Lone()
    for caller, request in asks:
        if isinstance(request, local.Submit):
            try:
                caller, request = ANN, enqueue(*request.jobs)
            except UsageError:
                continue
        reply = lone.ask(caller, request)
        if caller is BOB and reply:
            assert b"secret" not in msgspec.msgpack.encode(reply)
    assert lone.ask(ANN, local.Show(2)).error is None


@pytest.mark.parametrize(
    "request_",
    [
        local.Control("cancel", [local.Target(1)] * (limits.JOBS_PER_REQUEST + 1)),
        local.Control("retry", [], "x" * 1000),
        local.Overview("given", jobs=[1] * (limits.PAGE_ROWS + 1)),
        local.Maintain("drain", "x" * 1000),
        local.Backup("handle", 2**64 - 1),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_outsized_request_does_not_pass_the_agent(request_):
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(msgspec.msgpack.encode(request_), type=local.ClientRequest)


def test_an_answer_that_no_message_can_carry_is_refused(monkeypatch):
    lone = Lone()
    monkeypatch.setattr(waits, "_RESULT_BYTES", 1000)
    assert "ask for fewer" in lone.ask(ANN, local.Jobs("all", detail=True)).error.message
    assert lone.ask(ANN, local.Jobs("all", limit=1, detail=True)).error is None


def test_a_request_has_a_limit_on_dependencies(monkeypatch):
    lone = Lone()
    monkeypatch.setattr(limits, "DEPENDENCIES_PER_REQUEST", 3)
    jobs = [job(token, after_any=[2, 3]) for token in "56"]
    assert "dependencies" in lone.ask(ANN, enqueue(*jobs)).error.message
    assert lone.ask(ANN, enqueue(jobs[0])).error is None


def test_a_wait_for_many_ended_jobs_is_answered_in_parts(monkeypatch):
    lone = Lone()
    lone.ask(ANN, local.Control("cancel", [local.Target(3)]))
    monkeypatch.setattr(limits, "WAIT_ROWS", 2)
    assert msgspec.msgpack.decode(lone.ask(ANN, local.Wait([1, 2, 3, 4])).result) == [
        [1, "failed"],
        [3, "cancelled"],
    ]
    assert lone.ask(ANN, local.Wait([2, 3, 4])) is None


def test_a_job_that_is_pruned_between_two_reads_has_left_the_history():
    lone = Lone()
    lone.store.database.execute("DELETE FROM specs WHERE id = 1")
    assert "left the history" in lone.ask(ANN, local.Show(1)).error.message
    for request in local.Jobs("all", detail=True), local.Overview("given", jobs=[1, 2, 3, 4]):
        assert len(msgspec.msgpack.decode(lone.ask(ANN, request).result)) == 3


def shell(lone):
    """The server's handling of messages, without its sockets and its ledger."""
    made = server.Server.__new__(server.Server)
    made.failures, made._channels, made._replica = [], {}, lone.replica
    made._fail, made._end_turn_soon = made.failures.append, lambda: None
    return made


def test_a_fault_ends_the_process_only_if_the_table_may_have_changed(monkeypatch):
    served = shell(lone := Lone())
    monkeypatch.setattr(Catalog, "view", lambda *_: 1 / 0)
    served._receive(lone.leader, lone.session, cluster.Ask(ANN, local.Watch(1, id=99)))
    lone.settle()
    assert "changed nothing" in lone.reply(99).error.message
    assert not served.failures
    monkeypatch.setattr(Waits, "answer", lambda *_: 1 / 0)
    served._receive(lone.leader, lone.session, cluster.Ask(ANN, enqueue(job("5"))))
    assert len(served.failures) == 1


def test_a_queue_of_slow_requests_lets_the_loop_run(monkeypatch):
    served, order, ask = shell(lone := Lone()), [], cluster.Ask(ANN, local.Usage())

    def receive(*_):
        order.append("request")
        asyncio.get_running_loop().call_soon(order.append, "other work")
        time.sleep(2 * server._SLICE_S)

    served._receive = receive

    async def converse():
        ours, theirs = map(asyncio.create_task, map(over_unix, socket.socketpair()))
        agent, channel = await ours, await theirs
        for _ in range(3):
            agent.send(ask)
        agent.close()
        await agent.closed.wait()
        with contextlib.closing(channel):
            await served._converse(lone.leader, lone.session, channel, ask)

    with pytest.raises(ConnectionResetError):
        asyncio.run(converse())
    assert order == ["request", "other work"] * 4


def test_cancelled_jobs_leave_nothing_with_the_job_that_they_waited_for():
    lone = Lone()
    for action in "cancel", "retry", "cancel", "retry":
        lone.ask(ANN, local.Control(action, [local.Target(4)]))
        assert lone.replica.table.dependents == ({3: {4: None}} if action == "retry" else {})


def test_peers_that_have_come_and_gone_level_off():
    replica = Lone().replica
    replica.set_peers([Peer(NODE.id, "host", 1, "dead"), Peer("stays", "host", 1, "alive")])
    for number in range(1000):
        for state in "alive", "left":
            replica.set_peers([Peer(str(number), "host", 1, state)])
    assert len(replica.peers) < 300
    assert {NODE.id, "stays"} <= replica.peers.keys()


def test_an_array_of_many_parts_is_gone_through_once():
    class Parts(tuple):
        passes = 0

        def __iter__(self):
            Parts.passes += 1
            return super().__iter__()

        def __hash__(self):
            return hash(tuple(self))

    parts = Parts((10 * at, 2, 1) for at in range(100))
    assert [indexes.between(parts, at, at + 1) for at in (0, 3, 199)] == [[0], [11], [991]]
    assert Parts.passes == 1
