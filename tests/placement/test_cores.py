import pytest

from covey.protocol.binding import parse
from covey.protocol.job import ALL_CPUS, Allocation
from covey.protocol.topology import Topology

from .shared import cases
from .world import World, host, topology


def granted(layout, busy=(), offered=None, cpus=1, **needs):
    """The allocation that a job gets beside these busy CPUs, or None if it waits."""
    world = World(host("n", layout=layout, offered=offered))
    world.scheduler.book(0, "id-n", "bob", Allocation(tuple(busy)), world.now)
    world.submit(cpus, **needs)
    return next((task.allocation for task in world.place()), None)


def test_every_binding_observed_on_grid_engine():
    for case in cases("binding_cases.json"):
        layout = topology(case["sockets"], case["cores"], case["threads"])
        busy = [cpu for socket, core in case["busy"] for cpu in layout.sockets[socket][core]]
        allocation = granted(layout, busy, binding=str(parse(case["request"])))
        right = case.get("documented", case["granted"])
        assert (allocation and list(map(list, allocation.cores))) == right, case
        if right:
            assert list(allocation.cpus) == sorted(cpu for s, c in right for cpu in layout.sockets[s][c])


def test_logical_numbers_count_cores_that_are_not_offered():
    layout = topology(1, 4, 2)
    offered = [1, 2, 6, 3, 7]  # none of core 0, and half of core 1
    assert granted(layout, offered=offered, binding="set explicit:0,2").cpus == (2, 6)
    assert granted(layout, offered=offered, binding="set explicit:0,1") is None
    assert granted(layout, offered=offered, binding="set linear:2").cores == ((0, 2), (0, 3))
    assert granted(layout, offered=offered, binding="set striding:2:2") is None


def test_one_busy_thread_makes_its_core_busy():
    assert granted(topology(1, 2, 2), busy=[2], binding="set linear:1").cores == ((0, 1),)


def test_runs_cross_sockets_of_unequal_size():
    layout = Topology((((0,),), ((1,), (2,), (3,))), ())
    assert granted(layout, binding="set linear:3:0,0").cores == ((0, 0), (1, 0), (1, 1))
    assert granted(layout, binding="set striding:2:3").cores == ((0, 0), (1, 2))
    assert granted(layout, binding="set linear:1:0,1") is None


@pytest.mark.parametrize(
    ("cpus", "binding", "cores"),
    [(3, "linear:slots", 3), (0.5, "linear:slots", 1), (ALL_CPUS, "linear:slots", 4), (8, "linear:2", 2)],
)
def test_a_binding_decides_the_cpus_and_slots_means_cpus(cpus, binding, cores):
    allocation = granted(topology(2, 2, 2), cpus=cpus, binding=f"set {binding}")
    assert (len(allocation.cores), len(allocation.cpus), allocation.share) == (cores, 2 * cores, 1000)


@pytest.mark.parametrize(
    ("busy", "count", "right"),
    [
        ([], 4, (0, 1, 8, 9)),  # whole cores
        ([0], 1, (8,)),  # a split core is used up first
        ([0], 3, (1, 8, 9)),
        ([0, 1, 8], 6, (4, 5, 6, 12, 13, 14)),  # the NUMA node that holds it all
        ([4, 12], 2, (5, 13)),  # the fuller node, which keeps the other free
        ([0, 1, 2, 3], 2, (4, 12)),  # but whole cores come before that
        ([0, 8], 10, (1, 4, 5, 6, 7, 9, 12, 13, 14, 15)),  # too many for one node
    ],
)
def test_plain_cpus_take_whole_cores_on_one_numa_node(busy, count, right):
    assert granted(topology(2, 4, 2), busy, cpus=count).cpus == right


def test_every_count_fits_on_real_machines():
    names = ["intel-hybrid-6p-8e", "intel-2s-cpu0-offline", "amd-4s-sparse-numa-ids", "amd-4s-cgroup2-cpuset"]
    for name in names:
        machine = cases(f"topologies/{name}.json")["expected"]
        numa = tuple((int(number), tuple(cpus)) for number, cpus in machine["numa"].items())
        layout = Topology(tuple(tuple(map(tuple, socket)) for socket in machine["sockets"]), numa)
        allowed = set(machine["allowed"])
        for count in range(1, len(allowed) + 1):
            cpus = set(granted(layout, offered=sorted(allowed), cpus=count).cpus)
            assert len(cpus) == count
            assert cpus <= allowed
            if any(len(allowed.intersection(node)) >= count for _, node in numa):
                assert sum(1 for _, node in numa if cpus.intersection(node)) <= 1, (name, count)


def test_fractions_share_a_cpu_and_hand_it_back_whole():
    world = World(host("a", 2), host("b", 2))
    shares = [world.run(cpus) for cpus in (0.5, 0.25, 0.25)]
    assert len({(task.node, task.allocation.cpus) for task in shares}) == 1
    assert world.run(0.25).allocation.cpus != shares[0].allocation.cpus
    world.end(*shares)
    assert world.run(1, hosts=(shares[0].node,)).allocation == Allocation((0,), cores=((0, 0),))


def test_all_cpus_means_those_offered_and_waits_for_them():
    assert granted(topology(1, 4), offered=[1, 3], cpus=ALL_CPUS).cpus == (1, 3)
    assert granted(topology(1, 4), busy=[2], cpus=ALL_CPUS) is None
