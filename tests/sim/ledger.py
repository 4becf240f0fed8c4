"""The embedded engine's shell, for a simulated world. It stands where `EmbeddedLedger` does.

A machine here has `export_state() -> (index, state)` and `import_state(state or None)` in place of files.
"""

from math import inf
from random import Random

from covey.coordinator.ledger.records import blank, founded
from covey.coordinator.ledger.replica import Replica
from covey.coordinator.ledger.store import merge

from .world import Disk, Process


class SimLedger:
    """One node's ledger through all its lives. `nodes` is shared, and maps each name to its ledger."""

    def __init__(self, world, network, nodes, name, **tuning):
        self.world = world
        self.network = network
        self.nodes = nodes
        self.name = name
        self.process = Process(world, name)
        self.disk = Disk(world)
        self.saved = None
        self.replica = None
        self.machine = None
        self._tuning = tuning
        nodes[name] = self

    def start(self, machine, founding=False):
        random = self.world.random
        if self.saved is None:
            identity = random.getrandbits(63)
            self.saved = founded(self.name, identity) if founding else blank(identity)
        self.machine = machine
        self.process.start()
        self.replica = Replica(
            self.name, self.saved, machine, Random(random.random()), self.world.now, **self._tuning
        )
        self._scheduled, self._timer_at = False, inf
        self._schedule()

    def kill(self, noticed=True):
        """A killed process's connections close. Those of a machine without power do not."""
        self.process.kill()
        self.disk.crash()
        self.replica = None
        if noticed:
            for other in self.nodes.values():
                self.network.send(self.process, other.process, other._disconnected, self.name)

    def append(self, entry):
        self.replica.append(entry, self.world.now)
        self._schedule()

    def compact(self, index):
        self.replica.compact(index, self.world.now)

    def set_peers(self, peers):
        pass

    def set_candidates(self, nodes):
        self.replica.set_candidates(nodes)
        self._schedule()

    def retire(self, node):
        self.replica.retire(node)
        self._schedule()

    def _receive(self, node, message):
        self.replica.receive(node, message, self.world.now)
        self._schedule()

    def _disconnected(self, node):
        self.replica.disconnected(node, self.world.now)
        self._schedule()

    def _wake(self, due):
        if due == self._timer_at:
            self._timer_at = inf
            self.replica.tick(self.world.now, max(self.world.now - due, 0))
            self._advance()

    def _schedule(self):
        if not self._scheduled:
            self._scheduled = True
            self.process.after(1e-5, self._advance)

    def _advance(self):
        replica, now = self.replica, self.world.now
        self._scheduled = False
        work = replica.advance(now)
        for node, message in work.messages:
            other = self.nodes[node]
            self.network.send(self.process, other.process, other._receive, self.name, message)
        if work.write:
            self.disk.write(self.process, lambda: self._store(work.write), self._written)
        for node in work.copies:
            self._send_copy(self.nodes[node], replica.raft.term)
        if work.wipe:
            self._import(None, lambda: None)
        if work.again:
            self._schedule()
        if (deadline := replica.deadline()) < self._timer_at:
            self._timer_at = deadline
            self.process.after(deadline - now + 1e-6, self._wake, deadline)

    def _store(self, record):
        self.saved = merge(self.saved, record)

    def _written(self, seconds, error):
        if error:
            self.replica.write_failed(error, self.world.now)
        else:
            self.replica.written(seconds, self.world.now)
        self._schedule()

    def _send_copy(self, other, term):
        index, state = self.machine.export_state()
        reported = []

        def report(installed):
            if not reported:
                reported.append(True)
                self.replica.copied(term, other.name, installed, self.world.now)
                self._schedule()

        def confirm():
            self.network.send(other.process, self.process, report, index)

        def send():
            if offer := self.replica.offer(term, index):
                self.network.send(self.process, other.process, other._take_copy, offer, state, confirm)

        self.process.after(20 * self.disk.sync, send)
        self.process.after(1 + 60 * self.disk.sync, report, None)

    def _take_copy(self, offer, state, confirm):
        if self.replica.begin_import(offer):
            self._import(state, confirm)

    def _import(self, state, confirm):
        def done(_, error):
            if error:
                machine.import_state(machine.export_state()[1])  # back to its checkpoint
            self.replica.imported(not error)
            self._schedule()
            if not error:
                confirm()

        machine = self.machine
        self.disk.write(self.process, lambda: machine.import_state(state), done)
