import re

import msgspec
import pytest

from covey.agent.exposition import render
from covey.protocol.vitals import Vitals
from tests.monitoring.snapshots import LEADER, ROOT, series

NAMES = set(re.findall(r"^# TYPE (\S+)", render(LEADER).decode(), re.MULTILINE))


def test_the_promised_metrics_and_their_zeros():
    wanted = {
        ("covey_members", "alive"): 2,
        ("covey_members", "suspect"): 0,
        "covey_common_knowledge": 1,
        "covey_coordinator": 1,
        ("covey_heartbeats_refused_total", "key"): 5,
        ("covey_heartbeats_refused_total", "replay"): 0,
        ("covey_tasks", "queued"): 4,
        ("covey_tasks", "lost"): 0,
        ("covey_task_outcomes_total", "succeeded"): 6,
        ("covey_task_outcomes_total", "out_of_memory"): 0,
        ("covey_queue_wait_seconds_bucket", "1.0"): 5,
        ("covey_queue_wait_seconds_bucket", "+Inf"): 6,
        "covey_queue_wait_seconds_sum": 7.5,
        ("covey_node_info", "lab", "ab" * 32, 'no"de\\\n1', "worker"): 1,
    }
    found = series(render(LEADER))
    assert {key: found[key] for key in wanted} == wanted


def test_every_number_of_the_vitals_is_exported():
    vitals = LEADER.vitals
    numbers = msgspec.structs.asdict(vitals) | {"gflops": vitals.gflops * 1e9}
    queue, use = numbers.pop("queues")[0], numbers.pop("utilization")
    wanted = {*numbers.values(), queue.threads, queue.depth}
    wanted |= {*msgspec.structs.astuple(use.node), *msgspec.structs.astuple(use.tasks)}
    assert wanted <= set(series(render(LEADER)).values())


def test_what_is_unknown_or_the_leaders_is_left_out():
    follower = series(render(LEADER._replace(leading=False, vitals=Vitals())))
    assert (follower["covey_coordinator"], follower["covey_ledger_index"]) == (0, 9)
    assert not {"covey_flops", "covey_load_average", ("covey_tasks", "queued")} & set(follower)
    assert "covey_ledger_index" not in series(render(LEADER._replace(figures=None)))


def names_in(path):
    names = re.findall(r"covey_[a-z_]+", (ROOT / path).read_text())
    return {re.sub(r"_(bucket|sum|count)$", "", name) for name in names}


def test_the_docs_list_every_metric_and_alert():
    assert names_in("docs/monitoring.md") == NAMES
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert re.findall(r"^\| `(Covey\w+)`", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE) == alerts


@pytest.mark.parametrize("path", ["deploy/prometheus/alerts.yml", "deploy/grafana/covey.json"])
def test_queries_name_real_metrics(path):
    assert set() < names_in(path) <= NAMES
