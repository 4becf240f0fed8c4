"""Placements a second, on simulated nodes with a simulated clock: `python bench/placement.py`.

The real scheduler runs alone, with no ledger and no network. A figure is CPU time, and covers all that a job
costs it (`want`, `next`, `book`, `withdraw`, `release`) as well as this driver's own work.

By default it runs the cases on 1,000 nodes and one on 10,000. `--nodes 10000` runs all those, for minutes.
"""

import argparse
import gc
import heapq
import json
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, count, islice

from msgspec.structs import replace

from covey.coordinator.placement.scheduler import Demand, Host, Scheduler
from covey.protocol.job import Allocation, Needs
from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology

G = 1 << 30
USERS = [f"user{n}" for n in range(8)]
RACKS = 20
ARRAY_TASKS = 1_000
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
    workload: str  # "jobs" of one task; "distinct" ones, no two with the same memory; or "arrays"


@dataclass(frozen=True)
class Result:
    case: Case
    placements_per_s: float
    idle_next_ns: float  # a call of `next` when nothing has changed
    cpus_booked: float  # as a fraction, at the end


CASES = [
    Case(nodes, queued, workload)
    for nodes in (1_000, 10_000)
    for workload in ("jobs", "distinct", "arrays")
    for queued in (0, 1_000, 100_000)
    if queued or workload != "arrays"
]
DEFAULT_CASES = [*(case for case in CASES if case.nodes == 1_000), Case(10_000, 1_000, "jobs")]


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
        memory = (
            rng.randrange(1, 4 * G * millicpus // 1000)
            if case.workload == "distinct"
            else rng.choice([0, G, 4 * G])
        )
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
            tasks=16 if case.workload == "arrays" else 1,
        )


class Driver:
    """Tasks run for 1 to 60 s. New jobs keep the queue at its length, or else the cluster half full."""

    def __init__(self, case: Case, seed: int = 1) -> None:
        self.rng = random.Random(seed)
        self.case = case
        self.scheduler = Scheduler()
        self.now = 0.0
        self.demands = make_demands(case, self.rng)
        self.waiting: dict[int, tuple[Demand, int]] = {}  # and how many tasks it has left
        self.ends: list[tuple[float, int, Allocation]] = []  # time, grant, what it holds
        self.grants = self.placed = self.millicpus = 0
        for number in range(case.nodes):
            host = make_host(number, self.rng)
            self.millicpus += 1000 * len(host.info.offer.cpus)
            self.scheduler.set_host(host)

    def submit(self) -> None:
        demand = next(self.demands)
        if demand.needs.prefer:
            demand = replace(demand, since=self.now)
        self.waiting[demand.job] = demand, ARRAY_TASKS if demand.tasks > 1 else 1
        self.scheduler.want(demand)

    def place(self) -> None:
        scheduler, now = self.scheduler, self.now
        while placement := scheduler.next(now):
            demand, left = self.waiting.pop(placement.job)
            end = now + 1 + 59 * self.rng.random()
            for node, allocation in placement.slots:
                self.grants += 1
                scheduler.book(self.grants, node, demand.user, allocation, now, demand.time_limit)
                heapq.heappush(self.ends, (end, self.grants, allocation))
            if left > 1:
                self.waiting[demand.job] = demand, left - 1
            else:
                scheduler.withdraw(demand.job)
            self.placed += 1

    def lacks_jobs(self) -> bool:
        if self.case.queued:
            return len(self.waiting) < self.case.queued
        return len(self.ends) < 4 * self.case.nodes

    def fill(self) -> None:
        while self.lacks_jobs():
            self.submit()
            self.place()

    def run(self, placements: int) -> None:
        """One event at a time, each followed by all the decisions that it allows."""
        target = self.placed + placements
        while self.placed < target:
            if self.lacks_jobs():
                self.submit()
            else:
                self.now, grant, _ = heapq.heappop(self.ends)
                self.scheduler.release(grant, self.now)
            self.place()

    def prepare(self, jobs: int) -> None:
        """Draw the next jobs beforehand, so that drawing them is not timed."""
        self.demands = chain(list(islice(self.demands, jobs)), self.demands)


def measure(case: Case, placements: int) -> Result:
    gc.collect()  # the cluster of the case before
    driver = Driver(case)
    driver.fill()
    driver.run(placements // 2)  # so that there are reservations and fragments
    driver.prepare(placements + 1_000)
    before, started = driver.placed, time.process_time()
    driver.run(placements)
    rate = (driver.placed - before) / (time.process_time() - started)
    started = time.process_time()
    for _ in range(100_000):
        driver.scheduler.next(driver.now)
    idle_ns = (time.process_time() - started) * 1e4
    booked = sum(len(allocation.cpus) * allocation.share for _, _, allocation in driver.ends)
    return Result(case, rate, idle_ns, booked / driver.millicpus)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--placements", type=int, default=20_000, help="placements timed in each case")
    parser.add_argument("--nodes", type=int, choices=[1_000, 10_000], help="all the cases of this size")
    parser.add_argument("--json", action="store_true", help="one JSON object a case")
    options = parser.parse_args()
    if not options.json:
        print(" nodes   queued  workload   placements/s  idle next  CPUs booked")
    for case in [case for case in CASES if case.nodes == options.nodes] or DEFAULT_CASES:
        result = measure(case, options.placements)
        row = (
            f"{case.nodes:6,} {case.queued:8,}  {case.workload:9}"
            f"{result.placements_per_s:14,.0f} {result.idle_next_ns:7.0f} ns {result.cpus_booked:12.0%}"
        )
        print(json.dumps(asdict(result)) if options.json else row, flush=True)


if __name__ == "__main__":
    main()
