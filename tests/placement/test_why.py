from dataclasses import replace

import pytest
from msgspec import structs

from .world import G, World, host


@pytest.fixture
def world():
    return World(
        host("Alpha", labels=(("rack", "a"),), cpu_flags=("avx",), level="sandybridge"),
        host("beta", level="zen3"),
        host("gamma", 8, down="is dead", level="zen3"),
        host("laptop", 64, role="client"),
        host("old", 64, refused="runs another jar"),
        host("own", 64, only_user="bob"),
    )


@pytest.mark.parametrize(
    ("needs", "reason"),
    [
        ({"cpus": 9}, "offers 4 CPUs, and the job needs 9"),
        ({"memory": 17 * G}, "offers 16G of memory, and the job needs 17G"),
        ({"memory": 16 * G + 1024}, "offers 16G of memory, and the job needs 1K more"),
        ({"gpus": 1}, "offers 0 GPUs, and the job needs 1"),
        ({"resources": (("matlab", 2),)}, "offers 0 of the resource matlab, and the job needs 2"),
        ({"labels": (("rack", "b"),)}, "lacks the label rack=b (it has rack=a)"),
        ({"cpu_level": "haswell"}, "its CPU level is sandybridge, not haswell or later; it lacks "),
        ({"binding": "set linear:9"}, "offers 4 whole cores, and the job needs 9 for the binding linear:9"),
        ({"binding": "set explicit:1,0"}, "does not offer the cores that the binding explicit:1,0 needs"),
        ({"hosts": ("alpha",), "declined": (("id-Alpha", "no /data"),)}, "declined the job: no /data"),
    ],
)
def test_a_refusal_and_why_give_the_same_reason(world, needs, reason):
    demand = world.demand(**needs)
    refusal, why = world.scheduler.impossible(demand), world.scheduler.why(demand, world.now)
    [given] = refusal.nodes["Alpha"]
    assert given.startswith(reason)
    assert why.nodes["Alpha"] == [given]
    assert refusal.summary.startswith("no node can run this job: ")
    assert reason in refusal.summary
    assert all(refusal.nodes.values())
    assert world.scheduler.eligible(demand) == []


def test_a_job_that_only_a_dead_host_could_run_waits_for_it(world):
    demand = world.demand(8)
    assert world.scheduler.impossible(demand) is None
    assert world.scheduler.eligible(demand) == ["id-gamma"]
    why = world.scheduler.why(demand, world.now)
    assert why.summary == "it waits for a node: gamma is dead"
    assert why.nodes["laptop"] == ["is a client and runs no tasks"]
    assert why.nodes["old"] == ["runs another jar"]
    assert why.nodes["own"] == ["runs only the tasks of bob, as its daemon is not root"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [("alpah", "(nearest: Alpha)"), ("zzz", "(the nodes are Alpha, beta, gamma and 3 more)")],
)
def test_an_unknown_host_gets_the_nearest_names(world, name, advice):
    refusal = world.scheduler.impossible(world.demand(hosts=(name,)))
    assert refusal.summary == f"no node can run this job: there is no node '{name}' {advice}"


def test_a_gang_counts_its_hosts(world):
    assert world.scheduler.impossible(world.demand(gang=4)).summary.startswith(
        "the job needs 4 nodes, and only 3 can run it"
    )
    job = world.submit(gang=3)
    assert world.why(job).summary == "it waits for 3 nodes at once, and 2 can start it: gamma is dead"


def test_an_empty_cluster_says_so():
    world = World()
    assert world.scheduler.impossible(world.demand()).summary.endswith("the cluster has no nodes")


def test_many_hosts_are_grouped_in_one_line():
    world = World(*[host(f"n{n:02}") for n in range(40)], host("sick", unfit="is unhealthy: disk\nfull"))
    world.submit(3, tasks=40)
    world.place()
    why = world.why(world.submit(2))
    assert why.summary == (
        "it waits for a node: 40 nodes short of CPUs (n00 has 1 CPU free, and the job needs 2); "
        "sick is unhealthy: disk full"
    )
    assert len(why.nodes) == 41


def test_a_reservation_names_its_job_and_the_way_round_it():
    world = World(host("n"))
    world.run(time_limit=600)
    wide, narrow = world.submit(4, priority=1), world.submit()
    assert world.place() == []
    assert world.why(narrow).nodes == {
        "n": [f"is reserved for job {wide} (a job with a --time-limit under 10m would fit in before it)"]
    }


def test_a_preference_says_how_long_it_holds_out():
    world = World(host("best", 1), host("other"))
    world.run(hosts=("best",))
    job = world.submit(prefer=(("best", 1),), prefer_wait=90)
    assert world.why(job).summary == (
        "it waits up to 1m30s more for its preferred host: best has 0 CPUs free, and the job needs 1"
    )
    world.now += 90
    assert world.why(job).summary == "it can start now on other"


def test_a_refused_namesake_does_not_hide_the_real_host():
    twin = host("N", refused="has a name that is taken")
    world = World(host("n"), replace(twin, info=structs.replace(twin.info, name="n")))
    assert world.why(world.submit()).nodes == {"n": []}
