"""The checker passes a true history, and catches each kind of false one."""

import os
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from tests.chaos import diary
from tests.chaos.checker import History, violations
from tests.chaos.nemesis import Massacre
from tests.chaos.workload import Order
from tests.cluster import wait_until

RAN = "1 a start, 1 a success"


def history(story=RAN, state="succeeded", attempt=1, node="a", exit_code=0, massacres=(), **options):
    """One task, whose lines are given as "ATTEMPT NODE EVENT"."""
    words = (part.split() for part in story.split(",") if part)
    return History(
        [Order("job", options=options, ids=[1, 1])],
        [diary.Line("job", 0, int(number), where, "0", event) for number, where, event in words],
        [SimpleNamespace(id=1, name="job", state=state, counts={}, submitted=10, ended=20)],
        {
            1: [
                SimpleNamespace(
                    index=0, state=state, attempt=attempt, node=node, exit_code=exit_code, reason=None
                )
            ]
        },
        list(massacres),
    )


def edited(edit):
    edit(found := history())
    return found


TRUE = [
    history(),
    history("1 a start, 1 a failure, 2 b start, 2 b success", attempt=2, node="b", retries=1),
    history(f"{RAN}, 2 b start, 2 b success", attempt=2, node="b", rerun_lost=1),
    history("1 a start", "lost", exit_code=None, massacres=[Massacre("a", 12, 13)]),
    history("1 a start, 2 a start", "lost", 2, exit_code=None, rerun_lost=1),
]
FALSE = [
    ("is missing", edited(lambda found: found.jobs.clear())),
    ("as jobs [1, 2]", edited(lambda found: found.orders[0].ids.append(2))),
    ("more often than it was ordered", edited(lambda found: found.jobs.append(found.jobs[0]))),
    ("0 of its 1 tasks", edited(lambda found: found.tasks[1].clear())),
    ("unlike its tasks", edited(lambda found: setattr(found.jobs[0], "state", "failed"))),
    (
        "shared CPU 0",
        edited(lambda found: found.lines.insert(1, diary.Line("other", 0, 1, "a", "0", "start"))),
    ),
    ("never ended", history("1 a start", "running")),
    ("too often", history(f"1 b start, {RAN}", retries=1)),
    ("too often", history("1 b start, 2 a start, 2 a success", attempt=2)),
    ("overlapped", history("1 b start, 2 a start, 1 b failure, 2 a success", attempt=2, rerun_lost=1)),
    ("overlapped", history("1 b start, 2 a start, 2 a overlap, 2 a success", attempt=2, rerun_lost=1)),
    ("after a success", history(f"{RAN}, 2 a start, 2 a success", attempt=2, retries=1)),
    ("unknown to the ledger", history(attempt=0, state="cancelled")),
    ("forbidden host", edited(lambda found: found.orders[0].options.update(node="b"))),
    ("false success", history("")),
    ("false success", history("1 a start, 1 a interrupted")),
    ("false success", history(f"{RAN}, 2 a start", attempt=2, rerun_lost=1)),
    ("false failure", history(state="failed", exit_code=diary.FAILURE_CODE)),
    (
        "denied its retries",
        history("1 a start, 1 a failure", "failed", exit_code=diary.FAILURE_CODE, retries=1),
    ),
    ("by nobody", history("1 a start", "cancelled")),
    ("no cause", history(state="lost")),
    ("no cause", history("1 a start", "lost", massacres=[Massacre("a", 1, 2), Massacre("b", 12, 13)])),
    ("no cause", history("1 a start", "lost", rerun_lost=1)),
]


@pytest.mark.parametrize("true", TRUE)
def test_a_true_history_passes(true):
    assert violations(true) == []


@pytest.mark.parametrize(("words", "false"), FALSE)
def test_a_false_history_is_caught(words, false):
    assert any(words in violation for violation in violations(false))


def test_a_real_task_notices_its_living_predecessor(tmp_path):
    def attempt(number, seconds):
        environment = {"COVEY_TASK": "0", "COVEY_ATTEMPT": number, "COVEY_NODE": "a", "COVEY_CPUSET": "0"}
        command = map(str, Order("job", sleep=diary.sleep(seconds)).command)
        return subprocess.Popen(list(command), cwd=tmp_path, env=environment, process_group=0)

    diary.prepare(tmp_path).close()
    with attempt("1", 100) as first:
        try:
            wait_until(lambda: "sleep" in [child.name() for child in psutil.Process(first.pid).children()])
            assert attempt("2", 0.01).wait() == 0
        finally:
            os.killpg(first.pid, signal.SIGTERM)
    assert first.returncode == 0
    assert [(line.attempt, line.event) for line in diary.read(tmp_path)] == [
        *((1, "start"), (2, "start"), (2, "overlap"), (2, "success"), (1, "interrupted"))
    ]
