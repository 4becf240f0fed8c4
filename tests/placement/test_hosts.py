"""Which host a task gets, and what happens when hosts change."""

import pytest
from msgspec import structs

from covey.coordinator.placement.scheduler import Targets
from covey.protocol.job import Allocation

from .world import G, World, host, jobs


def test_small_tasks_are_packed_so_that_a_wide_one_fits():
    world = World(host("a"), host("b"))
    assert len({world.run().node for _ in range(4)}) == 1
    world.run(4)


def test_plain_tasks_leave_hosts_with_free_gpus_for_last():
    world = World(host("gpu", 2, gpus=("GPU-0",)), host("plain", 8))
    assert world.run().node == "plain"


def test_outside_load_lowers_rank_and_never_excludes():
    world = World(host("busy", 1, outside_load=1.0), host("calm", 2, outside_load=0.02))
    assert [world.run().node for _ in range(3)] == ["calm", "calm", "busy"]


def test_a_retry_goes_elsewhere_if_it_can():
    world = World(host("a", 1), host("b", 1))
    assert [world.run(avoid=("id-a",), prefer=(("a", 1),)).node for _ in range(2)] == ["b", "a"]


def test_a_job_that_can_go_anywhere_leaves_a_named_host_to_the_job_that_names_it():
    world = World(host("a", 1), host("b", 1))
    world.submit()
    world.submit(hosts=("a",))
    assert [task.node for task in world.place()] == ["b", "a"]


def test_names_match_whatever_their_case():
    assert World(host("a"), host("Big")).run(hosts=("big",)).node == "Big"


@pytest.mark.parametrize(
    ("level", "hosts"),
    [("haswell", ["skylake"]), ("x86_64_v3", ["skylake", "zen3"]), ("zen2", ["zen3"]), ("icelake", [])],
)
def test_a_cpu_level_admits_its_descendants(level, hosts):
    world = World(*[host(name, level=name) for name in ("nehalem", "skylake", "zen3", "neoverse_n1")])
    assert world.scheduler.eligible(world.demand(cpu_level=level)) == [f"id-{name}" for name in hosts]


def test_each_task_has_its_own_gpus():
    world = World(host("n", gpus=("x", "y", "z")))
    first, second = world.run(gpus=2), world.run(gpus=1)
    assert (first.allocation.gpus, second.allocation.gpus, world.run().allocation.gpus) == (
        ("x", "y"),
        ("z",),
        (),
    )
    world.end(first)
    assert world.run(gpus=2).allocation.gpus == ("x", "y")


class TestSoftAffinity:
    def busy_favourite(self):
        world = World(host("other", 1), host("second", 1), host("best", 1))
        holder = world.run(hosts=("best",))
        job = world.submit(prefer=(("best", 9), ("second", 1)), prefer_wait=2.0)
        assert world.place() == []
        return world, holder, job

    def test_takes_the_best_host_if_it_comes_free_in_time(self):
        world, holder, _ = self.busy_favourite()
        world.now += 1.9
        world.end(holder)
        assert [task.node for task in world.place()] == ["best"]
        assert world.scheduler.deadline() is None

    def test_takes_the_best_that_is_free_at_the_deadline(self):
        world, _, _ = self.busy_favourite()
        assert world.scheduler.deadline() == world.now + 2
        world.now += 2
        assert [task.node for task in world.place()] == ["second"]

    def test_stops_waiting_for_a_host_that_goes_down(self):
        world, _, _ = self.busy_favourite()
        world.change("best", down="is dead")
        assert [task.node for task in world.place()] == ["second"]

    def test_holds_up_nobody(self):
        world, _, _ = self.busy_favourite()
        world.run()

    @pytest.mark.parametrize("name", ["small", "dead", "unknown"])
    def test_does_not_wait_for_a_host_that_cannot_run_it(self, name):
        world = World(host("small", 1), host("dead", down="is dead"), host("other"))
        assert world.run(2, prefer=((name, 1),)).node == "other"

    def test_equal_weights_are_equally_good(self):
        world = World(host("other", 1), host("a", 1), host("b", 1))
        assert {world.run(prefer=(("a", 0), ("b", 0))).node for _ in range(2)} == {"a", "b"}

    def test_many_deadlines_at_once_are_worked_off_in_steps(self):
        world = World(host("best", 1), host("other", 2))
        world.run(hosts=("best",))
        waiting = [world.submit(prefer=(("best", 1),)) for _ in range(1200)]
        world.now += 2
        started = []
        while (deadline := world.scheduler.deadline()) is not None and deadline <= world.now:
            started += world.place()
        assert jobs(started) == waiting[:2]
        assert world.scheduler.waiting_alike(waiting[2]) == 1198


