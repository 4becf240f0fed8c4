"""Who should vote: the leader's policy, one step at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from .records import Voter, Voters

REPLACE_AFTER_S = 10.0
_FAILURES_REMEMBERED = 64


@dataclass(frozen=True, slots=True)
class Health:
    """A voter or a learner as the leader sees it."""

    identity: int | None = None  # None until it has answered
    level: bool = False  # it answers, and has caught up
    stuck: bool = False  # it has made no progress for `REPLACE_AFTER_S`


_UNKNOWN = Health()


def wanted(nodes: int) -> int:
    return 5 if nodes >= 7 else 3 if nodes >= 3 else 1


class Policy:
    """Lives as long as one leadership."""

    def __init__(self, leader: str, needs_majority: bool = True) -> None:
        self.learners: tuple[str, ...] = ()
        self.problem: str | None = None
        self._leader = leader
        self._needs_majority = needs_majority  # with etcd, voters are only candidates for leader
        self._candidates: dict[str, None] = {}
        self._retired: set[str] = set()
        self._failed: list[str] = []  # learners that got stuck, oldest first; they are tried last

    def set_candidates(self, nodes: Sequence[str]) -> None:
        self._candidates = dict.fromkeys(nodes)

    def retire(self, node: str) -> None:
        if node != self._leader:
            self._retired.add(node)
            self._candidates.pop(node, None)
            self.learners = tuple(learner for learner in self.learners if learner != node)

    def step(self, voters: Voters, health: Mapping[str, Health]) -> Voters:
        """The voters with at most one added or removed. It updates `learners` and `problem` too."""
        self._retired.intersection_update(voter.node for voter in voters)
        stuck = [voter for voter in voters if health[voter.node].stuck]
        live_nodes = len(self._candidates) + sum(
            voter.node not in self._candidates and health[voter.node].level for voter in voters
        )
        # An even number is a set that lacks one, and is never rounded down.
        vacancies = max(wanted(live_nodes), len(voters) | 1) - len(voters)
        self._recruit(vacancies + len(stuck), voters, health)
        self.problem = None
        if stuck and not self.learners:
            self.problem = (
                f"the ledger has not reached {len(stuck)} of its {len(voters)} voters for "
                f"{REPLACE_AFTER_S:.0f} s, and no other node can take over; bring it back or add a node"
            )

        ready = [
            Voter(node, state.identity)
            for node in self.learners
            if (state := health.get(node, _UNKNOWN)).level and state.identity is not None
        ]
        # A seat is emptied before it is filled, so that the newcomer is never needed for a majority.
        for voter in voters:
            if voter.node in self._retired and (rest := self._without(voters, voter, health)):
                return rest
        if ready and len(voters) % 2 == 0:
            return self._promote(voters, ready[0])
        for voter in voters:
            state = health[voter.node]
            reborn = state.level and state.identity != voter.identity
            if (reborn or (state.stuck and ready)) and (rest := self._without(voters, voter, health)):
                if reborn:
                    self.learners = (voter.node, *self.learners)
                return rest
        if vacancies and len(ready) >= 2:
            return self._promote(voters, ready[0])
        return voters

    def _without(self, voters: Voters, leaver: Voter, health: Mapping[str, Health]) -> Voters | None:
        """The others, if they could commit the change."""
        rest = tuple(voter for voter in voters if voter != leaver)
        level = sum(health[v.node].level and health[v.node].identity == v.identity for v in rest)
        return rest if 2 * level > len(rest) or not self._needs_majority else None

    def _promote(self, voters: Voters, learner: Voter) -> Voters:
        self.learners = tuple(node for node in self.learners if node != learner.node)
        return (*voters, learner)

    def _recruit(self, count: int, voters: Voters, health: Mapping[str, Health]) -> None:
        kept: list[str] = []
        for node in self.learners:
            state = health.get(node, _UNKNOWN)
            if state.stuck:
                self._failed = [*(n for n in self._failed if n != node), node][-_FAILURES_REMEMBERED:]
            elif state.level or node in self._candidates:
                kept.append(node)
        taken = {*kept, *(voter.node for voter in voters)}
        others = chain(
            (node for node in self._candidates if node not in self._failed),
            (node for node in self._failed if node in self._candidates),
        )
        self.learners = tuple(islice(chain(kept, (node for node in others if node not in taken)), count))
