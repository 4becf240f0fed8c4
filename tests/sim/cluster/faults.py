"""What goes wrong, and how it is put right."""

from covey.protocol import local

_OUTAGES_S = (0.02, 0.4, 2.0, 7.0, 14.0)


class Faults:
    def __init__(self, cluster, only=()):
        self.cluster, self.world, self.random = cluster, cluster.world, cluster.world.random
        kinds = [self.crash_agent, self.crash_keeper, self.crash_coordinator, self.reboot, self.power_cut]
        kinds += [self.pause, self.freeze_host, self.partition, self.isolate, self.lossy, self.step_clock]
        kinds += [
            self.slow_disk,
            self.full_disk,
            self.damage_journal,
            self.lose_disk,
            self.forget,
            self.wedge,
        ]
        self._kinds = self.random.sample(kinds, self.random.randint(1, 7))
        self._kinds += [self.strand] * self.random.choice((0, 1, 2))
        self._kinds = [getattr(self, name) for name in only] or self._kinds
        self._repairs = {}
        self._disk_lost = False

    def run(self, seconds):
        """Half of the faults strike just after a commit, while its consequences are under way."""
        world, books, end = self.world, self.cluster.judge.books, self.world.now + seconds
        gap = self.random.choice((0.3, 1.0, 2.5))
        while not world.run(min(self.random.expovariate(1 / gap), end - world.now)) and world.now < end:
            if world.chance(0.5) and world.run(1, lambda index=books.index: books.index > index):
                world.run(self.random.uniform(0, 3) * (self.cluster.network.delay + self.cluster.sync))
            self.strike()

    def strike(self):
        self.world.run(self.random.uniform(0, 1e-4))
        kind, host = self.random.choice(self._kinds), self._victim()
        self.world.trace(f"FAULT {kind.__name__} {host}")
        self.cluster.judge.seen[f"fault: {kind.__name__}"] += 1
        kind(host)

    def stop(self):
        for key in list(self._repairs):
            self._repair(key)

    def _victim(self):
        leader, busy = self.cluster.leader, [life.host for life in self.cluster.judge.alive]
        if leader and self.world.chance(0.35):
            return leader.host
        return self.random.choice(busy if busy and self.world.chance(0.5) else self.cluster.present)

    def _later(self, action, *arguments, longest=None):
        self._repairs[key := object()] = action, arguments
        seconds = longest or self.random.choice(_OUTAGES_S)
        self.world.after(seconds * self.random.uniform(0.5, 1), self._repair, key)

    def _repair(self, key):
        if repair := self._repairs.pop(key, None):
            self.world.trace(f"REPAIR {repair}")
            repair[0](*repair[1])

    # Processes

    def crash_agent(self, host):
        host.kill_agent()
        self._later(host.start_agent)

    def crash_keeper(self, host):
        host.kill_keeper()
        self._later(host.start_keeper)

    def crash_coordinator(self, host):
        host.kill_coordinator()

    def reboot(self, host):
        host.power_off()
        self._later(host.power_on)

    def power_cut(self, _):
        for host in self.cluster.present:
            host.power_off()
            self._later(host.power_on, longest=2.0)

    def pause(self, host):
        process = self.random.choice(host.processes)
        process.pause()
        self._later(process.resume)

    def freeze_host(self, host):
        """All of covey's daemons, that is. A shepherd that is frozen too cannot keep a lease."""
        for process in host.processes:
            process.pause()
        self._later(lambda: [process.resume() for process in self.random.sample(host.processes, 3)])

    def wedge(self, host):
        for runner in list(host.runners.values())[:1]:
            runner.wedge()
            self._later(runner.unwedge, longest=self.random.choice((None, 40.0)))

    # The network and the clock

    def partition(self, host):
        side = list(dict.fromkeys([host, self._victim()]))
        rest = [other for other in self.cluster.present if other not in side and self.world.chance(0.85)]
        self._cut(*self.random.sample([side, rest], 2), both_ways=self.world.chance(0.5))

    def isolate(self, host):
        self._cut([host], [other for other in self.cluster.present if other is not host], both_ways=True)

    def strand(self, host):
        """Silence a node for longer than its jobs' patience, and have their owners do something about it."""
        if self.cluster.cuts:
            return
        if self.world.chance(0.5):
            plan = self.cluster.workload.submit_urgent()
            if self.world.run(1, lambda: plan.lives):
                host = next(iter(plan.lives.values()))[0].host
        others = [other for other in self.cluster.present if other is not host]
        self._cut([host], others, both_ways=self.world.chance(0.8), longest=16.0)
        for plan in dict.fromkeys(life.plan for life in self.cluster.judge.alive if life.host is host):
            self.cluster.workload.fret(plan)
        self.world.run(self.random.choice((0, 0, 6)))

    def _cut(self, sources, targets, both_ways, longest=None):
        self.cluster.cuts[key := object()] = sources, targets, both_ways
        self.cluster.apply_cuts()
        self._later(self._mend, key, longest=longest)

    def _mend(self, key):
        del self.cluster.cuts[key]
        self.cluster.apply_cuts()

    def lossy(self, _):
        self.cluster.set_noise(*(self.random.choice((0, 0.05, 0.3)) for _ in range(3)))
        self._later(self.cluster.set_noise, 0, 0, 0)

    def step_clock(self, host):
        host.clock_error += self.random.choice((-1, 1)) * self.random.choice((0.5, 30, 3600, 400 * 86400))

    # Disks

    def slow_disk(self, host):
        disk = host.folder.ledger.disk
        disk.sync = self.random.choice((0.05, 0.4))
        self._later(setattr, disk, "sync", self.cluster.sync)

    def full_disk(self, host):
        host.folder.ledger.disk.failing = True
        self._later(setattr, host.folder.ledger.disk, "failing", False)

    def damage_journal(self, host):
        self.reboot(host)
        records = host.journal.records
        first = self.random.randint(0, len(records))
        del records[first : first + self.random.choice((1, 3, len(records)))]
        host.journal.durable = len(records)

    def lose_disk(self, host):
        """Once only, and with all voters well: the promises need a majority of their disks."""
        if self._disk_lost or not self.cluster.redundant():
            return
        self._disk_lost = True
        host.kill_coordinator()
        match self.random.randrange(4):
            case 0:
                host.folder.ledger.saved = None
            case 1:
                host.folder.install(None)
            case 2:
                host.folder.remove()
            case _:
                host.power_off()
                host.scrapped = True
                self._later(self.cluster.add(host.name, host.info.offer, expect=None).power_on)

    def forget(self, host):
        """The operator gives a node up. It may only be cut off, and it comes back in any case."""
        if self.cluster.redundant() and not self._disk_lost:
            self._disk_lost = True
            self.random.choice((self.reboot, self.isolate))(host)
            self.cluster.judge.disowned.add(host.id)
            request = local.Maintain("forget", host.name)
            self.cluster.workload.later(
                self.random.choice((2.0, 8.0)), self.cluster.workload.ask, "root", request
            )