def test_a_gang_starts_on_distinct_hosts_or_not_at_all():
    world = World(host("a"), host("b"), host("c", 1))
    holder = world.run(3, hosts=("a",))
    world.submit(2, gang=2)
    assert world.place() == []
    world.end(holder)
    assert sorted(task.node for task in world.place()) == ["a", "b"]


def test_each_node_runs_once_on_every_host():
    world = World(*[host(name) for name in "abc"])
    world.submit(only=(Targets((node, 0) for node in world.hosts), 3), tasks=3)
    assert sorted(task.node for task in world.place()) == ["a", "b", "c"]


@pytest.mark.parametrize("state", ["down", "unfit", "refused"])
def test_a_host_gets_work_only_while_it_is_well(state):
    world = World(host("n", **{state: "is out"}))
    job = world.submit()
    assert world.place() == []
    assert (world.scheduler.impossible(world.waiting[job]) is not None) == (state == "refused")
    world.change("n", **{state: None})
    assert jobs(world.place()) == [job]


def test_bookings_survive_a_changed_offer():
    world = World(host("n", 4, memory=8 * G))
    first = world.run(3, memory=6 * G)
    world.set_host(host("n", 4, offered=[2, 3], memory=4 * G))
    assert world.run().allocation.cpus == (3,)
    job = world.submit(memory=G)
    assert world.place() == []
    world.end(first)
    [task] = world.place()
    assert (task.job, task.allocation.cpus) == (job, (2,))


def test_bookings_found_before_their_host_count():
    world = World()
    world.scheduler.book(70, "id-n", "bob", Allocation((0,), share=500), world.now)
    world.set_host(host("n", 2))
    assert world.run().allocation.cpus == (1,)
    world.scheduler.remove_host("id-n")
    world.set_host(host("n", 2))
    assert world.run(0.5).allocation.cpus == (0,)
    world.submit(0.25)
    assert world.place() == []


def test_a_cpu_that_was_booked_twice_is_free_only_after_both():
    world = World(host("n", 1))
    for grant in (70, 71):
        world.scheduler.book(grant, "id-n", "bob", Allocation((0,)), world.now)
    job = world.submit()
    world.scheduler.release(70, world.now)
    assert world.place() == []
    world.scheduler.release(71, world.now)
    assert jobs(world.place()) == [job]


def test_a_job_that_a_host_declined_moves_on():
    world = World(host("a", 1), host("b", 2))
    demand = world.demand()
    world.want(demand)
    world.want(structs.replace(demand, declined=(("id-a", "no such folder"),)))
    assert [task.node for task in world.place()] == ["b"]


@pytest.mark.parametrize(
    ("needs", "slots"),
    [
        ({}, 12),
        ({"cpus": 3}, 3),
        ({"cpus": 0.3}, 36),
        ({"cpus": 0}, 2),
        ({"memory": 6 * G}, 4),
        ({"binding": "set linear:2"}, 6),
        ({"binding": "set explicit:0,5"}, 1),
        ({"gpus": 1}, 0),
    ],
)
def test_slots_counts_what_the_usable_hosts_hold_when_empty(needs, slots):
    world = World(host("a", 4), host("b", 8), host("c", 8, down="is dead"))
    world.run(4)
    assert world.scheduler.slots(world.demand(**needs)) == slots
