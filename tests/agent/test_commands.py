"""`coveyd` given bad input: a clear message, the right exit code, and no traceback."""

import json
import os
import socket
import stat
import subprocess

import pytest

from covey.agent.main import main
from tests.cluster import PORT, Cluster


@pytest.fixture
def coveyd(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COVEYD_CONFIG", os.devnull)
    monkeypatch.setenv("COVEYD_DIR", "node")
    monkeypatch.setenv("COVEYD_LISTEN", "127.0.0.1:17700")

    def run(words):
        code = main(words.split())
        return code, *capsys.readouterr()

    return run


def test_keygen_writes_a_private_key_and_never_overwrites(coveyd, tmp_path):
    assert coveyd("keygen key")[:2] == (0, "")
    key = (tmp_path / "key").read_bytes()
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    code, _, message = coveyd("keygen key")
    assert (code, (tmp_path / "key").read_bytes()) == (1, key)
    assert "never overwritten" in message


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("run", 2, "--key-file"),
        ("run --key-file missing", 1, "missing does not exist"),
        ("run --key-file open", 1, "chmod 600"),
        ("run --key-file .", 1, "Is a directory"),
        ("run --key-file key --lisen x", 2, "the nearest option is --listen"),
        ("run --key-file key --listen a:b", 2, "--listen: 'a:b' is not HOST:PORT"),
        ("run --key-file key --expect 1 --join 127.0.0.1", 2, "excludes --join"),
        ("run --key-file key --cpuset 9999", 2, "9999"),
        ("run --key-file key --jar nowhere", 2, "nowhere"),
        ("run --key-file key --config nowhere", 2, "cannot read the configuration file"),
        ("run --key-file key --dir key", 1, "is not a folder"),
        ("keygen nowhere/key", 1, "cannot write"),
        ("stop --dir nowhere", 1, "there is no node at"),
        ("recover --key-file key", 1, "there is no node at"),
    ],
)
def test_bad_input(coveyd, tmp_path, words, code, message):
    coveyd("keygen key")
    coveyd("keygen open")
    (tmp_path / "open").chmod(0o640)
    actual, out, err = coveyd(words)
    assert (actual, out) == (code, "")
    assert message in err


def test_inspect_needs_no_key_and_leaves_nothing(coveyd, tmp_path):
    code, out, _ = coveyd("inspect --label rack=a")
    report = json.loads(out)
    cpus = {cpu for package in report["topology"] for core in package for cpu in core}
    assert (code, report["labels"], list(tmp_path.iterdir())) == (0, {"rack": "a"}, [])
    assert cpus >= os.sched_getaffinity(0)
    assert report["heartbeat"]["jar_digest"] == report["jar_digest"]


def test_a_client_announces_that_it_offers_nothing(coveyd):
    heartbeat = json.loads(coveyd("inspect --client")[1])["heartbeat"]
    assert (heartbeat["client"], heartbeat["watchdog_client"], heartbeat["cpus_offered"]) == (True, False, 0)


@pytest.mark.parametrize(
    ("kind", "offset"),
    [
        (socket.SOCK_DGRAM, 0),
        *(pytest.param(socket.SOCK_STREAM, n, marks=pytest.mark.slow) for n in range(3)),
    ],
)
def test_a_port_in_use_is_named(tmp_path, kind, offset):
    with Cluster(tmp_path) as cluster, socket.socket(type=kind) as taken:
        node = cluster.define(options=["--expect", 1])
        taken.bind((node.host, PORT + offset))
        if kind == socket.SOCK_STREAM:
            taken.listen()
        done = subprocess.run(
            node.command(), env=cluster.environment, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 1
        assert f"port {PORT + offset} is already in use" in done.stderr
        assert "Traceback" not in done.stderr
        assert cluster.processes() == []
