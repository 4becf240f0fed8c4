"""Seeded random clusters and workloads, checked against rules that are written out a second time here."""

import random
from collections import Counter
from math import inf

import pytest
from msgspec.structs import replace

from covey.coordinator.placement.line import LAST
from covey.coordinator.placement.reservations import LINES_PER_SIEVE, REVIEW_S
from covey.coordinator.placement.scheduler import Targets
from covey.protocol import cpu_level
from covey.protocol.binding import parse
from covey.protocol.job import ALL_CPUS

from .world import G, World, host, topology

USERS = ["ann", "bob", "cy"]
BINDINGS = [
    "set linear:1",
    "set linear:3",
    "env linear:slots",
    "set linear:2:0,1",
    "pe striding:2:2",
    "set striding:2:3:0,0",
    "set explicit:0,0:1,1",
]


def random_host(rng, name):
    layout = topology(rng.choice([1, 2]), rng.choice([1, 2, 4]), rng.choice([1, 2]))
    online = sorted(cpu for socket in layout.sockets for core in socket for cpu in core)
    return host(
        name,
        layout=layout,
        offered=online if rng.random() < 0.7 else sorted(rng.sample(online, rng.randint(1, len(online)))),
        memory=rng.randint(4 * G, 16 * G),
        level=rng.choice(["haswell", "skylake", "zen3"]),
        role="worker" if rng.random() < 0.93 else "client",
        gpus=tuple(f"GPU-{n}" for n in range(rng.choice([0, 0, 2, 4]))),
        labels=(("rack", rng.choice("ab")),),
        resources=(("licence", rng.randint(1, 3)),) if rng.random() < 0.4 else (),
        only_user="ann" if rng.random() < 0.1 else None,
        outside_load=rng.choice([0, 0, rng.random()]),
    )


