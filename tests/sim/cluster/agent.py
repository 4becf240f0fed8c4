"""Stands where the agent's `Daemon`, `Uplink` and `KeeperHandle` do, around the real finder and relay."""

from random import Random

import msgspec

from covey.agent.finder import Finder
from covey.agent.gossip.messages import Hint
from covey.agent.keeper.control import Condition, Resync
from covey.agent.relay import Relay
from covey.agent.vigil import Vigil
from covey.protocol import cluster
from covey.protocol.grants import FromKeeper, Inventory
from covey.protocol.launch import Founding, Peer
from covey.protocol.local import Reply

from ..ledger_faults import require
from .coordinator import Coordinator, accept
from .wire import End

_from_leader = msgspec.msgpack.Decoder(cluster.FromLeader)
_from_keeper = msgspec.msgpack.Decoder(FromKeeper | Condition)
_REFUSED_PAUSE_S = 2.0


class Agent:
    def __init__(self, host):
        self.host, self.world, self.process = host, host.world, host.agent_process
        self.relay = Relay()
        self.clients = {}
        self.in_session = False
        self._finder = Finder(Random(self.world.random.random()))
        self._boot = f"{self.world.random.getrandbits(64):016x}"
        self._standing = self._leadership = self._unhealthy = None
        self._uplink = self._target = self._retirement = None
        self._term, self._leader = 0, ""
        self._refused = False
        self._pauses, self._vigil = 0, Vigil()
        self._keeper = None
        self._keeper_in_session, self._inventories_due = False, 0

    def start(self):
        self.host.gossip.clock_offset = self.host.wall - self.world.now
        self._gossip = self.host.gossip.start().node
        if view := self.host.view:
            self._finder.hear(view.term, view.leader)
        self._reach_keeper()

    def drop_clients(self):
        for client in self.clients:
            client.agent_gone()

    # Gossip and the coordinator

    @property
    def _cluster_id(self):
        return self.host.gossip.disk.cluster_id if self._gossip.identity.settled else None

    @property
    def _must_found(self):
        stored = self.host.gossip.disk
        return stored.cluster_id is not None and stored.proposed == stored.cluster_id

    def gossip_stepped(self, changed):
        if changed and (coordinator := self.host.coordinator):
            coordinator.process.after(0, coordinator.set_peers, _as_peers(changed))
        hint = self._gossip.leader
        if (standing := (self._cluster_id, self._must_found, hint)) != self._standing:
            self._standing = standing
            self.review_coordinator()
            self._hear(hint.term, hint.node)

    def review_coordinator(self):
        host, view = self.host, self.host.view
        founding = self._must_found and not view
        named = view is not None and host.id in view.coordinators
        if not self._cluster_id or not (named or (not self.in_session and (founding or host.folder.store))):
            host.kill_coordinator()
        elif not host.coordinator:
            self._leadership = None
            host.coordinator = Coordinator(host, Founding(host.expect, False) if founding else None)
            host.coordinator.set_peers(_as_peers(self._gossip.table.records.values()))

    def leadership_changed(self, leadership):
        self._leadership = leadership
        self._gossip.set_leader(Hint(leadership.term, leadership.leader))
        if leadership.leader and self._must_found:
            self._gossip.founding.ledger_started()
        self.host.gossip.wake()
        self._hear(leadership.term, leadership.leader)

    # The session with the leader

    def _hear(self, term, leader):
        news = self._finder.hear(term, leader)
        if not self._uplink:
            self._pause(0)
        elif news and (term > self._term if self.in_session else leader != self._target):
            self._end_session()

    def _pause(self, seconds):
        self._pauses += 1
        self.process.after(seconds, self._try, self._pauses)

    def _try(self, pause):
        if pause != self._pauses or self._uplink or not self._cluster_id:
            return
        host, records = self.host, self._gossip.table.records
        others = sorted(id for id, record in records.items() if record.state == "alive")
        self._target = self._finder.pick(host.view.voters if host.view else (), others)
        if self._target not in records:
            self._pause(self._finder.pause(len(others)))
            return
        end = End(host, self.process, _from_leader, self._take, self._end_session)
        self._uplink, self._vigil = end.join(accept(host.cluster.hosts[self._target], host.id)), Vigil()
        end.send(cluster.Hello(host.info, self._boot, host.view.term if host.view else 0, self._unhealthy))
        self.process.after(cluster.PULSE_S, self._keep_alive, end)

    def _keep_alive(self, end):
        if end is self._uplink:
            if self._vigil.beat(crowded=False):
                self._send_pulse()
            self.process.after(cluster.PULSE_S, self._keep_alive, end)
            if self._vigil.expired:
                self._end_session()

    def _send_pulse(self):
        if self.in_session:
            self._uplink.send(cluster.Pulse(self._unhealthy))

    def _end_session(self, _=None):
        if not self._uplink:
            return
        self._uplink.close()
        self._uplink = self._retirement = None
        if self.in_session:
            self.in_session = False
            self.relay.close(self.world.now)
            if self._leader != self.host.id and self._gossip.active:
                self._gossip.swim.probe(self._leader, self.world.now)
                self.host.gossip.wake()
        self._pause(_REFUSED_PAUSE_S if self._refused else self._finder.pause(0))

    def _take(self, _, message):
        self._vigil.heard = True
        match message:
            case Reply():
                self.relay.reply(message)
            case cluster.Echo():
                pass
            case cluster.View():
                self._take_view(message)
            case cluster.Redirect():
                self._finder.hear(message.term, message.leader)
                self._end_session()
            case cluster.Refusal():
                self._refused = True
                self._end_session()
            case _:
                require(self.in_session, "a leader sends a view before any work")
                if self._keeper and self._keeper_in_session:
                    self._keeper.send(message)

    def _take_view(self, view):
        host = self.host
        if host.view and view.term < host.view.term:
            self._end_session()
            return
        self._finder.hear(view.term, view.leader)
        if self._must_found:
            self._gossip.founding.ledger_started()
        host.view, self._term, self._leader = view, view.term, view.leader
        self._gossip.set_view(view)
        host.gossip.wake()
        if host.id in view.coordinators:
            self._retirement = None
        elif not self._retirement:
            self._retirement = view
            self.process.after(cluster.RETIRE_AFTER_S, self._retire, view)
        if not self.in_session:
            self.in_session, self._refused = True, False
            self._finder.succeeded()
            self._keeper_in_session = True
            self._resync()
            self._send_pulse()
        self.review_coordinator()
        self.relay.open(self._uplink.send, view.ready, self.world.now)

    def _retire(self, view):
        if view is self._retirement:
            self._retirement, own = None, self.host.coordinator and self._leadership
            if not (own and own.term > view.term):
                self.host.kill_coordinator()
                self.host.folder.remove()

    # The keeper

    def _reach_keeper(self):
        if not self.host.keeper:
            self.process.after(0.2, self._reach_keeper)
            return
        end = End(self.host, self.process, _from_keeper, self._from_keeper, self._keeper_gone)
        self._keeper = end.join(self.host.keeper.accept())
        if self._keeper_in_session:
            self._resync()

    def _resync(self):
        if self._keeper:
            self._inventories_due += 1
            self._keeper.send(Resync())

    def _keeper_gone(self, _):
        self._keeper, self._keeper_in_session, self._inventories_due = None, False, 0
        self._end_session()
        self._reach_keeper()

    def _from_keeper(self, _, message):
        if isinstance(message, Condition):
            self._unhealthy = message.trouble
            self._send_pulse()
            return
        self._inventories_due -= isinstance(message, Inventory)
        if self.in_session and self._keeper_in_session and not self._inventories_due:
            self._uplink.send(message)


def _as_peers(records):
    return [Peer(record.id, record.host, record.port + 1, record.state) for record in records]
