"""Who goes first: priority, fair share, reservations and backfill."""

from collections import Counter

import pytest

from covey.coordinator.placement.reservations import GRACE_S
from covey.coordinator.placement.shares import PATIENCE_S

from .world import G, World, host, jobs

ENDLESS = 10**6
LICENCE = (("licence", 1),)


def churn(world, until, seconds=1.0, keep=(), rounds=1000):
    """End the oldest task every so often, until the job `until` starts. Returns what started before it."""
    started = []
    for _ in range(rounds):
        for task in world.place():
            if task.job == until:
                return started
            started.append(task)
        world.now += seconds
        world.end(*[task for task in world.running.values() if task not in keep][:1])
    pytest.fail("the job was starved")


def test_priority_then_age():
    world = World(host("n", 1))
    order = [world.submit(priority=priority) for priority in (0, -1, 5, 0, 5)]
    started = churn(world, until=order[1])
    assert jobs(started) == [order[n] for n in (2, 4, 0, 3)]


def test_a_job_that_comes_back_keeps_its_place():
    world = World(host("n", 1))
    first = world.run()
    world.submit()
    world.end(first)
    world.want(first.demand)
    assert jobs(world.place()) == [first.job]


def test_users_share_an_empty_cluster_whatever_their_priorities():
    world = World(host("a", 6), host("b", 6))
    world.submit(user="ann", priority=10**9, tasks=ENDLESS)
    world.submit(2, user="bob", priority=-5, tasks=ENDLESS)
    held = Counter()
    for task in world.place():
        held[task.demand.user] += len(task.allocation.cpus)
    assert held == {"ann": 6, "bob": 6}


def test_a_newcomer_is_next_after_a_million_tasks_of_high_priority():
    world = World(host("n"))
    world.submit(user="ann", priority=1000, tasks=ENDLESS)
    world.place()
    assert churn(world, until=world.submit(user="bob")) == []


def test_past_use_counts_and_then_fades():
    world = World(host("n", 4))
    task = world.run(4, user="ann")
    world.now += 3600
    world.end(task)
    world.submit(user="ann", tasks=ENDLESS)
    world.submit(user="bob", tasks=ENDLESS)
    users = []
    for _ in range(3000):
        users += [task.demand.user for task in world.place()]
        world.now += 1
        world.end(next(iter(world.running.values())))
    assert users[:50].count("ann") < 5
    assert users[-1000:].count("ann") == pytest.approx(500, abs=25)


def test_memory_counts_in_a_share():
    world = World(host("n", 8, memory=16 * G))
    world.run(user="ann", memory=12 * G)
    world.run(2, user="bob")
    world.submit(user="ann", tasks=ENDLESS)
    bob = world.submit(user="bob", tasks=ENDLESS)
    assert jobs(world.place())[:3] == [bob] * 3


@pytest.mark.parametrize("time_limit", [None, 3600])
@pytest.mark.parametrize(
    "wide",
    [
        {"cpus": 4, "priority": 1},
        {"cpus": 0, "priority": 1},
        {"binding": "set linear:4", "priority": 1},
        {"cpus": 4, "user": "bob"},
    ],
    ids=str,
)
def test_a_wide_job_starts_as_soon_as_the_running_tasks_end(wide, time_limit):
    world = World(host("n", 4))
    world.submit(tasks=ENDLESS, time_limit=time_limit)
    assert len(world.place()) == 4
    world.now += 600
    assert churn(world, until=world.submit(**wide)) == []


def test_a_whole_cpu_is_not_starved_by_fractions():
    world = World(host("n", 1))
    world.submit(0.25, tasks=ENDLESS)
    world.place()
    assert churn(world, until=world.submit(1, priority=1)) == []


def test_equals_overtake_a_blocked_job_only_for_a_moment():
    world = World(host("n", 4))
    world.run()
    wide = world.submit(4)
    world.submit(tasks=ENDLESS)
    assert 3 <= len(churn(world, until=wide)) <= 3 + GRACE_S