class CheckedWorld(World):
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.names = [f"n{n}" for n in range(rng.choice([1, 2, 3, 6]))]
        self.ends = {}
        super().__init__(*[random_host(rng, name) for name in self.names])

    def submit_any(self):
        rng = self.rng

        def some_names():
            return rng.sample(self.names, rng.randint(1, min(2, len(self.names))))

        options = {
            "memory": (0.5, rng.randint(1, 8 * G)),
            "gpus": (0.1, rng.randint(1, 3)),
            "resources": (0.1, (("licence", rng.randint(1, 2)),)),
            "binding": (0.15, rng.choice(BINDINGS)),
            "cpu_level": (0.1, rng.choice(["haswell", "x86_64_v3", "zen2"])),
            "labels": (0.1, (("rack", rng.choice("ab")),)),
            "hosts": (0.1, tuple(some_names())),
            "prefer": (0.15, tuple((name, 9 - n) for n, name in enumerate(some_names()))),
            "priority": (0.3, rng.randint(-2, 2)),
            "time_limit": (0.4, rng.uniform(1, 90)),
            "declined": (0.05, tuple((f"id-{name}", "no such folder") for name in some_names())),
            "avoid": (0.1, tuple(f"id-{name}" for name in some_names())),
        }
        chosen = {name: value for name, (chance, value) in options.items() if rng.random() < chance}
        kind = rng.random()
        if kind < 0.1:
            chosen["gang"] = rng.randint(1, 3)
        elif kind < 0.15:
            targets = Targets((f"id-{name}", 0) for name in some_names())
            chosen["tasks"] = len(targets.positions)
            chosen["only"] = targets, chosen["tasks"]
        elif kind < 0.3:
            chosen["tasks"] = rng.randint(2, 6)
        return self.submit(
            rng.choice([1, 1, 1, 2, 3, 4, 8, 0.25, 0.6, ALL_CPUS]), rng.choice(USERS), **chosen
        )

    def held(self, node):
        return [task.allocation for task in self.running.values() if task.node == node.info.name]

    def allowed(self, demand, node):
        needs, offer = demand.needs, node.info.offer
        return (
            (node.down, node.unfit, node.refused, node.info.role) == (None, None, None, "worker")
            and offer.only_user in (None, demand.user)
            and node.info.id not in dict(demand.declined)
            and (demand.only is None or node.info.id in demand.only[0].positions)
            and (not needs.hosts or node.info.name in needs.hosts)
            and set(needs.labels) <= set(offer.labels)
            and (needs.cpu_level is None or cpu_level.admits(needs.cpu_level, offer.cpu_level))
        )

    def has_room(self, demand, node, held):
        needs, offer = demand.needs, node.info.offer
        used = Counter()
        for allocation in held:
            used.update(dict.fromkeys(allocation.cpus, allocation.share))
            used.update(dict(allocation.resources))
        free = {cpu for cpu in offer.cpus if not used[cpu]}
        if needs.binding:
            cpus = bool(bindable_sets(needs, offer, free))
        elif needs.millicpus == ALL_CPUS:
            cpus = len(free) == len(offer.cpus)
        elif needs.millicpus < 1000:
            cpus = any(used[cpu] + needs.millicpus <= 1000 for cpu in offer.cpus)
        else:
            cpus = len(free) * 1000 >= needs.millicpus
        return (
            cpus
            and (not needs.memory or needs.memory + sum(each.memory for each in held) <= offer.memory)
            and len(set(offer.gpus).difference(*[each.gpus for each in held])) >= needs.gpus
            and all(used[name] + n <= dict(offer.resources).get(name, 0) for name, n in needs.resources)
        )

    def fits(self, demand, node):
        return self.allowed(demand, node) and self.has_room(demand, node, self.held(node))

    def check(self, demand, placement):
        assert len(dict(placement.slots)) == len(placement.slots) == (demand.gang or 1)
        reasons = self.why(demand.job).nodes
        for node_id, allocation in placement.slots:
            node = self.hosts[node_id]
            assert self.fits(demand, node)
            assert reasons[node.info.name] == []
            self.check_allocation(demand.needs, node, allocation)
            for other in self.waiting.values():
                ahead = (-other.priority, other.job) < (-demand.priority, demand.job)
                if ahead and other.user == demand.user and other.gang < 2 and self.fits(other, node):
                    assert self.why(other.job).nodes[node.info.name], "a job ahead could have started there"

    def check_allocation(self, needs, node, allocation):
        offer, held = node.info.offer, self.held(node)
        assert set(allocation.cpus) <= set(offer.cpus)
        for cpu in allocation.cpus:
            assert allocation.share + sum(each.share for each in held if cpu in each.cpus) <= 1000
        assert len(set(allocation.gpus)) == needs.gpus
        assert set(allocation.gpus) <= set(offer.gpus).difference(*[each.gpus for each in held])
        assert (allocation.memory, allocation.resources) == (needs.memory, needs.resources)
        threads = {cpu for s, c in allocation.cores for cpu in offer.topology.sockets[s][c]}
        if needs.binding:
            assert (threads, allocation.share) == (set(allocation.cpus), 1000)
            assert sorted(allocation.cores) in bindable_sets(needs, offer, threads)
        else:
            assert threads >= set(allocation.cpus)
            assert len(allocation.cpus) * allocation.share == (needs.millicpus or 1000 * len(offer.cpus))

    def check_summaries(self):
        """What is remembered about the queue is what a scan of it finds."""
        queue, filed = self.scheduler._queue, {}
        for line in queue._lines.values():
            for sieve, _ in line.entries:
                filed.setdefault(sieve, []).append(line)
        for sieve, lines in filed.items():
            reserved = [line.rank for line in lines if line.reservation]
            cutoff = max(reserved) + 1 if len(reserved) >= LINES_PER_SIEVE else LAST
            newcomers = [line.rank for line in lines if line.rank < cutoff and not line.reservation]
            assert self.scheduler._reservations.cutoff(sieve) == cutoff
            assert sieve.newcomer == min(newcomers, default=LAST)
            assert sieve.kinds == sum({line.shape.kind for line in lines})
            assert all(rank <= lines[0].account.last_reserved for rank in reserved)

    def settle(self):
        """Place all that can be. Whatever still waits must have a true reason for every node."""
        for task in self.place():
            self.ends[task.grant] = self.now + self.rng.uniform(0, task.demand.time_limit or 30)
        self.check_summaries()
        for demand in self.rng.sample(list(self.waiting.values()), min(len(self.waiting), 8)):
            reasons = self.why(demand.job).nodes
            for node in self.hosts.values():
                words = " ".join(reasons[node.info.name])
                by_policy = "is reserved" in words or "not the preferred host" in words
                assert by_policy or self.fits(demand, node) == (not words), words
                assert "is reserved" not in words or self.fits(demand, node)
            # Who may pass a reservation drifts with the users' standings, which counts at the next review.
            reserved = {node.host.info.name for node in self.scheduler._fleet.nodes.values() if node.claims}
            ready = {name for name, each in reasons.items() if not each}
            assert len(ready - reserved) < (demand.gang or 1), "it could have started"
            assert len(ready) < (demand.gang or 1) or self.scheduler.deadline() <= self.now + REVIEW_S

    def next_event(self):
        return min([*self.ends.values(), self.scheduler.deadline() or inf])

    def advance(self, until):
        self.now = max(self.now, min(until, self.next_event()))
        for grant in [grant for grant, end in self.ends.items() if end <= self.now]:
            del self.ends[grant]
            self.end(self.running[grant])

    def disturb(self):
        rng, name = self.rng, self.rng.choice(self.names)
        match rng.randrange(6):
            case 0:
                self.set_host(random_host(rng, name))
            case 1:
                self.hosts.pop(f"id-{name}", None)
                self.scheduler.remove_host(f"id-{name}")
            case _ if f"id-{name}" in self.hosts:
                state = {
                    key: rng.choice([None, None, None, "is out"]) for key in ("down", "unfit", "refused")
                }
                self.change(name, outside_load=rng.random(), **state)
            case _:
                self.set_host(random_host(rng, name))


