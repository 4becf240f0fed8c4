import asyncio
import os
import select
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import covey.client
from covey.client import (
    AsyncCluster,
    AsyncJob,
    Cluster,
    Job,
    NotFoundError,
    RefusedError,
    TimedOutError,
    UnavailableError,
    UsageError,
    aio,
    blocking,
)
from covey.client.cli import completion
from covey.client.output import Follower
from covey.client.wire import Wire
from covey.protocol import limits


def sh(script):
    return ["sh", "-c", script]


def test_both_drivers_have_the_same_methods():
    def public(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert public(Cluster) == public(AsyncCluster)
    assert public(Job) == public(AsyncJob)
    assert all(getattr(covey.client, name) for name in covey.client.__all__)


def test_no_daemon_is_an_error_at_once(tmp_path):
    for driver in (Cluster, AsyncCluster):
        with pytest.raises(UnavailableError, match="no covey daemon"):
            driver(tmp_path)


def test_an_array_from_submission_to_logs(client):
    job = client.submit(sh("echo $COVEY_TASK; echo e >&2; [ $COVEY_TASK != 4 ]"), array=range(2, 21, 2))
    assert sorted(task.index for task in job.results()) == list(range(2, 21, 2))
    ended = job.wait()
    assert (ended.state, ended.failure.index, ended.counts["succeeded"]) == ("failed", 4, 9)
    assert [task.index for task in job.tasks() if task.state != "succeeded"] == [4]
    assert job.output().split() == [b"%d" % index for index in range(2, 21, 2)]
    assert job.output(4, stderr=True) == b"e\n"
    assert job.task(4).exit_code == 1
    with pytest.raises(NotFoundError):
        job.task(3)


def test_python_forms_reach_the_job(client, tmp_path, monkeypatch):
    first = client.submit(["true"])
    monkeypatch.setenv("INHERITED", "new")
    job = client.submit(
        sh('echo "$COVEY_ITEM $GIVEN $INHERITED $PWD $COVEY_NODE"'),
        each=["a b", b"\xff"],
        env={"GIVEN": 1},
        cwd=tmp_path,
        node="node2",
        prefer={"node2": 10},
        memory=64 << 20,
        time_limit=timedelta(minutes=2),
        after_ok=first,
    )
    assert job.wait().succeeded
    tail = f" 1 new {tmp_path} node2\n".encode()
    assert job.output() == b"a b" + tail + b"\xff" + tail
    assert [os.fsencode(task.item) for task in job.tasks()] == [b"a b", b"\xff"]
    detail = job.show()
    assert (detail.time_limit, detail.needs["memory"], detail.after_ok) == (120, 64 << 20, [first.id])


def test_errors_say_what_happened(client):
    with pytest.raises(UsageError, match="did you mean cpus"):
        client.submit(["true"], cpu=2)
    with pytest.raises(UsageError, match="list of words"):
        client.submit("echo hi")
    with pytest.raises(UsageError):
        client.submit(["true"], memory="much")
    with pytest.raises(UsageError):
        client.submit(["true"], cpus=object())
    with pytest.raises(UsageError):
        client.show(1 << 70)
    with pytest.raises(RefusedError, match="nowhere"):
        client.submit(["true"], node="nowhere")
    with pytest.raises(NotFoundError):
        client.wait(987654)
    with pytest.raises(NotFoundError):
        client.cancel(987654)
    assert client.submit(["true"]).wait().succeeded


def test_many_jobs_go_in_batches_and_list_in_pages(client, monkeypatch):
    monkeypatch.setattr(limits, "JOBS_PER_REQUEST", 4)
    monkeypatch.setattr(limits, "PAGE_ROWS", 3)
    commands = [["true"]] * 8 + [(["false"], {"priority": 7})]
    jobs = client.submit_many(commands, name="many", token="many")
    assert len(set(jobs)) == 9
    assert client.submit_many(commands, name="many", token="many") == jobs
    states = {job.id: "succeeded" for job in jobs} | {jobs[-1].id: "failed"}
    assert dict(client.as_completed(jobs)) == states == client.wait_all(jobs)
    assert [job.id for job in client.jobs("all", name="many")] == list(states)
    newest = list(client.job_details("ended", name="many", newest=True, limit=4))
    assert [job.id for job in newest] == list(states)[:4:-1]
    assert newest[0].priority == 7


def test_a_long_list_is_followed_to_its_end_or_its_time_out(client):
    *jobs, held = client.submit_many([["true"]] * 1200 + [(["true"], {"hold": True})])
    assert sorted(client.as_completed(jobs)) == [(job.id, "succeeded") for job in jobs]
    waiting = client.submit_many([["true"]] * 600, hold=True)
    with pytest.raises(TimedOutError, match="600 more"):
        list(client.as_completed([jobs[0], held, *waiting], timeout=0.05))


def test_hold_release_cancel_and_retry(client):
    job = client.submit(["true"], array=[1, 2], hold=True)
    with pytest.raises(TimedOutError):
        job.wait(timeout=0.01)
    with pytest.raises(TimeoutError):
        client.wait_all([job], timeout=0)
    assert "held" in job.why().summary
    client.cancel((job, 2))
    job.release()
    assert job.wait().state == "cancelled"
    job.retry()
    assert job.wait().succeeded


def test_logs_of_a_running_task(client, gate):
    job = client.submit(sh(f"echo one; {gate.wait}; echo two"), node="node3")
    followed = [job.logs(follow=True), job.logs(0, follow=True)]
    assert [next(pieces).data for pieces in followed] == [b"one\n"] * 2
    assert job.output() == b"one\n"
    gate.open()
    for pieces in followed:
        assert [(piece.node, piece.data) for piece in pieces] == [("node3", b"two\n")]


def test_an_abandoned_listing_leaves_no_answer_behind(client, gate):
    job = client.submit(sh(f"echo one; {gate.wait}"))
    pieces = job.logs(follow=True)
    next(pieces)
    pieces.close()
    gate.open()
    assert client.status().coordinator
    assert job.wait().succeeded


def test_threads_share_a_cluster(client):
    def echo(number):
        job = client.submit(["echo", number])
        job.wait()
        return int(job.output())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, range(16))) == list(range(16))


