"""How candidates agree on one cluster id: single-decree Paxos, with `--expect` as the quorum.

`--expect` exceeds half of the candidates, so any two quorums share one, and at most one id is ever chosen.
The node that made the chosen id up starts the ledger. It need not be the one that saw it chosen.
"""

import math
import random
from collections.abc import Callable

from msgspec.structs import replace

from .messages import Proposal, Record, Request, Vote
from .settings import NO_BALLOT, Address, Remembered, Settings
from .table import Table

_TURN_S = 1.0  # the lowest id proposes at once, and each further one this much later
_TURN_S_PER_CANDIDATE = 0.1  # if that is more: a ballot takes two calls to each
_PATIENCE_TURNS_MAX = 16.0


class Founding:
    def __init__(
        self,
        settings: Settings,
        remembered: Remembered,
        table: Table,
        rng: random.Random,
        joined: Callable[[], None],
    ) -> None:
        self._joined = joined
        self.remembered = remembered
        self.calls: list[tuple[Address, Request]] = []
        self._cluster = settings.cluster
        self._table = table
        self._rng = rng
        self._due = math.inf
        self._patience = 0.5  # in turns
        self._rival_heard = False
        self._round = 0
        self._proposal: Proposal | None = None
        self._votes: dict[str, Vote] = {}

    def candidates(self) -> list[Record]:
        """Those that this node would found a cluster with, in the order of their ids."""
        me = self._table.me
        return [
            record
            for record in map(self._table.records.__getitem__, self._table.ring)
            if record.expect is not None
            and (record.jar_digest == me.jar_digest or record.skip_jar_check or me.skip_jar_check)
        ]

    def quorum(self) -> int:
        """Where hosts were given different numbers, the highest is the safe one."""
        return max((record.expect or 0 for record in self.candidates()), default=0)

    def deadline(self) -> float:
        return self._due

    def tick(self, ready: bool, now: float) -> None:
        """`ready`: this node is settled, and the members have common knowledge."""
        me = self._table.me
        if self.remembered.cluster_id is not None or me.expect is None or not ready:
            self._due = math.inf
            return
        candidates = [record.id for record in self.candidates()]
        if len(candidates) < self.quorum():
            self._due = math.inf
            return
        place, turn = candidates.index(me.id), max(_TURN_S, len(candidates) * _TURN_S_PER_CANDIDATE)
        if self._rival_heard:  # Its ballot is under way, and a higher one would undo it.
            self._rival_heard = False
            self._due = now + turn * (place + 2 * max(self._patience, 1))
        elif self._due == math.inf:
            self._due = now + turn * place
        if self._due <= now:
            # A ballot may take longer than a turn, and the next one would cut it short.
            self._patience = min(self._patience * 2, _PATIENCE_TURNS_MAX)
            self._due = now + turn * (place + self._patience * (1 + self._rng.random()))
            self._round = max(self._round, self.remembered.promised[0]) + 1
            self._propose(Proposal(self._cluster, (self._round, me.id)))

    def _propose(self, proposal: Proposal) -> None:
        self._proposal, self._votes = proposal, {}
        self.calls += [(peer.address, proposal) for peer in self.candidates() if peer.id != self._table.me.id]
        self.count(self.vote(proposal, settled=True))

    def vote(self, proposal: Proposal, settled: bool) -> Vote:
        state = self.remembered
        granted = (
            settled
            and self._table.me.expect is not None
            and state.cluster_id is None
            and proposal.cluster.casefold() == self._cluster.casefold()
            and proposal.ballot >= state.promised
        )
        if granted:
            self._rival_heard |= proposal.ballot[1] != self._table.me.id
            state = replace(state, promised=proposal.ballot)
            if proposal.cluster_id is not None:
                state = replace(state, accepted_ballot=proposal.ballot, accepted=proposal.cluster_id)
            self.remembered = state
        return Vote(
            self._table.me.id, proposal, granted, state.promised, state.accepted_ballot, state.accepted
        )

    def count(self, vote: Vote) -> None:
        self._round = max(self._round, vote.promised[0])
        if vote.proposal != self._proposal or not vote.granted or self.remembered.cluster_id is not None:
            return
        self._votes[vote.node] = vote
        if len(self._votes) < self.quorum():
            return
        if vote.proposal.cluster_id is not None:
            self.adopt(vote.proposal.cluster_id)
            return
        cluster_id = max(self._votes.values(), key=lambda each: each.accepted_ballot).accepted
        if cluster_id is None:
            cluster_id = self.remembered.proposed or f"{self._rng.getrandbits(128):032x}"
            self.remembered = replace(self.remembered, proposed=cluster_id)
        self._propose(replace(vote.proposal, cluster_id=cluster_id))

    def adopt(self, cluster_id: str) -> None:
        """From now on this node belongs to that cluster, and never founds another."""
        proposed = cluster_id if self.remembered.proposed == cluster_id else None
        self.remembered = Remembered(cluster_id, self.remembered.peers, proposed, NO_BALLOT)
        self._proposal = None
        self._joined()

    def ledger_started(self) -> None:
        if self.remembered.cluster_id is not None:
            self.remembered = replace(self.remembered, proposed=None)