def bindable_sets(needs, offer, free):
    """Sets of cores among the free CPUs that satisfy a binding; for a plain `linear`, just one."""
    binding = parse(needs.binding)
    cores = {
        (s, c): set(cpus) for s, each in enumerate(offer.topology.sockets) for c, cpus in enumerate(each)
    }
    order, whole = list(cores), [core for core in cores if cores[core] <= free]
    amount = (
        binding.amount or -(-needs.millicpus // 1000) or sum(c <= set(offer.cpus) for c in cores.values())
    )
    if binding.strategy == "explicit":
        sets = [sorted(binding.cores)]
    elif binding.strategy == "linear" and binding.start is None:
        sets = [whole[:amount]]
    else:
        sets = [
            order[n :: binding.step][:amount] for n, core in enumerate(order) if binding.start in (None, core)
        ]
    return [each for each in sets if 0 < len(each) == amount and set(each) <= set(whole)]


def simulate(seed):
    world = CheckedWorld(seed)
    rng = world.rng
    for _ in range(rng.choice([0, 0, 120])):  # enough for the queue's index to split
        world.submit_any()
    for _ in range(80):
        event = rng.random()
        if event < 0.5:
            world.submit_any()
        elif event < 0.55:
            world.disturb()
        elif event < 0.6 and world.waiting:
            world.cancel(rng.choice(list(world.waiting)))
        elif event < 0.65 and world.waiting:
            world.want(replace(rng.choice(list(world.waiting.values())), priority=rng.randint(-2, 2)))
        else:
            world.advance(world.now + rng.uniform(0, 10))
        if rng.random() < 0.7:
            world.settle()
    for node in list(world.hosts.values()):
        world.change(node.info.name, down=None, unfit=None)
    world.settle()
    patience = world.now + 100_000
    while world.next_event() < inf:
        assert world.now < patience, "jobs wait for each other"
        world.advance(inf)
        world.settle()
    for demand in world.waiting.values():
        assert world.scheduler.impossible(demand), "a job that fits never ran"
        able = [id for id, node in world.hosts.items() if world.fits(demand, node)]
        assert sorted(world.scheduler.eligible(demand)) == sorted(able)
        assert len(able) < (demand.gang or 1)
    return world


@pytest.mark.parametrize("seed", range(40))
def test_promises_hold_and_every_job_that_fits_runs(seed):
    simulate(seed)


def flood(seed):
    """Every user has endless small tasks of low priority, and a few jobs of any kind come on top."""
    world = CheckedWorld(seed)
    rng = world.rng
    for user in USERS[: rng.randint(1, 3)]:
        for _ in range(rng.randint(1, 2)):
            limit, memory = rng.choice([None, 20, 90]), rng.choice([0, G])
            world.submit(
                rng.choice([0.6, 1, 2]), user, memory=memory, time_limit=limit, priority=-9, tasks=10**9
            )
    world.settle()
    wanted = {world.submit_any() for _ in range(6)}
    patience = world.now + 3 * 3600
    while any(not world.scheduler.impossible(world.waiting[job]) for job in wanted & world.waiting.keys()):
        assert world.now < patience, "a job is starved"
        world.settle()
        world.advance(world.now + 60)


@pytest.mark.parametrize("seed", [*range(12), 22, 23, 57, 68, 123])
def test_no_job_is_starved_by_endless_small_tasks(seed):
    flood(seed)


@pytest.mark.slow
@pytest.mark.parametrize("block", range(1, 4))
def test_many_more_seeds(block):
    for seed in range(block * 60, block * 60 + 60):
        simulate(seed)
        flood(seed)
