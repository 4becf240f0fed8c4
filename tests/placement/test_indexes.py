"""The indexes give the answers of a plain scan, at a cost that does not grow like one."""

import random
import sys
from math import inf
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.coordinator.placement.hostsets import Column
from covey.coordinator.placement.kinds import kind_of, kinds_within
from covey.coordinator.placement.line import LAST, Line
from covey.coordinator.placement.shape import Shapes
from covey.coordinator.placement.shares import Account
from covey.coordinator.placement.sieve import Sieve

from .world import G, World, host

AMOUNTS = st.integers(0, 20) | st.integers(0, 2**50)


@given(st.lists(st.tuples(st.integers(0, 9), AMOUNTS)), st.integers(1, 1023), AMOUNTS)
def test_a_column_agrees_with_a_list(changes, hosts, amount):
    column, values = Column(), [0] * 10
    for slot, value in changes:
        values[slot] = column.change(1 << slot, values[slot], value)
    among = {1 << slot: value for slot, value in enumerate(values) if hosts >> slot & 1}
    assert column.at_least(hosts, amount) == sum(bit for bit in among if among[bit] >= amount)
    assert column.smallest(hosts) == sum(bit for bit in among if among[bit] == min(among.values()))


@given(st.tuples(*[st.integers(0, 600)] * 3), st.tuples(*[st.booleans()] * 7))
def test_a_room_has_the_kind_of_every_task_that_fits_it(sizes, flags):
    (size, cpus, cores), bound, asked, had = sizes, flags[0], flags[1:4], flags[4:]
    room = cores if bound else cpus
    covered = all(has or not asks for asks, has in zip(asked, had, strict=True))
    assert bool(kind_of(min(size, room), bound, *asked) & kinds_within(cpus, cores, *had)) == covered


@pytest.mark.parametrize("variety", [1, 3, 10**6])
def test_a_sieve_agrees_with_a_scan(variety):
    rng, world, shapes = random.Random(variety), World(), Shapes()
    sieve, entries = Sieve(None), {}

    def amount(top):
        return 1 + rng.randrange(variety) * top // variety

    for step in range(2400):
        if entries and rng.random() < (0.2 if step < 1200 else 0.85):
            sieve.remove(entries.pop(rng.choice(list(entries))))
        else:
            limit = rng.choice([None, amount(999)])
            demand = world.demand(amount(4), memory=amount(G), gpus=amount(2) - 1, time_limit=limit)
            line = Line.of(demand, shapes.of(demand), Account("ann"))
            entries[line] = sieve.add(line)
        if entries:
            line = rng.choice(list(entries))
            line.rank = (rng.randrange(-9, 9) << 64) + line.first
            sieve.rerank(entries[line], line.rank)
        gap = SimpleNamespace(millicpus=1000 * amount(4), memory=amount(G))
        gap.gpus = rng.choice([False, True])
        gap.kinds = kinds_within(gap.millicpus // 1000, 0, gap.gpus, False, False)
        gap.seconds = rng.choice([inf, amount(999)])
        gap.admits = lambda shape, memory: True
        gap.takes = lambda line, gap=gap: (
            line.shape.millicpus <= gap.millicpus
            and line.memory <= gap.memory
            and line.seconds <= gap.seconds
            and (gap.gpus or not line.shape.terms.gpus)
            and line.first % 7 == 0
        )
        assert sieve.first(gap, LAST) is min(filter(gap.takes, entries), key=lambda e: e.rank, default=None)


def steps(action):
    """The lines of Python that it runs, which unlike its time are the same on any machine."""
    counted = 0

    def count(frame, event, argument):
        nonlocal counted
        counted += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(previous)
    return counted


BLOCKED = {
    "memory": lambda n: {"memory": 17 * G + n},
    "licence": lambda n: {"memory": n << 20, "resources": (("licence", 1),)},
    "host": lambda n: {"hosts": (f"other{n}",)},
    "label": lambda n: {"labels": (("rack", str(n)),)},
    "level": lambda n: {"memory": n << 20, "cpu_level": "zen3"},
    "gang": lambda n: {"memory": n << 20, "gang": 9},
    "width": lambda n: {"cpus": 4, "memory": n << 20, "time_limit": 10**6 + n},
}


@pytest.mark.parametrize("blocked", BLOCKED)
def test_a_decision_costs_the_same_behind_many_distinct_blocked_jobs(blocked):
    def cost(queued):
        world = World(*[host(f"n{n}") for n in range(8)])
        for n in range(8):
            world.run(hosts=(f"n{n}",))
        for n in range(queued):
            world.submit(**BLOCKED[blocked](n))
        world.submit(tasks=10**6)
        tasks = world.place()

        def decide():
            for _ in range(100):
                world.end(tasks.pop(0))
                tasks.extend(world.place())

        return steps(decide)

    assert cost(5000) < 1.5 * cost(250)


@pytest.mark.parametrize("needs", [{}, {"binding": "set explicit:0,1"}], ids=str)
def test_a_decision_costs_the_same_on_many_hosts(needs):
    def cost(hosts):
        world = World(*[host(f"n{n}") for n in range(hosts)])
        world.submit(tasks=10**6, **needs)
        for _ in range(hosts // 2):
            world.step()
        return steps(lambda: [world.step()[0] for _ in range(20)])

    assert cost(1000) < 1.5 * cost(50)
