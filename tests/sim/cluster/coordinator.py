"""Stands where the coordinator's `Server` does. The job store is the real one, in SQLite's memory."""

from collections import deque
from functools import partial
from math import inf

import msgspec

from covey.coordinator.jobs.history import History
from covey.coordinator.jobs.store import Store, connect
from covey.coordinator.replica import Replica
from covey.coordinator.turn import Session
from covey.coordinator.vault import Vault
from covey.protocol import cluster

from ..ledger import SimLedger
from .wire import End

VAULT = Vault(bytes(32))
_DISK_RETRY_S = 1.0
_to_leader = msgspec.msgpack.Decoder(cluster.ToLeader)


class Ledger(SimLedger):
    def _import(self, state, confirm):
        def done(error):
            self.replica.imported(not error)
            self._schedule()
            if not error:
                confirm()

        self.machine.import_snapshot(state, done)


class Folder:
    """What outlives a coordinator: its ledger and its job store."""

    def __init__(self, host):
        cluster = host.cluster
        self.ledger = Ledger(host.world, cluster.network, cluster.ledgers, host.id, **cluster.ledger_tuning)
        self.ledger.process, self.ledger.disk.sync = host.coordinator_process, cluster.sync
        self.store = None

    @property
    def index(self):
        return head.index if (head := self.store.head()) else 0

    def install(self, state):
        self.close()
        self.store = Store(connect(":memory:"), "cluster")
        if state:
            self.store.database.deserialize(state)

    def close(self):
        if self.store:
            self.store.database.close()
        self.store = None

    def remove(self):
        self.close()
        self.ledger.saved = None


def accept(host, node):
    """The coordinator's end of a new connection. It is closed already if none runs there."""
    server = host.coordinator
    on_message, on_close = (partial(server.receive, node), server.hung_up) if server else (None, None)
    return End(host, host.coordinator_process, _to_leader, on_message, on_close)


class Coordinator:
    def __init__(self, host, founding):
        self.host, self.world, self.process = host, host.world, host.coordinator_process
        self._folder, self._ledger, self._judge = host.folder, host.folder.ledger, host.cluster.judge
        if not self._folder.store:
            self._folder.install(None)
        self.replica = Replica(VAULT, founding, self._folder.index, steps=host.cluster.preparing_steps)
        self._sessions, self._ends = {}, {}
        self._disk_queue = deque()
        self._turn_due = self._loading = False
        self._timer_at = inf
        self._announced = None
        self._load_now()
        self._ledger.start(self, founding is not None)

    def set_peers(self, peers):
        self._leader()
        self.replica.set_peers(peers)
        self._end_turn_soon()

    # The ledger's calls

    @property
    def patience(self):
        return self.replica.patience

    @property
    def checkpoint(self):
        return self.replica.saved_index

    def commit(self, index, entry):
        self._judge.books.committed(index, entry)
        self.replica.commit(index, entry, self.world.now)
        self._deliver(self.replica.take_effects())
        self._end_turn_soon()

    def lead(self, term):
        self.world.trace(f"{self.host} leads term {term}")
        self._judge.books.elected(term)
        self.replica.lead(term)
        self._end_turn_soon()

    def depose(self):
        self.world.trace(f"{self.host} is deposed")
        self.replica.depose()
        self._deliver([(session, None) for session in self._ends])
        self._end_turn_soon()

    def observe(self, standing):
        self._leader()
        self.replica.observe(standing)
        self._end_turn_soon()

    def synced(self, seconds):
        pass

    def export_state(self):
        return self._folder.index, self._folder.store.database.serialize()

    def import_snapshot(self, state, done):
        def begin():
            self.replica.replaced(self.replica.saved_index)
            return lambda: self._folder.install(state), end

        def end(error):
            self.replica.replaced(self._folder.index)
            done(error)

        self._use_disk(begin)

    # Turns

    def _leader(self):
        return self.replica.tick(self.world.now, self.host.wall)

    def _end_turn_soon(self):
        if not self._turn_due:
            self._turn_due = True
            self.process.after(1e-5, self._end_turn)

    def _end_turn(self):
        replica, now = self.replica, self.world.now
        self._turn_due = False
        work = replica.finish(now, self.host.wall)
        if work.entry is not None:
            self._judge.books.proposed(replica.leader.turn.term, work.entry)
            self._ledger.append(work.entry)
        self._deliver(work.effects)
        if work.checkpoint:
            self._save(work.checkpoint)
        if work.candidates is not None:
            self._ledger.set_candidates(work.candidates)
        for node in work.retired:
            self._ledger.retire(node)
        if replica.table is None and not self._loading:
            self._loading = True
            self._use_disk(lambda: (lambda: None, self._load_now))
        self._judge.books.glance_at(replica)
        self._tell_agent()
        if (deadline := replica.deadline()) is not None and deadline < self._timer_at:
            self._timer_at = deadline
            self.process.after(max(deadline - now, 0) + 0.001, self._on_timer, deadline)

    def _on_timer(self, deadline):
        if deadline == self._timer_at:
            self._timer_at = inf
            self._end_turn_soon()

    def _deliver(self, effects):
        for session, message in effects:
            if not (end := self._ends.get(session)):
                continue
            if message is None:
                end.close()
                self.process.after(0, self.hung_up, end)
            elif end.open:
                self._judge.books.sent(self.replica.standing.term, session.node, message)
                end.send(message)

    def _tell_agent(self):
        if (leadership := self.replica.leadership(self.host.id)) != self._announced:
            self._announced = leadership
            self.host.agent_process.after(0, self.host.agent.leadership_changed, leadership)

    # The job store

    def _use_disk(self, begin):
        """One at a time. `begin` gives None, or the write and what follows it."""
        self._disk_queue.append(begin)
        if len(self._disk_queue) == 1:
            self._begin_next()

    def _begin_next(self):
        while self._disk_queue and not (work := self._disk_queue[0]()):
            self._disk_queue.popleft()
        if self._disk_queue:
            self._ledger.disk.write(self.process, work[0], partial(self._disk_done, work[1]))

    def _disk_done(self, then, _, error):
        then(error)
        self._disk_queue.popleft()
        self._begin_next()
        self._end_turn_soon()

    def _load_now(self, _=None):
        store = self._folder.store
        self.replica.loaded(*store.load(), History(store.database))
        self._loading = False

    def _save(self, checkpoint):
        def end(error):
            if error:
                self.process.after(_DISK_RETRY_S, self._save, checkpoint)
            else:
                self.replica.saved(checkpoint)
                self._ledger.compact(checkpoint.index)
                self._judge.books.glance_at_store(self._folder.store)

        def write():
            self._folder.store.save(checkpoint)

        self._use_disk(lambda: self.replica.is_saving(checkpoint) and (write, end))

    # Agents

    def receive(self, node, end, message):
        leader = self._leader()
        if end not in self._sessions and leader:
            session = Session(node, self.world.now)
            self._sessions[end], self._ends[session] = (leader, session), end
        if end not in self._sessions:
            end.send(cluster.Redirect(self.replica.standing.term, self.replica.standing.leader))
            end.close()
        elif self._sessions[end][0] is leader:
            leader.receive(self._sessions[end][1], message)
            self._end_turn_soon()

    def hung_up(self, end):
        if end in self._sessions:
            leader, session = self._sessions.pop(end)
            del self._ends[session]
            if self._leader() is leader:
                leader.close(session)
                self._end_turn_soon()
