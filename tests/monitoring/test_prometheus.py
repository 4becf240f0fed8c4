"""The shipped configuration, rules and dashboard, before Prometheus itself."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest

from covey.agent.exposition import render
from tests.cluster import Cluster, wait_until
from tests.monitoring.snapshots import LEADER, ROOT

pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif(
        not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs Prometheus"
    ),
]

DEPLOY = ROOT / "deploy/prometheus"
FLAGS = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn")
DASHBOARD_VARIABLES = {"$cluster": "covey", "$node": ".+", "$__rate_interval": "5m"}


def promtool(*arguments, text=b""):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
        return answer.read()


def test_promtool_accepts_the_metrics_the_configuration_and_the_rules():
    promtool("check", "metrics", text=render(LEADER))
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("test", "rules", ROOT / "tests/monitoring/alerts_test.yml")


@contextlib.contextmanager
def prometheus(folder, host, nodes):
    """Runs the shipped files with their waits shortened. Gives a function that answers queries."""
    folder.mkdir()
    settings = re.sub(r"interval: \w+", "interval: 1s", (DEPLOY / "prometheus.yml").read_text())
    head, source = settings.split("      - url: http://localhost:7702")
    sources = "".join(f"      - url: {node.metrics_url}{source}" for node in nodes)
    (folder / "prometheus.yml").write_text(head + sources)
    (folder / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 1s", (DEPLOY / "alerts.yml").read_text()))
    with socket.create_server((host, 0)) as probe:
        address = f"{host}:{probe.getsockname()[1]}"

    def query(expression):
        answer = fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return [row for row in json.loads(answer)["data"]["result"] if row["value"][1] != "NaN"]

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}", *FLAGS], cwd=folder) as server:
        try:
            yield query
        finally:
            server.kill()


def dashboard_queries():
    dashboard = json.loads((ROOT / "deploy/grafana/covey.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"]:
        if match := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            queries.append(f"count by ({match[2]}) ({match[1]})")
    return [re.sub(r"\$\w+", lambda name: DASHBOARD_VARIABLES[name[0]], query) for query in queries]


@pytest.mark.timeout(300)
def test_prometheus_finds_a_cluster_fills_the_dashboard_and_notices_a_dead_node(tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        nodes = cluster.start(3)
        with prometheus(tmp_path / "prometheus", cluster.new_host(), nodes[:2]) as query:

            def firing():
                alerts = query('ALERTS{alertstate="firing"}')
                return {(row["metric"]["alertname"], row["metric"].get("node")) for row in alerts}

            wait_until(lambda: len(query("up == 1")) == 3, "three scrapes")
            assert sorted(row["metric"]["node"] for row in query("up")) == [node.name for node in nodes]

            cluster.covey("submit", "--wait", "--array", "1-20", "true")
            for expression in dashboard_queries():
                wait_until(lambda: query(expression), expression)  # noqa: B023
            wait_until(lambda: query('covey_tasks{state="succeeded"} == 20'), "the tasks' count")
            wait_until(
                lambda: query('covey_task_outcomes_total{outcome="succeeded"} == 20'), "their outcomes"
            )
            for node in nodes:
                promtool("check", "metrics", text=fetch(f"{node.metrics_url}/metrics"))
            assert ("CoveyNodeDead", None) not in firing()

            nodes[0].kill("agent")
            wanted = {("CoveyNodeDead", None), ("CoveyAgentDown", nodes[0].name)}
            wait_until(lambda: wanted <= firing(), "the alerts")
