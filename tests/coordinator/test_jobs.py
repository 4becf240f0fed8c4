"""Affinity, queueing and job control, on real nodes."""

import pytest

from covey.protocol.errors import NotFoundError, RefusedError
from tests.cluster import wait_until
from tests.gates import Gate


def sh(script):
    return ["sh", "-c", script]


def test_hard_affinity_and_labels(client):
    hard = client.submit(["true"], array=range(40), node=["NODE2", "node3"])
    labelled = client.submit(["true"], array=range(40), require={"rack": "a"}, node=["node2", "node3"])
    client.wait_all([hard, labelled])
    assert {task.node for task in hard.tasks()} <= {"node2", "node3"}
    assert {task.node for task in labelled.tasks()} == {"node2"}


def test_soft_affinity_holds_out_and_then_takes_the_next_best(client, gate):
    free = client.submit(["true"], prefer={"node3": 10, "node2": 5})
    assert (free.wait().state, free.task().node) == ("succeeded", "node3")
    gate.reached(client.submit(gate.command, node="node3", cpus="all"))
    patient = client.submit(["true"], prefer={"node3": 10, "node2": 5}, prefer_wait="1h")
    hasty = client.submit(["true"], prefer={"node3": 10, "node2": 5}, prefer_wait=0.1)
    assert (hasty.wait().state, hasty.task().node, patient.show().state) == ("succeeded", "node2", "queued")
    assert "node3" in patient.why().summary
    gate.open()
    assert (patient.wait().state, patient.task().node) == ("succeeded", "node3")


def test_what_no_node_could_run_is_refused_with_each_nodes_reason(client):
    with pytest.raises(RefusedError, match=r"(?s)node1, node2, node3: .*4.*--queue-anyway"):
        client.submit(["true"], cpus=5)
    waiting = client.submit(["true"], cpus=5, queue_anyway=True)
    assert sorted(waiting.why().nodes) == ["node1", "node2", "node3"]
    with pytest.raises(NotFoundError):
        client.submit(["true"], after_ok=10**9)


def test_a_job_fails_once_every_node_has_declined_it(client, tmp_path):
    job = client.submit(["true"], array=range(20), cwd=tmp_path / "missing")
    assert job.wait().counts["failed"] == 20
    task = job.task(7)
    assert task.attempt == 0 and "node1, node2, node3 declined" in task.reason and "missing" in task.reason


def test_dependencies(client, gate):
    first = client.submit(sh(f"{gate.wait}; exit 1"))
    on_success, anyway = client.submit(["true"], after_ok=first), client.submit(["true"], after_any=first)
    chained = client.submit(["true"], after_ok=on_success)
    assert f"waits for job {first.id}" in anyway.why().summary
    gate.open()
    states = client.wait_all([first, on_success, anyway, chained])
    assert [states[job.id] for job in (on_success, anyway, chained)] == [
        "cancelled",
        "succeeded",
        "cancelled",
    ]
    assert f"after job {first.id} succeeded" in on_success.why().summary
    assert client.submit(["true"], after_ok=first).wait().state == "cancelled"
    assert client.submit(["true"], after_ok=anyway).wait().succeeded


def test_a_retry_goes_to_another_host(client, tmp_path):
    job = client.submit(sh(f"echo $COVEY_NODE >> {tmp_path}/hosts; [ $COVEY_ATTEMPT = 2 ]"), retries=3)
    assert (job.wait().state, job.task().attempt) == ("succeeded", 2)
    assert len(set((tmp_path / "hosts").read_text().split())) == 2


def test_retry_reruns_only_what_failed(client, tmp_path):
    job = client.submit(
        sh(f"echo $COVEY_ITEM >> {tmp_path}/ran; [ $COVEY_ITEM$COVEY_ATTEMPT != b1 ]"), each=["a", "b", "c"]
    )
    assert job.wait().failure.index == 2
    job.retry()
    assert job.wait().succeeded
    assert sorted((tmp_path / "ran").read_text().split()) == ["a", "b", "b", "c"]
    assert sorted((task.item, task.attempt) for task in job.results()) == [("a", 1), ("b", 2), ("c", 1)]
    with pytest.raises(RefusedError, match="no failed"):
        job.retry()


