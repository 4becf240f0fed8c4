"""The `covey` command against real nodes."""

import json
import os
import resource
import signal
import subprocess

import pytest

from tests.cluster import wait_until

ALL_BYTES = bytes(range(1, 256))


def test_run_passes_any_bytes(node):
    script = 'printf %s "$1" "$GIVEN" "$INHERITED" "${LC_CTYPE-}"; cat >&2; exit 7'
    environment = {b"INHERITED": ALL_BYTES, b"PATH": os.environb[b"PATH"], b"COVEY_DIR": bytes(node.dir)}
    words = ["--node", "node2", "--env", b"GIVEN=" + ALL_BYTES, "sh", "-c", script, "-", ALL_BYTES]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = node.spawn("run", *words, env=environment, **pipes)
    data = os.urandom(3 << 20)
    assert process.communicate(data) == (ALL_BYTES * 3, data)
    assert process.returncode == 7


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["no-such-program"], 127, "no-such-program"),
        (["/etc/passwd"], 126, "/etc/passwd"),
        (["sh", "-c", "kill -USR1 $$"], 128 + signal.SIGUSR1, "SIGUSR1"),
        (["--cwd", "/no/such/place", "true"], 125, "/no/such/place"),
        (["--node", "nowhere", "true"], 125, "nowhere"),
        (["--time-limit", "90", "true"], 2, "90"),
        (["--time-limit", "1s", "sh", "-c", "trap 'exit 0' TERM; sleep 60 & wait"], 125, "time limit"),
        (["--array", "1-3", "sh", "-c", "[ $COVEY_TASK != 2 ] || exit 9"], 9, "task 2"),
    ],
)
def test_run_exit_codes(node, words, code, message):
    done = node.covey("run", *words, check=False)
    assert (done.returncode, done.stdout) == (code, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_run_labels_each_nodes_output_and_gives_them_no_input(node):
    done = node.covey("run", "--each-node", "--label", "sh", "-c", "cat; printf hi", input="unread")
    assert sorted(done.stdout.splitlines()) == ["node1: hi", "node2: hi", "node3: hi"]


def test_run_opens_more_streams_than_the_soft_limit_allows(node):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (5, 100))

    assert node.covey("run", "--each-node", "echo", preexec_fn=limit).stdout == "\n" * 3


