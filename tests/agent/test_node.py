"""One real node, through its local socket."""

import random
import signal
import subprocess

import msgspec
import pytest

from covey.protocol import limits
from covey.protocol.errors import NotFoundError, UnavailableError, UsageError
from covey.protocol.framing import frame
from covey.protocol.local import JobOptions, Nodes, OpenStream, Show, Status, Submit, Wait
from tests.cluster import Cluster, is_running, wait_until


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("deep") / ("d" * 120)) as cluster:
        yield cluster.start(1)[0]
        cluster.print_logs()


def submit(node, /, *argv, **options):
    job = JobOptions(
        f"{argv}{options}", [word.encode() for word in argv], bytes(node.cluster.root), **options
    )
    return node.ask(Submit([job], b"PATH=/usr/bin:/bin\0"))[0]["id"]


def start_sleeper(node, script="exec sleep 1000"):
    mark = node.cluster.root / "pid"
    job = submit(node, "sh", "-c", f"echo $$ >pid; {script}")
    return job, int(wait_until(lambda: mark.read_text().strip(), "the task to start"))


def test_status_and_nodes_have_their_documented_keys(node):
    status = node.status()
    assert (status["cluster"], status["coordinator"], status["voters"]) == ("covey", "node1", ["node1"])
    assert (status["health"], status["problems"], status["common_knowledge"]) == ("ok", [], True)
    [row] = node.ask(Nodes("NODE1"))
    assert (row["name"], row["address"], row["state"], row["role"]) == (
        "node1",
        node.address,
        "alive",
        "worker",
    )
    assert (row["healthy"], row["drained"], row["reason"]) == (True, False, None)
    assert row["cpu_level"] and len(row["jar_digest"]) == 64 and row["heartbeat"]["pid"] == node.pid()
    with pytest.raises(NotFoundError, match="the nearest is node1"):
        node.ask(Nodes("nod1"))


def test_a_job_runs(node):
    job = submit(node, "true")
    assert node.ask(Wait([job])) == [[job, "succeeded"]]


def test_a_malformed_request_fails_alone(node):
    with node.connect() as connection:
        for request, request_id in [({"op": "dance", "id": 4}, 4), ({"op": "show", "id": 5}, 5), ([1], 0)]:
            connection.send(request)
            reply = connection.receive()
            assert (reply["id"], reply["error"]["kind"]) == (request_id, "usage")
        connection.socket.sendall(frame(b"\xc1\xff"))
        assert connection.receive()["error"]["kind"] == "usage"
        with pytest.raises(UsageError, match="--cpus"):
            connection.ask(Submit([JobOptions("t", [b"true"], b"/", cpus="many")]))
        with pytest.raises(UsageError):
            connection.ask({"op": "enqueue", "jobs": []})
        with pytest.raises(UnavailableError):
            connection.ask(OpenStream("0123"))
        assert connection.ask(Status())["health"] == "ok"


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", (limits.MESSAGE_BYTES + 1).to_bytes(4) + b"\1"])
def test_what_is_no_frame_gets_a_reason_and_is_cut_off(node, data):
    with node.connect() as connection:
        connection.socket.sendall(data)
        assert connection.receive()["error"]["kind"] == "protocol"
        assert connection.socket.recv(1) == b""


def test_a_client_that_does_not_read_harms_nobody_and_misses_nothing(node):
    with node.connect() as slow:
        slow.socket.sendall(b"".join(frame(msgspec.msgpack.encode(Nodes(id=n))) for n in range(1500)))
        assert node.status()["health"] == "ok"
        assert [slow.receive()["id"] for _ in range(1500)] == list(range(1500))


def test_requests_of_a_client_that_goes_are_dropped(node):
    def in_flight():
        return node.ask(Nodes("node1"))[0]["heartbeat"]["requests_in_flight"]

    job = submit(node, "true", hold=True)
    with node.connect() as connection:
        for number in range(20):
            connection.send(Wait([job], id=number))
        wait_until(lambda: in_flight() == 20, "the requests to show")
    wait_until(lambda: in_flight() == 0, "the requests to go")


@pytest.mark.slow
def test_a_second_daemon_is_kept_out_of_the_folder(node):
    done = subprocess.run(node.command(), env=node.environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"another coveyd (process {node.pid()})" in done.stderr
    assert node.status()["health"] == "ok"


def test_sigterm_leaves_the_keeper_and_stop_leaves_nothing(tmp_path):
    with Cluster(tmp_path) as cluster:
        [node] = cluster.start(1)
        job, task = start_sleeper(node)
        keeper, coordinator = node.pid("keeper"), node.pid("coordinator")
        node.kill("agent", signal.SIGTERM)
        assert node.process.returncode == 0
        assert (is_running(coordinator), is_running(keeper), is_running(task)) == (False, True, True)

        node.start()
        assert node.ask(Show(job))["state"] == "running"
        assert node.pid("keeper") == keeper
        with node.connect() as waiting:
            waiting.send(Wait([job]))
            node.stop()
            assert waiting.receive()["result"] == [[job, "failed"]]
        assert (node.process.returncode, cluster.processes()) == (0, [])
        assert "Traceback" not in node.log()


@pytest.mark.slow
def test_stop_works_when_only_the_keeper_runs(tmp_path):
    with Cluster(tmp_path) as cluster:
        [node] = cluster.start(1)
        start_sleeper(node)
        node.freeze("coordinator")
        node.kill("agent")
        node.stop()
        assert cluster.processes() == []


@pytest.mark.slow
def test_the_coordinator_and_the_keeper_are_started_again(tmp_path):
    with Cluster(tmp_path) as cluster:
        [node] = cluster.start(1)
        job, task = start_sleeper(node)
        node.kill("coordinator")
        assert node.ask(Show(job))["state"] == "running"
        node.kill("keeper")
        assert node.ask(Wait([job])) == [[job, "lost"]]
        assert not is_running(task)
        assert node.covey("run", "echo", "back").stdout == "back\n"


@pytest.mark.slow
def test_a_node_may_listen_on_a_name(tmp_path):
    with Cluster(tmp_path) as cluster:
        port = 10_000 + 3 * random.randrange(2000)  # Every test shares this address.
        [node] = cluster.start(1, ["--listen", f"localhost:{port}"])
        assert node.covey("run", "echo", "named").stdout == "named\n"
