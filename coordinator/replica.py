"""One voter's copy of the job table, and its leader while it has the lead. No I/O but reading the history.

The leader applies commands before they are committed, and holds back every message until they are. So a
deposed leader's table may be ahead of the ledger, and is then loaded afresh from the last checkpoint.
"""

from collections import deque
from dataclasses import dataclass, field

from ..protocol import grants
from ..protocol.launch import Figures, Founding, Leadership, Peer
from .figures import Meters
from .jobs import cells, checkpoint, describe
from .jobs.checkpoint import Checkpoint
from .jobs.history import History
from .jobs.table import Table
from .leader import Leader
from .ledger.interface import Standing
from .turn import Effect, Turn
from .vault import Vault

CHECKPOINT_S = 1.0
_CHECKPOINT_JOBS = 2000
_CHECKPOINT_GRANTS = 50_000
_CHECKPOINT_NODES = 2000  # for each second between two, since a checkpoint holds every node of an array
_CHECKPOINT_BYTES = 16 << 20
_IDLE_ENTRIES = 1000  # of fences, which change nothing, before they earn a checkpoint
_FENCE_BYTES = 16
_SPARE_PEERS = 256
_PREPARING_STEPS = 500  # a turn; a long one would cost a new leader its majority
# The interpreter's collections pause for longer in a large table, and a new leader must let every node in.
_PATIENCE_S_A_RECORD = 5e-6
_PATIENCE_S_A_NODE = 2e-4
_CENSUS_S = 0.05  # between two counts, for each thousand jobs and grants that they go through


@dataclass(slots=True)
class _Proposal:
    at: float
    effects: list[Effect]
    checkpoint: Checkpoint | None = None


@dataclass(slots=True)
class Work:
    """What the shell has to do, in this order."""

    entry: bytes | None = None  # append it to the ledger
    effects: list[Effect] = field(default_factory=list[Effect])
    checkpoint: Checkpoint | None = None  # save it, then call `saved`
    candidates: tuple[str, ...] | None = None
    retired: list[str] = field(default_factory=list[str])


