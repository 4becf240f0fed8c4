"""The shipped gossip machines on a seeded network and clock. A seed replays a run."""

import heapq
import itertools
import math
import random

from covey.agent.gossip import report
from covey.agent.gossip.messages import DATAGRAM_BYTES
from covey.agent.gossip.node import Node
from covey.agent.gossip.settings import Remembered, Settings
from covey.protocol.vitals import Vitals

PORT = 7700
CALL_TIMEOUT_S = 5.0  # of a connection that gets no answer
VITALS = Vitals(cpus_present=8)


class Host:
    """A machine. `disk` outlives its agent, and `node` is None while no agent runs."""

    def __init__(self, world, name, options):
        self.world = world
        self.name = name
        self.id = options.pop("id", None) or f"{world.rng.getrandbits(128):032x}"
        self.disk = options.pop("disk", Remembered())
        self.clock_offset = options.pop("clock_offset", 0.0)
        self.options = {"cluster": "covey", "jar_digest": "a" * 64} | options
        self.address = None
        self.node = None
        self.powered = True  # a host without power does not even refuse connections
        self.paused_until = 0.0
        self.wake_at = math.inf
        self.sent = 0
        self.sent_bytes = 0
        self.move()

    def move(self):
        """Take a new address, as from DHCP."""
        self.world.at_address.pop(self.address, None)
        self.address = (f"host{next(self.world.numbers)}", PORT)
        self.world.at_address[self.address] = self

    def start(self):
        world = self.world
        boot = f"{world.rng.getrandbits(64):016x}"
        settings = Settings(
            id=self.id, name=self.name, boot=boot, host=self.address[0], port=PORT, **self.options
        )
        rng = random.Random(world.rng.getrandbits(64))
        self.node = Node(
            settings, self.disk, lambda: world.vitals, rng, world.now, self.clock_offset, broadcasts=True
        )
        self.powered, self.paused_until, self.wake_at = True, 0.0, math.inf
        self.wake(world.now)
        return self

    def kill(self, powered=True):
        self.node, self.powered = None, powered

    def pause(self, seconds):
        self.paused_until = self.world.now + seconds

    def wake(self, when=None):
        when = self.world.now if when is None else max(when, self.world.now)
        if when < self.wake_at:
            self.wake_at = when
            self.world.schedule(when - self.world.now, self._alarm, self.node, when)

    def _alarm(self, node, when):
        if self.wake_at == when and self.node is node:
            self.handle(node, self._step)

    def handle(self, node, action, *arguments):
        """Run an action in that agent, once it is not paused, unless it has ended."""
        if node is None or self.node is not node:
            return
        if self.paused_until > self.world.now:
            self.world.schedule(
                self.paused_until - self.world.now + 1e-9, self.handle, node, action, *arguments
            )
            return
        action(*arguments)
        if action != self._step:
            self.wake()

    def _step(self):
        world, node = self.world, self.node
        self.wake_at = math.inf
        actions = node.step(world.now)
        self.disk = node.remembered
        for address, datagram in actions.datagrams:
            world.transmit(self, address, datagram)
        for address, datagram in actions.announcements:
            for each in [address] if address else list(world.at_address):
                world.transmit(self, each, datagram, broadcast=address is None)
        for address, request in actions.calls:
            world.schedule(world.stream_delay(), self._call, node, address, request)
        for target in actions.knocks:
            if world.refuses(self, target.address):
                world.schedule(2 * world.delay(), self.handle, node, node.swim.port_closed, target)
        for changed in actions.changed:
            world.observe(self, node.table.records[changed])
        self.wake(max(node.deadline(), world.now + 1e-4))

    def _call(self, node, address, request):
        world, callee, ended = self.world, self.world.at_address.get(address), []

        def end(outcome, *details):
            if not ended:
                ended.append(True)
                outcome(address, *details, world.now)

        def serve():
            reply = callee.node.serve(request, world.now)
            callee.disk = callee.node.remembered
            if world.connected(self, callee):
                world.schedule(world.stream_delay(), self.handle, node, end, node.replied, reply)

        world.calls += 1
        if world.refuses(self, address):
            self.handle(node, end, node.call_failed, request, "refused")
            return
        if callee is not None and world.connected(self, callee):
            callee.handle(callee.node, serve)
        world.schedule(
            CALL_TIMEOUT_S, lambda: ended or self.handle(node, end, node.call_failed, request, "unreachable")
        )

    def receive(self, datagram, source, broadcast):
        self.node.receive(datagram, source, broadcast, self.world.now)

    def state_of(self, other):
        record = self.node.table.records.get(other.id)
        return record and record.state

    def says(self, words):
        return any(words in problem for problem in report.problems(self.node))