def test_ten_jobs_that_wait_for_one_licence_leave_the_cpus_to_others():
    world = World(host("n", 8, resources=LICENCE))
    holder = world.run(resources=LICENCE)
    for n in range(10):
        world.submit(4, resources=LICENCE, memory=(n + 1) * G, priority=9)
    world.submit(memory=2 * G, tasks=ENDLESS)
    assert len(world.place()) == 7
    assert churn(world, until=world.submit(7, priority=1), keep=[holder]) == []


def test_a_wide_job_drains_a_host_once_it_has_its_licence():
    world = World(host("n", 8, resources=LICENCE))
    holder = world.run(resources=LICENCE)
    wide = world.submit(4, resources=LICENCE, priority=9)
    world.submit(tasks=ENDLESS)
    assert len(world.place()) == 7
    world.submit(resources=LICENCE, tasks=ENDLESS)
    world.end(holder)
    assert churn(world, until=wide) == []


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ({"gpus": 1}, {"gpus": 4}),
        ({"memory": 4 * G}, {"memory": 16 * G}),
        ({"resources": LICENCE}, {"resources": (("licence", 4),)}),
    ],
    ids=["gpus", "memory", "resource"],
)
def test_a_job_gathers_what_it_lacks_and_leaves_the_rest(small, large):
    world = World(host("n", 8, gpus=tuple("wxyz"), resources=(("licence", 4),)))
    world.submit(tasks=ENDLESS, **small)
    first = world.place()[0]
    job = world.submit(priority=1, **large)
    world.end(first)
    assert world.place() == []
    world.run(5)
    assert churn(world, until=job) == []


def test_backfill_by_time_limit():
    world = World(host("n", 4))
    holder = world.run(2, time_limit=100)
    wide = world.submit(4, priority=1)
    world.submit(time_limit=101)
    world.submit()
    assert world.place() == []
    short = world.run(time_limit=99)
    world.now += 99
    world.end(short)
    world.submit(time_limit=2)
    assert world.place() == []
    world.end(holder)
    assert jobs(world.place()) == [wide]


def test_backfill_on_cpus_that_the_blocked_job_will_not_need():
    world = World(host("n", 8))
    holder = world.run(5)
    wide = world.submit(6, priority=1)
    world.submit(tasks=ENDLESS)
    assert len(world.place()) == 2
    world.end(holder)
    assert jobs(world.place()) == [wide]


def test_backfill_beside_the_cores_of_a_binding():
    world = World(host("n", 4))
    world.run(binding="set explicit:0,0")
    world.submit(binding="set explicit:0,0:0,2", priority=1)
    world.submit(tasks=ENDLESS)
    assert sorted(task.allocation.cpus for task in world.place()) == [(1,), (3,)]


def test_one_wide_task_drains_one_host():
    world = World(*[host(f"n{n}") for n in range(5)])
    world.submit(tasks=ENDLESS)
    by_host = {task.node: task for task in world.place()}
    world.submit(4, priority=1)
    world.end(*by_host.values())
    assert len(world.place()) == 4


def test_a_wide_array_drains_several_hosts():
    world = World(*[host(f"n{n}") for n in range(5)])
    world.submit(tasks=ENDLESS)
    by_host = {task.node: task for task in world.place()}
    world.submit(4, priority=1, tasks=3)
    world.end(*by_host.values())
    assert len(world.place()) == 2


def test_a_reservation_leaves_a_host_whose_task_never_ends():
    world = World(host("stuck"), host("moving"))
    service = world.run(hosts=("stuck",))
    world.now += 86_400
    world.submit(tasks=ENDLESS)
    tasks = world.place()
    wide = world.submit(4, priority=1)
    world.end(next(task for task in tasks if task.node == "stuck"))
    assert world.place() == []
    assert len(churn(world, until=wide, keep=[service])) < 10