class Replica:
    def __init__(
        self, vault: Vault, founding: Founding | None, saved_index: int, *, steps: int = _PREPARING_STEPS
    ) -> None:
        self._vault, self._founding, self._steps = vault, founding, steps
        self.meters = Meters()
        self.peers: dict[str, Peer] = {}
        self._peers_max = _SPARE_PEERS
        self.standing = Standing()
        self.leader: Leader | None = None
        self.table: Table | None = None  # None: load it, and call `loaded`
        self.saved_index = self.index = saved_index
        self._history: History | None = None
        self._tail: deque[tuple[int, bytes]] = deque()  # committed since the checkpoint
        self._tail_bytes = 0
        self._term: int | None = None
        self._preparing: Leader | None = None
        self._founded = False  # as far as the leader knows it to be committed
        self._census: tuple[dict[str, int], float | None] = {}, None
        self._census_due = 0.0
        self._proposals: deque[_Proposal] = deque()
        self._work = Work()
        self._candidates: tuple[str, ...] | None = None
        self._saving: Checkpoint | None = None
        self._cut_at = float("-inf")
        self.checkpoint_wanted = False

    @property
    def patience(self) -> float:
        if (table := self.table) is None:
            return 0.0
        records = len(table.jobs) + len(table.retired) + len(table.grants)
        return records * _PATIENCE_S_A_RECORD + len(table.nodes) * _PATIENCE_S_A_NODE

    def loaded(self, table: Table, index: int, history: History) -> None:
        self._trim(index)
        for _, entry in self._tail:
            table.replay(entry)
        self.table, self._history, self.index = table, history, max(self.index, index)

    def replaced(self, index: int) -> None:
        """The stored state is now another, as of that index."""
        self._tail.clear()
        self.table, self._saving, self._work.checkpoint = None, None, None
        self.saved_index, self.index, self._tail_bytes = index, index, 0

    def commit(self, index: int, entry: bytes, now: float) -> None:
        self.index = index
        self._tail.append((index, entry))
        self._tail_bytes += len(entry)
        if self.leader:
            proposal, self._founded = self._proposals.popleft(), True
            self._work.effects += proposal.effects
            if granted := [type(message) for _, message in proposal.effects].count(grants.Grant):
                self.meters.dispatch_latency.observe(now - proposal.at, granted)
            if proposal.checkpoint:
                proposal.checkpoint.index, self._work.checkpoint = index, proposal.checkpoint
        elif self.table:
            self.table.replay(entry)

    def lead(self, term: int) -> None:
        self._term = term

    def depose(self) -> None:
        """Every session ends with this, and whatever was held back for it is dropped."""
        if self.leader and (self._proposals or self.leader.turn.take()[0]):
            self.table, self._saving, self._work.checkpoint = None, None, None
        self.leader = self._preparing = self._term = self._candidates = None
        self._proposals.clear()

    def observe(self, standing: Standing) -> None:
        before, self.standing = self.standing, standing
        if standing.leader and (standing.term, standing.leader) != (before.term, before.leader):
            self.meters.elections += 1
        if self.leader:
            self.leader.observe(standing)

    def set_peers(self, peers: list[Peer]) -> None:
        self.peers.update((peer.id, peer) for peer in peers)
        if leader := self.leader or self._preparing:
            leader.peers_changed([peer.id for peer in peers])
        if self.table and len(self.peers) > self._peers_max:
            # Gossip never says that it has forgotten a member.
            for id in self.peers.keys() - self.table.nodes.keys():
                if self.peers[id].state in ("dead", "left"):
                    del self.peers[id]
            self._peers_max = len(self.peers) + _SPARE_PEERS

    def leadership(self, node: str) -> Leadership:
        """For the agent of this node, which stops passing on `Founding` once it has heard of a leader."""
        standing = self.standing
        pending = standing.leader == node and not (self.leader and self._founded)
        return Leadership(standing.term, None if pending else standing.leader)

    def tick(self, now: float, wall: float) -> Leader | None:
        """Call before anything that may reach the leader."""
        if self.leader:
            self.leader.turn.now, self.leader.turn.wall = now, wall
        elif self._term is not None and self.table and self._history and not self._preparing:
            turn, self._founded = Turn(self.table, self._term, now, wall), self.table.summary.cluster.founded
            self._preparing = Leader(
                turn, self._history, self._vault, self.meters, self.peers, self._founding
            )
            self._prepare(self._preparing, now, wall)
        return self.leader

    def _prepare(self, leader: Leader, now: float, wall: float) -> None:
        leader.turn.now, leader.turn.wall = now, wall
        if leader.prepare(self._steps):
            self.leader, self._preparing, self._census_due = leader, None, now
            if self.standing.term == self._term:
                leader.observe(self.standing)

    def take_effects(self) -> list[Effect]:
        effects, self._work.effects = self._work.effects, []
        return effects

    def finish(self, now: float, wall: float) -> Work:
        """End a turn of the event loop."""
        work = self._work
        if self._preparing:
            self._prepare(self._preparing, now, wall)
        if leader := self.tick(now, wall):
            work.entry, effects = leader.finish()
            if work.entry is not None:
                self._proposals.append(_Proposal(now, effects))
            else:
                (self._proposals[-1].effects if self._proposals else work.effects).extend(effects)
            work.effects += leader.turn.immediate
            work.retired, leader.turn.immediate, leader.absences.retired = leader.absences.retired, [], []
            if leader.roster.candidates != self._candidates:
                work.candidates = self._candidates = leader.roster.candidates
        due = self._checkpoint_due()
        if self.table and due is not None and due <= now:
            self._saving, self._cut_at, self.checkpoint_wanted = checkpoint.cut(self.table), now, False
            if self._proposals:
                self._proposals[-1].checkpoint = self._saving
            else:
                self._saving.index, work.checkpoint = self.index, self._saving
        self._work = Work()
        return work

    def _checkpoint_due(self) -> float | None:
        if self._saving or not self.table or not self._tail:
            return None
        if (
            self.checkpoint_wanted
            or len(self.table.unsaved.jobs) >= _CHECKPOINT_JOBS
            or len(self.table.unsaved.grants) >= _CHECKPOINT_GRANTS
            or self._tail_bytes > _CHECKPOINT_BYTES
        ):
            return self._cut_at
        only_fences = self._tail_bytes <= len(self._tail) * _FENCE_BYTES and not self.table.unsaved.jobs
        if only_fences and len(self._tail) < _IDLE_ENTRIES:
            return None
        return self._cut_at + CHECKPOINT_S * max(len(self.table.nodes) / _CHECKPOINT_NODES, 1)

    def is_saving(self, checkpoint: Checkpoint) -> bool:
        """False once the table that it was cut from has been dropped."""
        return checkpoint is self._saving

    def saved(self, saved: Checkpoint) -> None:
        self._trim(saved.index)
        if self.table and saved is self._saving:
            self._saving = None
            checkpoint.release(self.table, saved)

    def _trim(self, index: int) -> None:
        self.saved_index = index
        while self._tail and self._tail[0][0] <= index:
            self._tail_bytes -= len(self._tail.popleft()[1])

    def deadline(self) -> float | None:
        if self._preparing:
            return self._preparing.turn.now
        times = self.leader.deadline() if self.leader else None, self._checkpoint_due()
        return min((at for at in times if at is not None), default=None)

    def _take_census(self, turn: Turn) -> tuple[dict[str, int], float | None]:
        """Tasks by state, and since when the oldest job waits. A large table is counted less often."""
        if turn.now >= self._census_due:
            table = turn.table
            self._census_due = turn.now + (len(table.jobs) + len(table.grants)) // 1000 * _CENSUS_S
            waiting = (job.progress for job in table.jobs.values())
            oldest = next((p.submitted for p in waiting if p.tally[cells.QUEUED] and not p.waiting_for), None)
            self._census = describe.count_all_states(table), oldest
        return self._census

    def figures(self, problem: str | None) -> Figures:
        meters, table = self.meters, self.table if self.leader else None
        tasks, oldest = self._take_census(self.leader.turn) if self.leader else ({}, None)
        return Figures(
            meters.elections,
            self.index,
            meters.ledger_sync.histogram(),
            problem or self.standing.problem,
            bool(problem) or self.standing.disk_failed,
            tasks,
            len(table.jobs) if table else 0,
            oldest,
            dict(meters.outcomes),
            meters.queue_wait.histogram(),
            meters.dispatch_latency.histogram(),
        )
