"""Work goes on, once, while covey's own processes die."""

import pytest

from covey.client import Cluster as Client
from tests.cluster import Cluster, is_running, wait_until


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path / "cluster") as started:
        started.start(3)
        yield started


def test_an_array_runs_each_task_once_while_the_leaders_agent_is_killed(cluster, tmp_path, gate):
    leader = cluster.leader()
    survivor = next(node for node in cluster.nodes if node is not leader)
    record = tmp_path / "record"
    record.touch()
    script = f"echo $COVEY_TASK >> {record}; [ $COVEY_TASK -lt 250 ] || {gate.wait}"
    with Client(survivor.dir) as client:
        job = client.submit(["sh", "-c", script], array=range(1, 301), token="once")
        wait_until(lambda: len(record.read_text().split()) >= 30, "the array to be under way")
        leader.kill("agent")
        cluster.leader(among=[survivor], other_than=leader)
        gate.open()
        leader.start()
        assert job.wait().counts["succeeded"] == 300
        assert client.submit(["false"], token="once") == job
        assert [task.attempt for task in job.tasks()] == [1] * 300
    assert sorted(map(int, record.read_text().split())) == list(range(1, 301))


def test_a_task_that_exits_while_its_agent_is_dead_keeps_its_code_and_output(cluster, tmp_path, gate):
    home, away = cluster.nodes[:2]
    with Client(home.dir) as client:
        script = f"echo before; {gate.command[2]}; echo after; echo oops >&2; touch {tmp_path}/over; exit 7"
        job = client.submit(["sh", "-c", script], node=away.name)
        gate.reached(job)
        away.kill("agent")
        gate.open()
        wait_until((tmp_path / "over").exists, "the task to end")
        assert job.show().state == "running"
        away.start()
        assert (job.wait().state, job.task().exit_code) == ("failed", 7)
        assert (job.output(), job.output(stderr=True)) == (b"before\nafter\n", b"oops\n")


def test_queue_history_and_tokens_outlive_every_process(cluster, gate):
    with Client(cluster.nodes[0].dir) as client:
        done = client.submit(["sh", "-c", 'echo "$COVEY_ITEM"; exit 3'], each=["a", "b"], token="done")
        done.wait()
        held = client.submit(["sh", "-c", "echo $SECRET"], env={"SECRET": "hunter2-xyzzy"}, hold=True)
        later = client.submit(["true"], after_ok=held)
    for node in cluster.nodes:
        coordinator = node.pid("coordinator")
        node.kill("agent")
        wait_until(lambda pid=coordinator: not is_running(pid), "the coordinator to end with its agent")
    stored = [path for node in cluster.nodes for path in node.dir.rglob("*") if path.is_file()]
    assert not [path for path in stored if b"hunter2-xyzzy" in path.read_bytes()]
    for node in cluster.nodes:
        node.start()
    with Client(cluster.nodes[1].dir) as client:
        assert [(task.item, task.exit_code) for task in client.tasks(done)] == [("a", 3), ("b", 3)]
        assert client.submit(["true"], token="done").id == done.id
        client.release(held)
        assert client.wait(later).succeeded
        assert client.job(held).output() == b"hunter2-xyzzy\n"
