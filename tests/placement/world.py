"""Made-up hosts, and a driver that treats the scheduler as the leader does."""

from dataclasses import dataclass, replace
from itertools import count

from msgspec import structs

from covey.coordinator.placement.scheduler import Demand, Host, Scheduler
from covey.protocol.job import Allocation, Needs
from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology

G = 1 << 30


def topology(sockets, cores, threads=1):
    """One NUMA node a socket, and CPUs numbered as Linux does on x86: a core's threads lie far apart."""
    total = sockets * cores
    layout = tuple(
        tuple(tuple(s * cores + c + t * total for t in range(threads)) for c in range(cores))
        for s in range(sockets)
    )
    numa = tuple(
        (s, tuple(sorted(cpu for core in socket for cpu in core))) for s, socket in enumerate(layout)
    )
    return Topology(layout, numa)


def host(name, cpus=4, *, layout=None, offered=None, memory=16 * G, level="haswell", role="worker", **more):
    state = {key: more.pop(key) for key in ("down", "unfit", "refused", "outside_load") if key in more}
    layout = layout or topology(1, cpus)
    online = sorted(cpu for socket in layout.sockets for core in socket for cpu in core)
    offer = Offer(layout, tuple(online if offered is None else offered), memory, level, **more)
    return Host(NodeInfo(f"id-{name}", name, role, "digest", offer), **state)


@dataclass
class Task:
    grant: int
    demand: Demand
    node: str  # its name
    allocation: Allocation
    started: float

    @property
    def job(self):
        return self.demand.job


class World:
    def __init__(self, *hosts):
        self.scheduler = Scheduler()
        self.now = 1000.0
        self.hosts = {}
        self.waiting = {}
        self.running = {}
        self._ids = count(1)
        self._grants = count(1)
        for each in hosts:
            self.set_host(each)

    def set_host(self, each):
        self.hosts[each.info.id] = each
        self.scheduler.set_host(each)

    def change(self, name, **state):
        self.set_host(replace(self.hosts[f"id-{name}"], **state))

    def demand(self, cpus=1, user="ann", **more):
        fields = {key: more.pop(key) for key in list(more) if key in Demand.__struct_fields__}
        return Demand(next(self._ids), user, Needs(round(cpus * 1000), **more), since=self.now, **fields)

    def submit(self, *args, **more):
        demand = self.demand(*args, **more)
        self.want(demand)
        return demand.job

    def want(self, demand):
        self.waiting[demand.job] = demand
        self.scheduler.want(demand)

    def cancel(self, job):
        del self.waiting[job]
        self.scheduler.withdraw(job)

    def step(self):
        """Make one decision, and return the tasks that it starts."""
        placement = self.scheduler.next(self.now)
        if placement is None:
            return []
        demand = self.waiting[placement.job]
        self.check(demand, placement)
        tasks = []
        for node, allocation in placement.slots:
            task = Task(next(self._grants), demand, self.hosts[node].info.name, allocation, self.now)
            self.scheduler.book(task.grant, node, demand.user, allocation, self.now, demand.time_limit)
            self.running[task.grant] = task
            tasks.append(task)
        if demand.tasks == 1:
            self.cancel(demand.job)
        else:
            if only := demand.only:
                only[0].take(placement.slots[0][0])
                only = only[0], only[1] - 1
            self.want(structs.replace(demand, tasks=demand.tasks - 1, only=only))
        return tasks

    def check(self, demand, placement):
        """A hook, called before a placement is booked."""

    def place(self):
        return [task for tasks in iter(self.step, []) for task in tasks]

    def run(self, *args, **more):
        """Submit a job that must start at once, and alone."""
        job = self.submit(*args, **more)
        [task] = self.place()
        assert task.job == job
        return task

    def end(self, *tasks):
        for task in tasks:
            del self.running[task.grant]
            self.scheduler.release(task.grant, self.now)

    def why(self, job):
        return self.scheduler.why(self.waiting[job], self.now)


def jobs(tasks):
    return [task.job for task in tasks]
