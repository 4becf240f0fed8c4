"""What the leader does as time passes without word from a node."""

from msgspec.structs import replace

from ..protocol.cluster import SESSION_TIMEOUT_S
from .dispatch import Dispatcher
from .jobs import commands
from .jobs.records import Node
from .roster import Roster
from .tracking import Tracker
from .turn import Session, Turn

SWEEP_S = 0.5
LEASE_MARGIN_S = 1.0  # for a kill to take effect
CLOCK_DRIFT = 1.001
WATCHDOG_S = 10.0
FORGET_AFTER_S = 24 * 3600.0
ABSENT_NODES_MAX = 256  # beyond the number of those present
_AWAY_AFTER_S = 3.0
_OWN_STALL_S = 2.0
_NODES_A_TURN = 100


class Absences:
    def __init__(self, turn: Turn, roster: Roster, tracker: Tracker, dispatcher: Dispatcher) -> None:
        self._turn, self._table = turn, turn.table
        self._roster, self._tracker, self._dispatcher = roster, tracker, dispatcher
        # An earlier leader may have answered any node up to this election.
        self._silent_since = dict.fromkeys(self._table.nodes, turn.now)
        self._dead_since: dict[str, float] = {}
        self._drains = {id: None for id, node in self._table.nodes.items() if node.drain_deadline is not None}
        self._swept = turn.now
        self._unswept: list[str] = []
        self.retired: list[str] = []  # for the ledger
        turn.after(SWEEP_S, self._sweep)

    def present(self, node: str) -> None:
        self._silent_since.pop(node, None)
        self._dead_since.pop(node, None)

    def close(self, session: Session) -> None:
        if session.closed:
            return
        session.closed = True
        self._turn.immediate.append((session, None))
        if self._roster.sessions.get(session.node) is session:
            self._roster.dismiss(session.node)
            self._silent_since.setdefault(session.node, session.heard)
            self._tracker.disband_gangs(session.node)

    def greeted(self, node: str) -> None:
        """A node counts as silent until its keeper has spoken too."""
        self._silent_since.setdefault(node, self._turn.now)

    def drain(self, node: Node, seconds: float | None) -> None:
        deadline = None if seconds is None else self._turn.wall + seconds
        self._roster.store(replace(node, drained=True, drain_deadline=deadline))
        self._tracker.disband_gangs(node.info.id)
        self._tracker.recall(node.info.id)
        self._drains[node.info.id] = None
        self._enforce_drains()

    def forget(self, node: str) -> None:
        name = self._roster.name(node)
        for grant in self._tracker.grants_on(node):
            self._tracker.write_off(grant, f"{name} was forgotten")
        self._turn.note("forgotten", f"{name} was forgotten", name)
        self.present(node)
        self._roster.drop(node)
        self._dispatcher.node_dropped(node)
        self.retired.append(node)

    def shut_down(self, watchdog: str) -> None:
        if self._roster.cluster.shutdown:
            return
        reason = f"the watchdog client {self._roster.name(watchdog)} has gone"
        self._turn.note("shutdown", f"the cluster shuts down: {reason}")
        for id in list(self._table.jobs):
            if job := self._table.jobs.get(id):
                self._turn.do(commands.Steer(id, "cancel", 0, job.progress.tasks.size, reason))
        self._roster.amend(shutdown=True)

    def _sweep(self) -> None:
        now = self._turn.now
        if (stall := now - self._swept) > _OWN_STALL_S:
            # This process was the silent one, and the others' messages are still unread.
            for session in self._roster.sessions.values():
                session.heard = min(session.heard + stall, now)
            for since in self._silent_since, self._dead_since:
                since.update({node: min(at + stall, now) for node, at in since.items()})
        self._swept = now
        if not self._unswept:
            self._unswept = [
                id for id, s in self._roster.sessions.items() if now - s.heard > SESSION_TIMEOUT_S
            ]
            self._unswept += self._silent_since
        for _ in range(min(len(self._unswept), _NODES_A_TURN)):
            node = self._unswept.pop()
            if (session := self._roster.sessions.get(node)) and now - session.heard > SESSION_TIMEOUT_S:
                self.close(session)
            if (since := self._silent_since.get(node)) is not None:
                self._judge(self._table.nodes[node], now - since)
        if not self._unswept:
            self._enforce_drains()
            self._forget_the_long_gone()
        self._turn.after(0 if self._unswept else SWEEP_S, self._sweep)

    def _judge(self, node: Node, silence: float) -> None:
        id, name = node.info.id, node.info.name
        if silence > _AWAY_AFTER_S:
            self._tracker.disband_gangs(id)
        for grant in self._tracker.grants_on(id):
            if not grant.lost and silence > grant.lost_after * CLOCK_DRIFT + LEASE_MARGIN_S:
                self._turn.do(commands.Lose(grant.id))
        if id in self._roster.sessions:
            return
        state = self._roster.gossip_state(id)
        if node.away_since is None and (state in ("dead", "left") or silence > _AWAY_AFTER_S):
            self._roster.store(replace(node, away_since=self._turn.wall))
            self._turn.note(
                *(("left", f"{name} left") if state == "left" else ("silent", f"{name} fell silent")), name
            )
        if node.info.role == "watchdog" and not node.replaced:
            if state in ("alive", "suspect"):
                self._dead_since.pop(id, None)
            elif (
                state == "left"
                or self._turn.now - self._dead_since.setdefault(id, self._turn.now) >= WATCHDOG_S
            ):
                self.shut_down(id)

    def _enforce_drains(self) -> None:
        for id in list(self._drains):
            node = self._table.nodes.get(id)
            if node is None or node.drain_deadline is None:
                del self._drains[id]
            elif node.drain_deadline <= self._turn.wall:
                del self._drains[id]
                for grant in self._tracker.grants_on(id):
                    self._turn.do(commands.Evict(grant.id, f"{node.info.name} was drained"))

    def _forget_the_long_gone(self) -> None:
        nodes, roster = self._table.nodes, self._roster
        gone = sorted(
            (since, id)
            for id in self._silent_since
            if (since := nodes[id].away_since) is not None
            and not (self._table.grants_on.get(id) or nodes[id].drained or id in roster.standing.voters)
        )
        surplus = len(gone) - ABSENT_NODES_MAX - len(roster.sessions)
        for rank, (since, id) in enumerate(gone[:64]):
            if rank < surplus or nodes[id].replaced or self._turn.wall - since > FORGET_AFTER_S:
                self.forget(id)