class World:
    def __init__(self, seed, *, loss=0.0, duplication=0.0, delay_s=0.001, envelope=None, vitals=VITALS):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.loss = loss
        self.duplication = duplication
        self.delay_s = delay_s
        self.envelope = envelope  # if given, datagrams really are packed and unpacked
        self.vitals = vitals
        self.hosts = []
        self.at_address = {}
        self.cuts = set()  # (from, to)
        self.deaths = []  # (when, who said so, of which id)
        self.observers = []
        self.calls = 0
        self.numbers = itertools.count(1)
        self._order = itertools.count()
        self._events = []

    def add(self, name=None, **options):
        self.hosts.append(Host(self, name or f"n{len(self.hosts) + 1}", options))
        return self.hosts[-1]

    def form(self, count, **options):
        """A founded cluster in which all know all."""
        hosts = [self.add(expect=count // 2 + 1, **options).start() for _ in range(count)]
        self.run_until(lambda: self.agree(hosts), 60)
        self.run(1)
        return hosts

    def agree(self, hosts):
        ids = sorted(host.id for host in hosts)
        return all(
            host.node.active
            and host.node.cluster_id is not None
            and host.node.table.ring == ids
            and host.node.agreement.common
            and host.node.table.digest == hosts[0].node.table.digest
            for host in hosts
        )

    def partition(self, senders, receivers, both_ways=True):
        for one, other in itertools.product(senders, receivers):
            self.cuts |= {(one, other), (other, one)} if both_ways else {(one, other)}

    def connected(self, one, other):
        return (one, other) not in self.cuts and (other, one) not in self.cuts

    def refuses(self, caller, address):
        host = self.at_address.get(address)
        return host is not None and host.node is None and host.powered and self.connected(caller, host)

    def delay(self):
        return self.delay_s * self.rng.uniform(0.5, 1.5)

    def stream_delay(self):
        """Half of a TLS call. TCP turns loss into delay."""
        return sum(self.delay() + (0.2 if self.rng.random() < self.loss else 0) for _ in range(3))

    def transmit(self, sender, address, datagram, broadcast=False):
        sender.sent += 1
        if self.envelope is not None:
            data = self.envelope.pack(datagram, broadcast)
            assert len(data) <= DATAGRAM_BYTES
            sender.sent_bytes += len(data) + 28  # IP and UDP
            datagram, broadcast = self.envelope.unpack(data)
        host = self.at_address.get(address)
        if host is None or (sender, host) in self.cuts or self.rng.random() < self.loss:
            return
        for _ in range(1 + (self.rng.random() < self.duplication)):
            self.schedule(
                self.delay(), host.handle, host.node, host.receive, datagram, sender.address, broadcast
            )

    def observe(self, host, record):
        if record.state == "dead":
            self.deaths.append((self.now, host, record.id))
        for observer in self.observers:
            observer(host, record)

    def schedule(self, delay, action, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, arguments))

    def run(self, seconds):
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self.now = end

    def run_until(self, condition, limit, step=0.01):
        """How long it took."""
        began = self.now
        while not condition():
            assert self.now - began < limit, f"not reached within {limit} simulated seconds"
            self.run(step)
        return self.now - began
