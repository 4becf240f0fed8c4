"""`covey up` and `covey down`."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from covey.client import discovery
from tests.cluster import COVEY, PATIENCE_S, clean_environment, is_running, wait_until


@pytest.fixture
def scratch(tmp_path):
    folder = tmp_path / ("long" * 30)
    folder.mkdir()
    yield folder
    for process in daemons(folder):
        with contextlib.suppress(psutil.Error):
            process.kill()


def daemons(scratch):
    found = psutil.process_iter(["cmdline"])
    return [
        process for process in found if any(str(scratch) in word for word in process.info["cmdline"] or ())
    ]


def environment(scratch):
    return clean_environment() | {"TMPDIR": str(scratch), "COVEYD_NAME": "must-not-leak"}


def covey(scratch, *words, code=0):
    done = subprocess.run(
        [*COVEY, *words], env=environment(scratch), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done


@pytest.mark.slow
def test_up_survives_a_dead_node_and_goes_down(scratch):
    assert "node1, node2, node3" in covey(scratch, "up").stderr
    names = covey(scratch, "run", "--each-node", "printenv", "COVEY_NODE").stdout.split()
    assert sorted(names) == ["node1", "node2", "node3"]
    assert "already up" in covey(scratch, "up").stderr
    assert "covey down" in covey(scratch, "up", "--nodes", "2", code=1).stderr

    pid = json.loads(covey(scratch, "nodes", "--json", "node1").stdout)[0]["heartbeat"]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    assert covey(scratch, "run", "--node", "node2", "echo", "hi").stdout == "hi\n"
    covey(scratch, "up")
    covey(scratch, "run", "--node", "node1", "true")

    covey(scratch, "submit", "sh", "-c", "sleep 60; :", str(scratch))
    covey(scratch, "down")
    assert (os.listdir(scratch), daemons(scratch)) == ([], [])
    assert "no local cluster" in covey(scratch, "down").stderr


def test_a_throwaway_cluster_leaves_nothing(scratch):
    words = [*COVEY, "run", "sh", "-c", "echo $COVEY_NODE; exit 5"]
    assert covey(scratch, "up", "--nodes", "1", "--", *words, code=5).stdout == "node1\n"
    assert (os.listdir(scratch), daemons(scratch)) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_throwaway_cluster_goes_when_up_is_ended(scratch, number):
    words = [*COVEY, "up", "--nodes", "1", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(
        words, env=environment(scratch), stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as up:
        assert up.stdout.readline() == b"\n"
        up.send_signal(number)
        assert up.wait(PATIENCE_S) == (143 if number == signal.SIGTERM else -9)
    wait_until(lambda: not os.listdir(scratch) and not daemons(scratch))


def test_a_folder_that_others_can_enter_is_not_trusted(scratch, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch))
    folder = discovery.local_folder()
    os.makedirs(f"{folder}/node1")
    os.chmod(folder, 0o777)
    assert discovery.node_folders(folder) == []
    assert folder in covey(scratch, "up", code=1).stderr
    os.chmod(folder, 0o700)
    assert discovery.node_folders(folder) == [f"{folder}/node1"]
