"""What the page is told, by a real cluster and by a very large imagined one."""

import time
from base64 import b64decode
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.web import answers, picture, tail, watch
from covey.protocol import local
from tests.cluster import wait_until
from tests.web.serving import serving
from tests.web.stand_in import ARRAY_TASKS, JOBS, NODES, stand_in


def owners(node):
    runs = node["runs"]
    return [tuple(runs[at : at + 2]) for at in range(0, len(runs), 3) for _ in range(runs[at + 2])]


def printed(answer):
    return b"".join(b64decode(data) for _, data in answer["pieces"])


def test_the_map_and_the_figures_are_true(web, client, gate):
    bound = client.submit(gate.command, node="node1", binding="explicit:1,2", memory="1M", name="bound")
    shares = [client.submit(gate.command, node="node2", cpus=part) for part in (0.25, 0.5)]
    client.submit(["true"], array="1-1000000", hold=True)

    def complete():
        found = web.ask("cluster")
        return (
            found["load"]
            and found["load"]["cpus_reserved"] == 2.75
            and found["totals"]["tasks"]["held"]
            and found
        )

    found = wait_until(complete)
    one, two, three = found["map"]["nodes"]
    assert found["map"]["shapes"] == [[[[core, core + 8] for core in range(s, s + 4)] for s in (0, 4)]]
    assert owners(one) == [(0, 0)] * 12 + [(bound.id, 1000)] * 2 + [(0, 0)] * 2
    assert sorted(owners(two)) == [(0, 0)] * 15 + [(shares[1].id, 750)]
    assert owners(three) == [(picture.WITHHELD, 0)] + [(0, 0)] * 15
    assert [(job["id"], job["cpus"]) for job in found["map"]["jobs"]] == [
        (bound.id, 2),
        (shares[1].id, 0.5),
        (shares[0].id, 0.25),
    ]
    assert (found["load"]["cpus"], found["load"]["memory_reserved"]) == (47, 1 << 20)
    assert (found["totals"]["jobs"], found["totals"]["tasks"]["held"]) == (4, 1_000_000)
    assert [task["cpus"] for task in web.ask("node", name="NODE1")["tasks"]] == ["6,14"]
    column = found["series"].index("cpus_reserved")
    wait_until(lambda: web.ask("cluster")["history"][-1][column] == 2.75, "the chart to show it")


def test_jobs_and_tasks_come_in_pages(web, client):
    jobs = client.submit_many([["true"]] * 30, hold=True, name="many")
    first = web.ask("jobs", which="unfinished", name="many")
    second = web.ask("jobs", which="unfinished", name="many", after=first["jobs"][-1]["id"])
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == [job.id for job in jobs]
    assert (first["more"], second["more"]) == (True, False)

    array = client.submit(["true"], array="5-3000002:3", gpus=1, queue_anyway=True)
    found = web.ask("job", id=array.id, index=1_500_005)
    assert (found["size"], found["from"], found["tasks"][0]["index"]) == (1_000_000, 500_000, 1_500_005)
    assert len(found["tasks"]) == answers.TASK_ROWS
    assert found["why"] == array.why().summary
    assert [(nodes, "GPU" in why) for nodes, why in found["reasons"]] == [("node1, node2, node3", True)]
    assert web.ask("job", id=array.id, **{"from": 10**12})["tasks"][-1]["index"] == 3_000_002


def test_a_log_is_read_on_with_no_gap_or_repeat(web, client, gate):
    job = client.submit(
        ["sh", "-c", f"printf 'one\\377'; {gate.wait}; printf two; printf bad >&2"], node="node2"
    )
    place = {"job": job.id, "task": 0, "stream": "stdout"}
    first = wait_until(lambda: (found := web.ask("log", **place))["pieces"] and found)
    assert printed(first) == b"one\xff"
    gate.open()
    job.wait()
    rest = web.ask("log", **place, attempt=1, cursor=first["cursor"])
    assert (printed(rest), rest["state"]) == (b"two", "succeeded")
    assert printed(web.ask("log", **place, attempt=1, cursor=rest["cursor"])) == b""
    assert printed(web.ask("log", **place, attempt=0, cursor=rest["cursor"])) == b"one\xfftwo"
    assert printed(web.ask("log", **place | {"stream": "stderr"})) == b"bad"


