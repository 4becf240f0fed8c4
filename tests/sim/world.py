"""A seeded world for the state machines: a clock, processes, a network and disks. One seed, one history."""

import heapq
from random import Random


class World:
    def __init__(self, seed):
        self.random = Random(seed)
        self.now = 0.0
        self.steps = 0
        self._events = []
        self._serial = 0

    def after(self, delay, action, *arguments):
        self._serial += 1
        heapq.heappush(self._events, (self.now + max(delay, 0), self._serial, action, arguments))

    def chance(self, probability):
        return self.random.random() < probability

    def run(self, seconds, until=None):
        """Run for that long, or until the condition holds. Gives whether it held."""
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            self.steps += 1
            action(*arguments)
            if until and until():
                return True
        self.now = end
        return False


class Process:
    """Its events wait while it is paused, and are dropped when it has died since they were set."""

    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.alive = False
        self.paused = False
        self.life = 0
        self._waiting = []

    def start(self):
        self.alive = True
        self.life += 1

    def kill(self):
        self.alive = self.paused = False
        self.life += 1
        self._waiting.clear()

    def pause(self):
        self.paused = self.alive

    def resume(self):
        self.paused = False
        waiting, self._waiting = self._waiting, []
        for action, arguments in waiting:
            self.after(0, action, *arguments)

    def after(self, delay, action, *arguments):
        self.world.after(delay, self._run, self.life, action, arguments)

    def _run(self, life, action, arguments):
        if self.paused and life == self.life:
            self._waiting.append((action, arguments))
        elif self.alive and life == self.life:
            action(*arguments)


class Network:
    """Delivers in order, as TCP does, but for the shares that it loses, repeats or holds back."""

    def __init__(self, world, delay=0.0002):
        self.world = world
        self.delay = delay
        self.loss = self.duplication = self.straggling = 0.0
        self.sent = 0
        self._cuts = set()
        self._latest = {}

    def cut(self, sources, targets, both_ways=True):
        for source in sources:
            for target in targets:
                self._cuts.add((source, target))
                if both_ways:
                    self._cuts.add((target, source))

    def heal(self):
        self._cuts.clear()

    def reaches(self, source, target):
        return (source, target) not in self._cuts

    def send(self, source, target, action, *arguments):
        """Have the process `target` run the action, if it hears from the process `source`."""
        world, route = self.world, (source.name, target.name)
        self.sent += 1
        if route in self._cuts or world.chance(self.loss):
            return
        arrival = max(
            world.now + self.delay * world.random.uniform(1, 1.5), self._latest.get(route, 0) + 1e-9
        )
        self._latest[route] = arrival
        for _ in range(1 + world.chance(self.duplication)):
            lag = world.random.expovariate(2) if world.chance(self.straggling) else 0
            # It may reach a later life of the target than the one that it was meant for.
            world.after(arrival - world.now + lag, lambda: target.after(0, action, *arguments))


class Disk:
    """Writes take time, in order. A crash keeps only some of the oldest unsynced ones."""

    def __init__(self, world, sync=0.0002):
        self.world = world
        self.sync = sync
        self.failing = False
        self._unsynced = []
        self._busy_until = 0.0

    def write(self, process, store, done):
        """Call `store()` when the write is durable, and then `done(seconds, error)` in the process."""
        world = self.world
        self._busy_until = max(self._busy_until, world.now) + self.sync * world.random.uniform(0.5, 1.5)
        self._unsynced.append(store)
        seconds = self._busy_until - world.now
        world.after(seconds, self._finish, self._unsynced, process, done, seconds)

    def crash(self):
        for store in self._unsynced[: self.world.random.randint(0, len(self._unsynced))]:
            store()
        self._unsynced = []
        self._busy_until = 0.0

    def _finish(self, queue, process, done, seconds):
        if queue is not self._unsynced:
            return
        store = queue.pop(0)
        if not self.failing or self.world.chance(0.2):  # a write that reports failure may still land
            store()
        process.after(0, done, seconds, "no space left" if self.failing else None)