def test_a_task_that_is_cut_off_and_exits_0_is_no_success(client, gate):
    polite = sh(f"trap 'exit 0' TERM; {gate.command[2]}")
    timed = client.submit(polite, time_limit=0.5, node="node1")
    cancelled, drained = client.submit(polite, node="node1"), client.submit(polite, node="node3")
    gate.reached(cancelled)
    gate.reached(drained)
    cancelled.cancel()
    client.drain("node3", deadline=0)
    try:
        assert [job.wait().state for job in (timed, cancelled, drained)] == ["failed", "cancelled", "failed"]
        assert "time limit" in timed.task().reason and "drained" in drained.task().reason
        waiting = client.submit(["true"], node="node3")
        assert waiting.why().nodes["node3"] == ["is drained"]
    finally:
        client.resume("node3")
    assert waiting.wait().succeeded


def test_a_limit_and_single_tasks(client, gate):
    job = client.submit(gate.command, array="10-100:10%2")
    gate.reached(job, 2)
    assert [task.index for task in job.tasks() if task.state == "running"] == [10, 20]
    assert "limit of 2" in job.why().summary
    client.cancel((job, 10), (job, 90))
    client.hold((job, 50))
    with pytest.raises(NotFoundError):
        client.cancel((job, 15))
    gate.reached(job, 3)
    gate.open()
    wait_until(lambda: job.show().state == "held", "all but the held task to end")
    job.release()
    assert job.wait().state == "cancelled"
    assert sorted(task.index for task in job.results() if task.state == "cancelled") == [10, 90]


def test_a_wide_job_is_not_starved_by_an_endless_stream(client):
    stream = client.submit(["sleep", "0.05"], array=range(1_000_000), node="node2")
    wait_until(lambda: stream.show().counts["succeeded"] > 4, "the stream to run")
    assert client.submit(["true"], cpus=4, node="node2", priority=1).wait().succeeded
    assert stream.show().ended is None


def test_jobs_that_wait_for_a_licence_leave_the_cpus_to_others(client, gate):
    licensed = client.submit_many([gate.command] * 10, resource={"licence": 1})
    gate.reached(licensed[0])
    assert client.submit(["true"], cpus=3, node="node1").wait().succeeded
    assert [job.show().state for job in licensed] == ["running"] + ["queued"] * 9
    assert "licence" in licensed[1].why().nodes["node1"][0]


def test_a_long_task_holds_no_short_one_hostage(client, gate):
    job = client.submit(sh(f"[ $COVEY_TASK != 150 ] || {gate.wait}"), array=range(400))
    wait_until(lambda: job.show().counts["succeeded"] == 399, "all other tasks to end")
    assert job.task(150).state == "running"


def test_each_node(client):
    job = client.submit(sh("echo $COVEY_NODE"), each_node=True, require={"rack": "a"})
    assert (job.wait().state, job.output()) == ("succeeded", b"node1\nnode2\n")


def test_a_gang_starts_whole_or_not_at_all(client, gate, tmp_path):
    gate.reached(client.submit(gate.command, node="node3", cpus=4))
    script = f'touch {tmp_path}/started; echo $COVEY_HOSTS $(cut -d" " -f1 $PE_HOSTFILE)'
    gang = client.submit(sh(script), nodes=3, cpus=2)
    assert client.submit(["true"], node="node1").wait().succeeded
    assert gang.show().counts["queued"] == 3 and not (tmp_path / "started").exists()
    gate.open()
    assert gang.wait().succeeded
    hosts = [task.node for task in gang.tasks()]
    assert sorted(hosts) == ["node1", "node2", "node3"]
    assert gang.output().decode().splitlines() == [f"{','.join(hosts)} {' '.join(hosts)}"] * 3


def test_one_failure_ends_a_gang_and_a_retry_restarts_all_of_it(client, tmp_path):
    never = Gate(tmp_path, "never")
    script = f"[ $COVEY_ATTEMPT = 2 ] && exit 0; [ $COVEY_TASK = 1 ] && exit 9; {never.wait}"
    once, twice = client.submit(sh(script), nodes=2), client.submit(sh(script), nodes=2, retries=1)
    assert (once.wait().counts["failed"], once.show().failure.exit_code) == (2, 9)
    assert "task 1 of its gang failed" in once.task(0).reason
    assert twice.wait().succeeded and [task.attempt for task in twice.tasks()] == [2, 2]


def test_a_host_that_fails_what_others_run_is_set_aside_and_a_bad_job_blames_nobody(client):
    assert client.submit(["false"], array=range(100)).wait().counts["failed"] == 100
    assert not [event for event in client.events() if event.kind == "set_aside"]
    client.submit(sh("sleep 0.01; [ $COVEY_NODE != node3 ]"), array=range(300)).wait()
    try:
        assert [event.node for event in client.events() if event.kind == "set_aside"] == ["node3"]
        wait_until(lambda: any("node3" in text for text in client.status().problems), "status to say so")
    finally:
        client.resume("node3")
    assert client.submit(["true"], node="node3").wait().succeeded
