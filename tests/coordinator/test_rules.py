"""Submission rules."""

import sys

import pytest

from covey.coordinator import rules
from covey.protocol.errors import RefusedError, UsageError
from covey.protocol.job import JobSpec, Program

SCRIPT = f"""#!{sys.executable}
import json, sys
for line in sys.stdin:
    options = json.loads(line)["options"]
    if options["binding"] and "explicit" in options["binding"]:
        answer = {{"verdict": "reject", "message": "let the scheduler choose the cores"}}
    elif options["time_limit"] is None:
        answer = {{"verdict": "correct", "options": {{"time_limit": "1h", "env": ["SITE=here"]}}}}
    else:
        answer = {{"verdict": "accept"}}
    print(json.dumps(answer))
"""


@pytest.fixture
def ruled(client):
    yield client
    client.set_rules("")


def test_rules_accept_correct_and_reject(ruled, cluster):
    ruled.set_rules("\ufeff" + SCRIPT.replace("\n", "\r\n"))
    command = [b"sh", b"-c", b'echo "$SITE $MINE $0"', b"\xff"]
    corrected, accepted = ruled.submit_many([command, (command, {"time_limit": 60})], env={"MINE": "kept"})
    assert [job.show().time_limit for job in (corrected, accepted)] == [3600, 60]
    ruled.wait_all([corrected, accepted])
    assert (corrected.output(), accepted.output()) == (b"here kept \xff\n", b" kept \xff\n")
    refused = cluster.nodes[2].covey("run", "--binding", "explicit:0,0", "true", check=False)
    assert refused.returncode == 125 and "let the scheduler choose the cores" in refused.stderr


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("exit 3", "exit code 3"),
        ("true", "printed 0 line"),
        ("echo yes", "cannot be used"),
        ("yes", "without end"),
        ("""echo '{"verdict": "correct", "options": {"cpus": "many"}}'""", "--cpus"),
        ("""echo '{"verdict": "correct", "options": {"token": "x"}}'""", "token cannot"),
    ],
)
def test_a_broken_script_rejects(ruled, body, message):
    ruled.set_rules(f"#!/bin/sh\n{body}\n")
    with pytest.raises(RefusedError, match=message):
        ruled.submit(["true"])


def test_a_job_that_exists_is_not_judged_again(ruled):
    job = ruled.submit(["true"], token="before the rules")
    ruled.set_rules("#!/no/such/interpreter\n")
    assert ruled.submit(["true"], token="before the rules") == job
    with pytest.raises(RefusedError, match="could not be run"):
        ruled.submit(["true"])
    with pytest.raises(UsageError, match="interpreter"):
        ruled.set_rules("print(1)")


async def test_a_script_that_hangs_rejects(tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "TIMEOUT_S", 0.2)
    spec = JobSpec("token", "name", Program((b"true",), b"/"))
    with pytest.raises(RefusedError, match="no answer"):
        await rules.Runner(tmp_path).apply(b"#!/bin/sh\nsleep 1000\n", "alice", [spec], ())