def test_a_forked_process_does_not_use_its_parents_connection(client):
    held = client.submit(["true"], hold=True)
    if (child := os.fork()) == 0:
        try:
            client._borrow().send("", {"op": "status"})  # asks, and dies before the answer
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert held.show().state == "held"


def test_operations_on_the_cluster(client, node, tmp_path, monkeypatch):
    assert [usage.name for usage in client.usage()] == [each.name for each in client.nodes()]
    events = client.events(follow=True, after=list(client.events(last=1))[-1].number)
    client.drain("node3", deadline=timedelta(hours=1))
    try:
        assert next(event for event in events if event.node).node == "node3"
    finally:
        client.resume("node3")
    size = client.backup(tmp_path / "backup")
    saved = (tmp_path / "backup").stat()
    assert (saved.st_size, stat.S_IMODE(saved.st_mode)) == (size, 0o600)
    with pytest.raises(FileNotFoundError):
        client.backup(tmp_path / "no" / "backup")
    assert os.listdir(tmp_path) == ["backup"]
    monkeypatch.setenv("COVEY_DIR", str(node.dir))
    assert completion.candidates(["drain", ""]) == ["node1", "node2", "node3"]


async def test_asyncio(node, gate):
    async with AsyncCluster(node.dir) as cluster:
        slow = await cluster.submit(sh(f"echo one; {gate.wait}; echo two"), cpus=0.1)
        waiters = [asyncio.create_task(slow.wait()) for _ in range(600)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow.wait(), 0.01)
        quick = await cluster.submit_many([["echo", number] for number in range(5)], cpus=0.1)
        assert all(ended.succeeded for ended in await asyncio.gather(*(job.wait() for job in quick)))
        assert [int(await job.output()) for job in quick] == list(range(5))
        printed = b""
        async for piece in slow.logs(follow=True):
            printed += piece.data
            gate.open()
        assert printed == b"one\ntwo\n"
        assert {ended.state for ended in await asyncio.gather(*waiters)} == {"succeeded"}
        with pytest.raises(NotFoundError):
            await cluster.show(987654)


async def test_asyncio_sends_a_large_request_and_closes_its_sockets(node):
    before = len(os.listdir("/proc/self/fd"))
    async with AsyncCluster(node.dir) as cluster:
        job = await cluster.submit(["true"], each=["x" * 1000] * 2000, hold=True)
        await job.cancel()
        assert (await job.wait()).counts["cancelled"] == 2000
    assert len(os.listdir("/proc/self/fd")) <= before


def wait_blocking(folder, job):
    with Cluster(folder) as cluster:
        return cluster.wait(job)


def wait_async(folder, job):
    async def wait():
        async with AsyncCluster(folder) as cluster:
            return await cluster.wait(job)

    return asyncio.run(wait())


def follow(folder, job):
    with Cluster(folder) as cluster:
        return list(cluster.iterate(Follower(job).run()))


@pytest.mark.parametrize("wait", [wait_blocking, wait_async, follow])
def test_an_endless_wait_gives_up_on_a_frozen_agent(client, node, monkeypatch, wait):
    job = client.submit(["true"], hold=True)
    for module in (aio, blocking):
        monkeypatch.setattr(module, "CHECK_S", 0.02)
    node.freeze()
    try:
        with pytest.raises(UnavailableError, match="has answered nothing"):
            wait(node.dir, job.id)
    finally:
        monkeypatch.undo()
        node.thaw()


def test_an_agent_that_answers_pings_is_waited_for(client, node):
    job = client.submit(["true"], hold=True)
    line = Wire(client.daemon)
    line.send({"op": "watch", "id": 1, "job": job.id})

    def hear():
        assert select.select([line], [], [], 60)[0]
        line.fill()
        return line.pop()

    for _ in range(10):
        line.check()
        assert hear() is None
    job.cancel()
    assert hear()["result"]["state"] == "cancelled"
    line.close()