def test_run_does_not_wait_for_input_that_the_task_ignores(node):
    with node.spawn("run", "head", "-n1", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(b"first\n")
        process.stdin.flush()
        assert (process.stdout.read(), process.wait()) == (b"first\n", 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_the_job(node, client, number):
    script = "trap 'echo bye; exit 0' TERM; echo $COVEY_JOB; while :; do sleep 0.05; done"
    with node.spawn("run", "sh", "-c", script, stdout=subprocess.PIPE) as process:
        job = int(process.stdout.readline())
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == (b"bye\n", 128 + number)
    assert client.show(job).state == "cancelled"


def test_a_second_signal_leaves(node, client, gate):
    script = f"trap 'echo no' TERM; echo $COVEY_JOB; {gate.wait}"
    with node.spawn("run", "sh", "-c", script, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        job = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"no\n"
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert f"no longer waiting for job {job}".encode() in process.stderr.read()


def test_a_closed_pipe_cancels_the_job(node, client):
    with node.spawn("run", "sh", "-c", "echo $COVEY_JOB; exec yes", stdout=subprocess.PIPE) as process:
        job = int(process.stdout.readline())
        process.stdout.close()
        assert process.wait() == 141
    assert client.wait(job).state == "cancelled"


def test_output_that_cannot_be_written_is_a_failure(node):
    with open("/dev/full", "wb") as full:
        process = node.spawn("run", "echo", stdout=full, stderr=subprocess.PIPE)
    assert b"cannot write the output" in process.communicate()[1]
    assert process.returncode == 125


def test_submit_then_look(node):
    listed = b"\xef\xbb\xbfone\r\n\r\n\x1b[2J\xff\r\n"
    done = node.covey(
        "submit",
        "--each",
        "-",
        "--wait",
        "expr",
        "{}",
        ":",
        r"\(o.*\)",
        input=listed,
        text=False,
        check=False,
    )
    job = int(done.stdout)
    assert done.returncode == 1
    assert b"task 2" in done.stderr
    assert node.covey("logs", job).stdout == "one\n\n"
    assert node.covey("logs", "--label", f"{job}.1").stdout == "1: one\n"

    shown = node.json("show", job)
    assert (shown["id"], shown["name"], shown["state"], shown["counts"]["failed"]) == (
        job,
        "expr",
        "failed",
        1,
    )
    assert {"id", "name", "user", "state", "counts"} <= node.json("jobs", "--all", "--last", "1")[0].keys()
    tasks = node.json("tasks", job)
    assert [(task["item"], task["exit_code"]) for task in tasks] == [("one", 0), ("\x1b[2J\udcff", 1)]
    keys = "index item state reason node attempt exit_code signal cpus cores started ended cpu_seconds"
    assert {*keys.split(), "peak_memory_bytes"} <= tasks[0].keys()
    assert node.json("why", job).keys() == {"summary", "nodes"}

    assert r"\x1b[2J\xff" in node.covey("tasks", "--state", "failed", job).stdout
    assert "exited with 1" in node.covey("show", job).stdout
    assert node.covey("jobs", "--all", "--last", "1").stdout.splitlines()[1].split()[:2] == [str(job), "expr"]
    assert node.covey("cancel", job).stderr == ""


def test_hold_wait_and_release(node, client):
    job = node.covey("submit", "--hold", "true").stdout.strip()
    assert node.covey("wait", "--timeout", "0.01s", job, check=False).returncode == 124
    assert "held" in node.covey("why", job).stdout
    done = node.covey("release", "987654", job, check=False)
    assert (done.returncode, "987654" in done.stderr) == (1, True)
    assert node.covey("wait", job).stderr == ""


def test_logs_says_where_the_output_went(node, client, tmp_path):
    job = client.submit(["sh", "-c", "echo out; echo err >&2"], error=tmp_path / "errors")
    job.wait()
    assert node.covey("logs", job.id).stdout == "out\n"
    done = node.covey("logs", "--stderr", job.id, check=False)
    assert (done.returncode, f"{tmp_path}/errors" in done.stderr) == (1, True)


def test_cluster_commands(node):
    assert node.json("status")["voters"] == ["node1", "node2", "node3"]
    assert "3 alive" in node.covey("status").stdout
    assert [line.split()[0] for line in node.covey("nodes").stdout.splitlines()[1:]] == [
        "node1",
        "node2",
        "node3",
    ]
    assert "memory free" in node.covey("nodes", "NODE2").stdout
    assert "node2" in node.covey("nodes", "nod2", check=False).stderr
    assert "text" in node.json("events")[0]
    assert "node3" in node.covey("top").stdout


def test_an_empty_listing_is_still_json(node):
    assert json.loads(node.covey("jobs", "--json", "--name", "none such").stdout) == []


def test_rules_can_be_set_shown_and_cleared(node):
    script = "#!/bin/sh\n"
    try:
        node.covey("rules", "set", "-", input=script)
        assert node.covey("rules").stdout == script
    finally:
        node.covey("rules", "clear")
    assert node.covey("rules").stdout == ""


def test_run_rides_out_restarts_of_both_agents(cluster, client):
    near, far = (each for each in cluster.nodes if each is not cluster.leader())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with near.spawn("run", "--node", far.name, "sh", "-c", "cat; exit 7", **pipes) as process:
        process.stdin.write(b"before\n")
        assert process.stdout.readline() == b"before\n"
        for restarted in (near, far):
            restarted.kill()
            process.stdin.write(b"during\n")
            restarted.start()
            assert process.stdout.readline() == b"during\n"
        assert (process.communicate(b"after\n")[0], process.returncode) == (b"after\n", 7)
    cluster.wait_ready()
    wait_until(lambda: len(client.usage()) == 3)


@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_misspelt_preference_is_mentioned(node, command):
    done = node.covey(command, "--prefer", "NODE1", "--prefer", "noed2=5", "true")
    assert done.stderr == "covey: --prefer: no node is named 'noed2'; the nearest is node2\n"