def test_a_job_that_cannot_run_reserves_nothing():
    world = World(host("a"), host("b", down="is dead"))
    world.run()
    world.submit(8, priority=1)
    world.submit(4, priority=1, gang=2)
    world.submit(4, priority=1, hosts=("b",))
    world.run(3)


@pytest.mark.parametrize("fate", ["dies", "shrinks", "is forgotten"])
def test_jobs_that_lose_their_hosts_leave_their_reservations_to_the_next(fate):
    world = World(host("a", 8), host("b", 8), host("small"))
    long = [world.run(hosts=(name,)) for name in "ab"]
    for memory in (G, 2 * G):
        world.submit(8, memory=memory, priority=2)
    world.submit(tasks=ENDLESS)
    assert {task.node for task in world.place()} == {"small"}
    for name in "ab":
        if fate == "dies":
            world.change(name, down="is dead")
        elif fate == "shrinks":
            world.set_host(host(name, 1))
        else:
            world.scheduler.remove_host(f"id-{name}")
    assert churn(world, world.submit(4, priority=1), keep=long) == []


def test_a_cancelled_job_frees_its_reservation():
    world = World(host("n"))
    world.run()
    wide, narrow = world.submit(4, priority=1), world.submit()
    assert world.place() == []
    world.cancel(wide)
    assert jobs(world.place()) == [narrow]
    assert world.scheduler.deadline() is None


def test_a_gang_that_loses_a_host_frees_the_others():
    world = World(host("a"), host("b"))
    world.run(4, hosts=("b",))
    _, narrow = world.submit(4, gang=2, priority=1), world.submit()
    assert world.place() == []
    world.change("b", down="is dead")
    assert jobs(world.place()) == [narrow]


def test_a_higher_priority_passes_a_reservation():
    world = World(host("n"))
    world.run()
    world.submit(4, priority=1)
    world.submit()
    assert world.place() == []
    world.run(priority=2)


def test_a_heavy_users_reservation_does_not_shut_out_a_light_user():
    world = World(host("n"))
    world.run()
    world.submit(4, priority=1)
    world.submit()
    assert world.place() == []
    world.now += 60
    world.run(user="bob")


def test_a_users_small_tasks_elsewhere_do_not_starve_their_first_job():
    world = World(host("private", 16, only_user="ann"), host("common", 2))
    world.submit(user="bob", tasks=ENDLESS)
    world.submit(user="ann", tasks=ENDLESS)
    world.place()
    job = world.submit(2, user="ann", hosts=("common",), priority=1)
    assert len(churn(world, until=job)) < 2 * PATIENCE_S + 20


def test_gangs_of_several_users_all_start_amid_endless_small_tasks():
    world = World(*[host(name) for name in "abc"])
    for user in ("ann", "bob"):
        world.submit(user=user, tasks=ENDLESS)
    world.place()
    gangs = {world.submit(4, user=user, gang=3, priority=1) for user in ("ann", "bob", "cy")}
    while gangs:
        job = min(gangs)
        gangs -= {job, *jobs(churn(world, until=job, rounds=100))}


def test_alike_jobs_come_in_order():
    world = World(host("a", 1), host("b", down="is dead"))
    first, second = world.submit(), world.submit()
    for other in ({"user": "bob"}, {"priority": -1}, {"memory": G}, {"declined": (("id-a", "no folder"),)}):
        world.submit(**other)
    third, _ = world.submit(), world.submit()
    scheduler = world.scheduler
    assert (scheduler.alike(first, "id-a", 2), scheduler.waiting_alike(first)) == ([second, third], 4)
    assert scheduler.alike(first, "id-b", 2) == []
    assert jobs(world.step()) == [first]
    assert scheduler.alike(first, "id-a", 2) == [second, third]
    assert (scheduler.alike(999, "id-a", 2), scheduler.waiting_alike(999)) == ([], 0)
