"""The real dask-jobqueue, Parsl and Snakemake, from the extra `workflows`, on three hosts.

Each workflow has two jobs running when the coordinator dies and one of the two is deleted. It must then
submit another, and reach the right result. All of it runs in network namespaces that lead nowhere else.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster import Cluster, wait_until
from tests.grid_engine.lab import Lab, machine

WORKFLOWS = Path(__file__).with_name("workflows")
SNAKEMAKE = [
    *("-m", "snakemake", "--snakefile", WORKFLOWS / "Snakefile", "--jobs", "2", "--cores", "4"),
    *("--retries", "1", "--scheduler", "greedy", "--seconds-between-status-checks", "1"),
    *("--executor", "cluster-generic"),
    *("--cluster-generic-submit-cmd", "qsub -terse -cwd -V -pe smp {threads}"),
    *("--cluster-generic-status-cmd", "snakemake-status", "--cluster-generic-cancel-cmd", "qdel"),
]

pytestmark = [pytest.mark.peer, pytest.mark.skipif(os.geteuid() != 0, reason="namespaces need root")]


def needs(module):
    return pytest.mark.skipif(not find_spec(module), reason="pip install 'covey[workflows]'")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    root = tmp_path_factory.mktemp("workflows")
    with Cluster(root, namespaces=True) as cluster:
        cluster.start(3, machine(root / "machine", 1, 4, 1))
        yield cluster


def disturbed_run(cluster, folder, arguments):
    """The states of the workflow's jobs at the end, with the deleted one first."""
    cluster.wait_ready()
    leader = cluster.leader()
    lab = Lab(next(node for node in cluster.nodes if node is not leader), folder)
    path = f"{lab.commands}:{Path(sys.executable).parent}:/usr/bin:/bin"
    environment = lab.environment | {"PATH": path, "OWN_ADDRESS": lab.node.host}
    with (folder / "log").open("w") as log:
        command = [*lab.node.prefix, sys.executable, *arguments]
        tool = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)

    def started():
        assert tool.poll() is None, "the workflow ended early"
        return sorted(int(path.suffix[1:]) for path in folder.glob("started.*"))

    try:
        wait_until(lambda: len(started()) == 2, "two jobs to work")
        first, second = started()
        leader.kill("agent")
        lab.run("qdel", second)
        assert cluster.leader(other_than=leader)
        leader.start()
        assert lab.wait(second).state == "cancelled"
        assert lab.states()[first] == "r"
        (folder / "disturbed").touch()
        wait_until(lambda: len(started()) == 3, "a new job to work")
        (folder / "finish").touch()
        assert tool.wait(60) == 0
    finally:
        tool.kill()
        tool.wait()
        print((folder / "log").read_text())
    with lab.client() as client:
        ids = [job.id for job in client.jobs("all", after=first - 1)]
        states = client.wait_all(ids, 60)
        assert all(client.task(id).attempt == 1 for id in ids)
    return [states.pop(second), *states.values()]


@needs("dask_jobqueue")
def test_dask_jobqueue(hosts, tmp_path):
    states = disturbed_run(hosts, tmp_path, [WORKFLOWS / "with_dask.py"])
    assert (tmp_path / "result").read_text() == "30"
    assert len(list(tmp_path.glob("logs/dask-worker.o*"))) == len(states) >= 3


@needs("parsl")
def test_parsl(hosts, tmp_path):
    states = disturbed_run(hosts, tmp_path, [WORKFLOWS / "with_parsl.py"])
    assert (tmp_path / "result").read_text() == "30"
    assert (tmp_path / "states").read_text() == "COMPLETED RUNNING"
    assert len(states) == 3


@needs("snakemake_executor_plugin_cluster_generic")
def test_snakemake(hosts, tmp_path):
    states = disturbed_run(hosts, tmp_path, SNAKEMAKE)
    assert (tmp_path / "result").read_text() == "5\n"
    assert states == ["cancelled", "succeeded", "succeeded", "succeeded"]