def test_a_long_log_gives_its_end(web, client):
    job = client.submit(["seq", "500000"])
    job.wait()
    whole, parts = job.output(), [{"more": True, "cursor": None}]
    while parts[-1]["more"]:
        parts.append(web.ask("log", job=job.id, task=0, stream="both", attempt=1, cursor=parts[-1]["cursor"]))
    at = 0
    for part in parts[1:]:
        at += part["skipped"] + len(printed(part))
        assert whole[:at].endswith(printed(part)) and len(printed(part)) <= tail.TAIL_BYTES
    assert at == len(whole)


def test_the_first_failure_of_a_job_that_goes_on(web, client, gate):
    job = client.submit(
        ["sh", "-c", f"[ $COVEY_TASK = 2 ] && exit 3; {gate.wait}"], array="1-2", node="node1"
    )
    wait_until(lambda: job.show().failure)
    found = web.ask("job", id=job.id)
    assert (found["first_failure"], dict(found["fields"])["failure"]) == (2, "task 2 on node1: exited with 3")


def test_it_acts_on_jobs_and_passes_reasons_on(web, client):
    job = client.submit(["true"], hold=True, output="/dev/null")
    assert "/dev/null" in web.ask("log", status=404, job=job.id, task=0, stream="both")["error"]
    web.ask("control", "POST", job=job.id, action="release")
    assert job.wait().succeeded
    assert "no job 999999" in web.ask("control", "POST", 404, job=999999, action="cancel")["error"]


@pytest.mark.parametrize(
    ("what", "query", "status"),
    [
        ("job", {}, 400),
        ("job", {"id": "-1"}, 400),
        ("job", {"id": "9" * 30}, 400),
        ("job", {"id": 2**62}, 404),
        ("jobs", {"which": "some"}, 400),
        ("jobs", {"which": "all", "user": b"\xff\0", "after": 2**62}, 200),
        ("node", {"name": "nowhere"}, 404),
        ("node", {}, 400),
        ("cluster", {"span": 0}, 400),
        ("log", {"job": 1, "task": "x", "stream": "both"}, 400),
    ],
)
def test_odd_questions_get_plain_answers(web, what, query, status):
    assert ("error" in web.ask(what, status=status, **query)) == (status != 200)


def test_a_large_cluster_is_asked_little_however_many_tabs_look(tmp_path):
    with stand_in(tmp_path, "array") as agent, serving(tmp_path) as web:
        web.sign_in()
        found = wait_until(lambda: (found := web.ask("cluster"))["load"] and found)
        assert len(found["map"]["nodes"]) == NODES and len(found["map"]["shapes"]) == 1
        assert found["map_rest"] > 2 * watch.REST_S

        def looked_twice():
            assert web.ask("cluster", version=found["version"])["map"] is None
            return len(times(local.Usage)) >= 2

        def times(kind):
            return [at for request, at, _ in agent.asked if isinstance(request, kind)]

        web.ask("jobs", which="unfinished", after=JOBS // 2)
        web.ask("job", id=1, index=ARRAY_TASKS)
        wait_until(looked_twice)
        for kind, rest in (local.Usage, 2), (local.Nodes, 9), (local.Totals, 0.9):
            assert all(later - earlier > rest for earlier, later in pairwise(times(kind)))
        listings = [rows for request, _, rows in agent.asked if isinstance(request, local.Jobs | local.Tasks)]
        assert listings == [answers.JOB_ROWS + 1, answers.TASK_ROWS]


def test_the_history_levels_off_and_keeps_a_day():
    history, now = picture.History(), time.time() // 86400 * 86400
    for age in range(2 * 86400, 0, -5):
        history.add((now - age, 1 if age > 43200 else 3))
    day = history.last(86400, now)
    assert len(day) <= picture.CHART_POINTS + 1
    assert day[0][0] < now - 86000 and (day[0][1], day[-1][1]) == (1, 3)
    assert history.last(10 * 86400, now)[0][0] > now - 90000
    assert len(history.last(300, now)) == 60


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9))), st.integers(0, 300))
def test_the_position_of_an_index(parts, index):
    array, indexes = [], []
    for gap, count, step in parts:
        array.append((gap + max(indexes, default=0), count, step))
        indexes += range(array[-1][0], array[-1][0] + count * step, step)
    assert answers.position(SimpleNamespace(array=array), index) == sum(each < index for each in indexes)
