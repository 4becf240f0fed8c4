"""One term of leadership: agents' messages and the time go in, ledger entries and messages come out."""

from ..protocol import cluster, grants
from ..protocol.launch import Founding, Peer
from .absence import Absences
from .dispatch import Dispatcher
from .figures import Meters
from .jobs.history import History
from .jobs.table import Table
from .ledger.interface import Standing
from .placement.scheduler import Scheduler
from .requests.desk import Desk
from .roster import Roster
from .tracking import Tracker
from .turn import Effect, Session, Turn
from .vault import Vault

_GATHER_S = 0.25  # how long a new leader lets the nodes report before it chooses among them
_PLACEMENTS_A_TURN = 256
# Nodes that are let in late count as lost, so while any arrive their handshakes get most of the time.
_PLACEMENTS_WHILE_GREETING = 16
_GREETING_S = 0.25


class Leader:
    def __init__(
        self,
        turn: Turn,
        history: History,
        vault: Vault,
        meters: Meters,
        peers: dict[str, Peer],
        founding: Founding | None,
    ) -> None:
        self.turn = turn
        self._table: Table = turn.table
        self._scheduler = scheduler = Scheduler()
        self.roster = roster = Roster(turn, scheduler, peers)
        self._dispatcher = Dispatcher(turn, scheduler, roster, vault, meters)
        self._tracker = Tracker(turn, scheduler, roster, self._dispatcher, meters)
        self.absences = Absences(turn, roster, self._tracker, self._dispatcher)
        self.desk = Desk(
            turn, history, vault, scheduler, roster, self._dispatcher, self._tracker, self.absences
        )
        self._founding = founding or Founding(1, allow_watchdog=False)
        self._awaited: set[str] = set()
        self._greeted_at = float("-inf")
        self._unlisted = list(self._table.nodes)[::-1]
        self._unbooked = list(self._table.grants.values())[::-1]

    def prepare(self, steps: int) -> bool:
        """Tell the scheduler of some nodes and grants. Until this gives True, call only `peers_changed`."""
        for _ in range(steps):
            if self._unlisted:
                self.roster.refresh(self._unlisted.pop())
            elif self._unbooked:
                self._dispatcher.book(self._unbooked.pop())
            else:
                self._open()
                return True
        return False

    def _open(self) -> None:
        roster, founding = self.roster, self._founding
        alive = [id for id, peer in roster.peers.items() if peer.state == "alive"]
        self._awaited.update(id for id in alive if id in self._table.nodes)
        self.turn.after(_GATHER_S, self._awaited.clear)
        self.peers_changed([id for id in alive if id not in self._table.nodes])
        if not roster.cluster.founded:
            roster.amend(founded=True, expect=founding.expect, allow_watchdog=founding.allow_watchdog)

    def observe(self, standing: Standing) -> None:
        before, self.roster.standing, self.roster.stale = self.roster.standing, standing, True
        nodes = self._table.nodes
        self.absences.retired += [id for id in standing.voters if id in self.roster.cluster.forgotten]
        if before.leader is None and standing.leader in nodes:
            name = nodes[standing.leader].info.name
            self.turn.note("elected", f"{name} became the coordinator", name)
        if before.leader is not None and before.voters != standing.voters:
            names = sorted(nodes[id].info.name if id in nodes else id[:6] for id in standing.voters)
            self.turn.note("voters", f"the voters are {', '.join(names)}")

    def peers_changed(self, nodes: list[str]) -> None:
        for node in nodes:
            self.roster.refresh(node)
            if self.roster.gossip_state(node) != "alive":
                self._awaited.discard(node)
            elif node not in self._table.nodes:
                self.desk.expect(node)

    def close(self, session: Session) -> None:
        self.absences.close(session)
        self.desk.waits.drop(session)

    def receive(self, session: Session, message: cluster.ToLeader) -> None:
        if session.closed:
            return
        session.heard = self.turn.now
        if session.boot is None:
            if isinstance(message, cluster.Hello) and message.node.id == session.node:
                self._hello(session, message)
            return
        match message:
            case grants.Report() if session.synced:
                self._tracker.report(session, message)
            case cluster.Ask():
                self.desk.ask(session, message)
            case cluster.Pulse():
                self._pulse(session, message)
            case grants.Renew() if session.synced:
                self._tracker.send_stops()
                self.turn.fence()
                self.turn.send(session, grants.Renewed(message.sent))
            case grants.Inventory():
                self._tracker.inventory(session, message)
                self._arrived(session)
            case cluster.Abandon():
                self.desk.waits.abandon(session, message.id)
            case _:
                pass

    def _hello(self, session: Session, hello: cluster.Hello) -> None:
        if hello.term > self.turn.term:
            self._turn_away(session, cluster.Redirect(hello.term, None))
        elif reason := self.roster.objection(hello):
            self._turn_away(session, cluster.Refusal(reason))
        else:
            if earlier := self.roster.sessions.get(session.node):
                self.close(earlier)
            self.roster.admit(session, hello)
            self.absences.greeted(session.node)
            self._greeted_at = self.turn.now
            if session.synced:
                self._arrived(session)

    def _turn_away(self, session: Session, message: cluster.FromLeader) -> None:
        self.turn.immediate.append((session, message))
        self.desk.arrived(session.node)
        self.close(session)

    def _arrived(self, session: Session) -> None:
        self.absences.present(session.node)
        self._awaited.discard(session.node)
        self.desk.arrived(session.node)

    def _pulse(self, session: Session, pulse: cluster.Pulse) -> None:
        self.turn.immediate.append((session, cluster.Echo(self.turn.wall)))
        self.roster.take_pulse(session, pulse)
        if pulse.leaving and self._table.nodes[session.node].info.role == "watchdog":
            self.absences.shut_down(session.node)

    def finish(self) -> tuple[bytes | None, list[Effect]]:
        """End the turn: act on everything received in it. See `Turn.take`."""
        self.turn.run_timers()
        self.roster.publish()
        self.desk.resume()
        self._dispatcher.paused = bool(self._awaited) or self.roster.view is None
        self._tracker.send_stops()
        greeting = self.turn.now < self._greeted_at + _GREETING_S
        most = _PLACEMENTS_WHILE_GREETING if greeting else _PLACEMENTS_A_TURN
        self.desk.waits.wake(self._dispatcher.place(most))
        self.roster.publish()
        return self.turn.take()

    def deadline(self) -> float | None:
        if self._dispatcher.busy or self._table.to_stop:
            return self.turn.now
        placement = None if self._dispatcher.paused else self._scheduler.deadline()
        return min((at for at in (self.turn.deadline(), placement) if at is not None), default=None)
