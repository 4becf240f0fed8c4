"""Placements a second, on simulated nodes with a simulated clock: `python bench/placement.py`.

The real scheduler runs alone, with no ledger and no network. A figure is CPU time, and covers all that a job
costs it (`want`, `next`, `book`, `withdraw`, `release`) as well as this driver's own work.
"""

import argparse
import heapq
import json
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import count, islice

from covey.coordinator.placement.scheduler import Demand, Host, Scheduler
from covey.protocol.job import Needs
from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology

G = 1 << 30
USERS = [f"user{n}" for n in range(8)]
RACKS = 20
MODELS = [  # sockets, cores a socket, threads a core, GiB, GPUs, CPU level
    (1, 4, 2, 32, 0, "haswell"),
    (2, 4, 2, 64, 0, "skylake"),
    (2, 8, 2, 128, 0, "zen3"),
    (1, 8, 2, 128, 4, "zen3"),
]


@dataclass(frozen=True)
class Case:
    nodes: int
    queued: int  # 0: every job finds a half-empty cluster. Else it is full, and this many jobs wait
    distinct: bool = False  # every job asks for a different amount of memory


@dataclass(frozen=True)
class Result:
    case: Case
    placements_per_s: float
    idle_next_ns: float  # a call of `next` when nothing has changed
    cpus_booked: float  # as a fraction, at the end


CASES = [
    Case(nodes, queued, distinct)
    for nodes in (1_000, 10_000)
    for queued, distinct in [(0, False), (1_000, False), (100_000, False), (1_000, True), (100_000, True)]
]


def make_host(number: int, rng: random.Random) -> Host:
    sockets, cores, threads, memory, gpus, level = MODELS[number % len(MODELS)]
    total = sockets * cores
    layout = tuple(
        tuple(tuple(range(s * cores + c, total * threads, total)) for c in range(cores))
        for s in range(sockets)
    )
    numa = tuple((s, tuple(sorted(sum(socket, ())))) for s, socket in enumerate(layout))
    offer = Offer(
        Topology(layout, numa),
        tuple(range(total * threads)),
        memory * G - rng.randrange(1 << 20),
        level,
        gpus=tuple(f"GPU-{n}" for n in range(gpus)),
        labels=(("rack", str(rng.randrange(RACKS))),),
        resources=(("licence", 2),) if number % 5 == 0 else (),
    )
    info = NodeInfo(f"{number:032x}", f"node{number}", "worker", "digest", offer)
    return Host(info, outside_load=rng.random() if rng.random() < 0.1 else 0.0)


def make_demands(case: Case, rng: random.Random) -> Iterator[Demand]:
    for job in count(1):
        millicpus = rng.choices([250, 1000, 2000, 4000, 8000, 16000], [5, 55, 20, 12, 6, 2])[0]
        memory = rng.randrange(1, 4 * G * millicpus // 1000) if case.distinct else rng.choice([0, G, 4 * G])
        special = rng.choices(
            [
                {},
                {"gpus": 1},
                {"resources": (("licence", 1),)},
                {"binding": "set linear:2"},
                {"cpu_level": "haswell"},
                {"labels": (("rack", str(rng.randrange(RACKS))),)},
                {"hosts": (f"node{rng.randrange(case.nodes // 4) * 4 + 2}",)},
                {"prefer": ((f"node{rng.randrange(case.nodes)}", 1),)},
            ],
            [74, 4, 2, 4, 6, 6, 2, 2],
        )[0]
        yield Demand(
            job,
            rng.choice(USERS),
            Needs(millicpus, memory, **special),
            priority=int(rng.random() < 0.05),
            gang=4 if not special and rng.random() < 0.005 else 0,
            time_limit=rng.choice([None, None, 120.0]),
        )


class Driver:
    """Keeps a fixed number of jobs waiting or, with no queue, running."""

    def __init__(self, case: Case, seed: int = 1) -> None:
        self.rng = random.Random(seed)
        self.case = case
        self.scheduler = Scheduler()
        self.now = 0.0
        self.demands = make_demands(case, self.rng)
        self.waiting: dict[int, Demand] = {}
        self.ends: list[tuple[float, int, int]] = []  # time, grant, millicpus
        self.grants = self.placed = self.millicpus = 0
        for number in range(case.nodes):
            host = make_host(number, self.rng)
            self.millicpus += 1000 * len(host.info.offer.cpus)
            self.scheduler.set_host(host)

    def submit(self, d: Demand) -> None:
        demand = self.waiting[d.job] = Demand(
            d.job, d.user, d.needs, d.priority, self.now, d.gang, d.time_limit
        )
        self.scheduler.want(demand)

    def place(self) -> None:
        scheduler, now = self.scheduler, self.now
        while placement := scheduler.next(now):
            demand, end = self.waiting.pop(placement.job), now + 1 + 59 * self.rng.random()
            for node, allocation in placement.slots:
                self.grants += 1
                scheduler.book(self.grants, node, demand.user, allocation, now, demand.time_limit)
                heapq.heappush(self.ends, (end, self.grants, len(allocation.cpus) * allocation.share))
            scheduler.withdraw(demand.job)
            self.placed += 1

    def fill(self) -> None:
        """Until the cluster is half full or, with a queue, until that has its length."""
        while (
            len(self.waiting) < self.case.queued if self.case.queued else len(self.ends) < 4 * self.case.nodes
        ):
            self.submit(next(self.demands))
            self.place()

    def run(self, arrivals: list[Demand]) -> None:
        for demand in arrivals:
            self.submit(demand)
            self.place()
            target = self.placed + 1
            while self.placed < target if self.case.queued else len(self.ends) > 4 * self.case.nodes:
                if len(self.waiting) <= self.case.queued and self.case.queued:
                    break
                self.now, grant, _ = heapq.heappop(self.ends)
                self.scheduler.release(grant, self.now)
                self.place()


def measure(case: Case, jobs: int) -> Result:
    driver = Driver(case)
    driver.fill()
    driver.run(list(islice(driver.demands, jobs // 2)))  # until reservations and fragments are as they stay
    arrivals, before = list(islice(driver.demands, jobs)), driver.placed
    started = time.process_time()
    driver.run(arrivals)
    rate = (driver.placed - before) / (time.process_time() - started)
    started = time.process_time()
    for _ in range(100_000):
        driver.scheduler.next(driver.now)
    idle_ns = (time.process_time() - started) * 1e4
    return Result(case, rate, idle_ns, sum(each[2] for each in driver.ends) / driver.millicpus)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=20_000, help="jobs timed in each case")
    parser.add_argument("--nodes", type=int, choices=[1_000, 10_000], help="only the cases of this size")
    parser.add_argument("--json", action="store_true", help="one JSON object a case")
    options = parser.parse_args()
    if not options.json:
        print(" nodes   queued  shapes     placements/s  idle next  CPUs booked")
    for case in CASES:
        if options.nodes in (None, case.nodes):
            result = measure(case, options.jobs)
            row = (
                f"{case.nodes:6,} {case.queued:8,}  {'distinct' if case.distinct else 'mixed':9}"
                f"{result.placements_per_s:14,.0f} {result.idle_next_ns:7.0f} ns {result.cpus_booked:12.0%}"
            )
            print(json.dumps(asdict(result)) if options.json else row, flush=True)


if __name__ == "__main__":
    main()
