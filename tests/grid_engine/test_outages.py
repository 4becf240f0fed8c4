"""qstat never shows an empty queue because the coordinator is missing."""

from xml.etree import ElementTree

import pytest

from tests.cluster import Cluster, wait_until
from tests.grid_engine.lab import Lab


@pytest.fixture
def own_cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start(3)
        yield cluster


def test_commands_ride_out_an_election(own_cluster, tmp_path):
    leader = own_cluster.leader()
    lab = Lab(next(node for node in own_cluster.nodes if node is not leader), tmp_path)
    ended, held = lab.submit("-b", "y", "true"), lab.submit("-h", "-b", "y", "true")
    lab.wait(ended)
    leader.kill("agent")
    assert lab.states() == {held: "hqw"}
    listed = ElementTree.fromstring(lab.run("qstat", "-xml", "-s", "z").stdout).iter("JB_job_number")
    assert [int(job.text) for job in listed] == [ended]


@pytest.mark.slow
def test_without_a_majority_qstat_fails_and_the_others_wait(own_cluster, tmp_path):
    first, *others = own_cluster.nodes
    lab = Lab(first, tmp_path)
    with lab.spawn("qsub", "-terse", "-sync", "y", "-h", "-b", "y", "exit 3") as waiting:
        id = int(waiting.stdout.readline())
        for node in others:
            node.kill("agent")
        wait_until(lambda: not first.status()["coordinator"])
        commands = lab.spawn("qstat"), lab.spawn("qstat", "-xml"), lab.spawn("snakemake-status", id)
        results = [(each.communicate(timeout=60)[0], each.returncode) for each in commands]
        assert results == [("", 1), ("", 1), ("running\n", 0)]
        others[0].start()
        lab.run("qrls", id)
        assert waiting.wait(60) == 3
