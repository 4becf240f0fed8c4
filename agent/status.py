"""What `covey status` and `covey nodes` show, worked out from what the agent knows. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..protocol.cluster import View
from .gossip.report import Member

_NAMED = 10  # nodes with the same kind of problem; the rest are counted


@dataclass(frozen=True, kw_only=True)
class Facts:
    cluster: str
    name: str
    node: str
    cluster_id: str | None = None
    members: Sequence[Member] = ()
    cloud_hash: str = ""
    common_knowledge: bool = False
    view: View | None = None  # the latest, which is current only if `connected`
    voter_names: Mapping[str, str] = field(default_factory=dict[str, str])  # as last known
    connected: bool = False
    etcd: bool = False
    refusal: str | None = None  # why this node is kept out
    link_trouble: str | None = None
    ledger_problem: str | None = None
    problems: Sequence[str] = ()  # already in words
    _by_id: dict[str, Member] = field(init=False, default_factory=dict[str, Member])

    def __post_init__(self) -> None:
        self._by_id.update((member.id, member) for member in self.members if member.id)

    def name_of(self, node: str) -> str:
        return self._by_id[node].name if node in self._by_id else self.voter_names.get(node, node)

    def is_up(self, node: str) -> bool:
        return node in self._by_id and self._by_id[node].liveness in ("alive", "suspect")

    def is_dead(self, node: str) -> bool:
        return node in self._by_id and self._by_id[node].state == "dead"

    @property
    def voters(self) -> Sequence[str]:
        return self.view.voters if self.view else ()

    @property
    def voters_away(self) -> list[str]:
        return [node for node in self.voters if not self.is_up(node)]

    @property
    def spare_voters(self) -> int:
        """How many more may go. Below 0, too many have."""
        needed = 1 if self.etcd else len(self.voters) // 2 + 1
        return len(self.voters) - len(self.voters_away) - needed if self.voters else 0

    @property
    def ledger_echo(self) -> str | None:
        """The ledger's complaint about voters that it cannot replace, if their deaths explain all of it."""
        dead = sum(map(self.is_dead, self.voters))
        start = f"the ledger has not reached {dead} of its {len(self.voters)} voters"
        said = self.view.problems if self.view and self.connected else ()
        return next((problem for problem in said if problem.startswith(start)), None)


def status(facts: Facts) -> dict[str, object]:
    view = facts.view
    working = facts.connected and view is not None
    found = problems(facts)
    return {
        "cluster": facts.cluster,
        "coordinator": facts.name_of(view.leader) if view and working else None,
        "voters": sorted(map(facts.name_of, view.voters)) if view else [],
        "health": "down" if not working else "degraded" if found else "ok",
        "problems": found,
        "cloud_hash": facts.cloud_hash,
        "common_knowledge": facts.common_knowledge,
        "node": facts.name,
        "cluster_id": facts.cluster_id,
        "term": view.term if view else None,
        "ready": bool(view and working and view.ready),
    }


def problems(facts: Facts) -> list[str]:
    found = [] if facts.connected else _no_leader(facts)
    found += facts.problems
    if facts.ledger_problem:
        found.append(facts.ledger_problem)
    if facts.view and facts.connected:
        found += facts.view.problems
        found += _voters(facts, facts.view)
        found += _capped(
            "set aside",
            (
                f"{facts.name_of(node)} is set aside: {reason}. It is tried again later, "
                f"or now with `covey resume {facts.name_of(node)}`"
                for node, reason in facts.view.set_aside
            ),
        )
    found += _members(facts)
    echo = facts.ledger_echo
    return [problem for problem in dict.fromkeys(found) if problem != echo]


def _no_leader(facts: Facts) -> list[str]:
    if facts.refusal:
        told = any(facts.refusal in problem for problem in facts.problems)
        return [] if told else [f"this node is refused: {facts.refusal}"]
    if not facts.cluster_id:
        return [] if facts.problems else ["this node has not joined a cluster yet"]
    voters, away = facts.voters, sorted(map(facts.name_of, facts.voters_away))
    if facts.spare_voters < 0 and facts.etcd:
        return [f"no coordinator: every candidate is away; start one of {', '.join(away)}"]
    if facts.spare_voters < 0:
        return [
            f"no coordinator: {len(voters) - len(away)} of {len(voters)} voters are in reach, which is no "
            f"majority. Start or reconnect {', '.join(away)}. Running tasks go on meanwhile. "
            "If those hosts are gone for good, see `coveyd recover --help`"
        ]
    if facts.ledger_problem:
        return ["no coordinator: the ledger does not work"]
    tried = f" (the last known one: {facts.link_trouble})" if facts.link_trouble else ""
    return [
        f"no coordinator: none has been elected, or this node cannot reach it{tried}. "
        "If this lasts, check that the voters' coordinator ports (the listen port + 1) are open"
    ]


def _voters(facts: Facts, view: View) -> list[str]:
    if not view.ready:
        return ["the cluster is being founded; submissions wait until the founders have become voters"]
    away = sorted(map(facts.name_of, facts.voters_away))
    if away and facts.spare_voters <= 0 and not all(map(facts.is_dead, facts.voters_away)):
        return [
            f"too few voters: without {', '.join(away)}, one more loss stops the cluster. "
            "Bring that back, or add a node that may vote"
        ]
    return []


def _dead(facts: Facts, member: Member) -> str:
    head = f"{member.name} is dead: it does not answer at {member.address}"
    forget = f"run `covey forget {member.name}`"
    risks = [
        *["no other node can take over"] * bool(member.id in facts.voters and facts.ledger_echo),
        *["one more loss stops the cluster"] * (member.id in facts.voters and facts.spare_voters <= 0),
    ]
    if risks:
        return (
            f"{head}. It is a voter: {', and '.join(risks)}. Start coveyd there or, "
            f"if it is gone for good, add a node that may vote and {forget}"
        )
    return f"{head}. Start coveyd there, or {forget} if it is gone for good"


def _members(facts: Facts) -> list[str]:
    workers = [member for member in facts.members if member.id and member.role == "worker"]
    told = facts.voters if facts.spare_voters < 0 and not facts.connected else ()  # by `_no_leader`
    return [
        *_capped(
            "dead", (_dead(facts, one) for one in workers if one.state == "dead" and one.id not in told)
        ),
        *_capped(
            "unhealthy",
            (
                f"{member.name} is unhealthy and gets no new tasks until this is fixed: {member.reason}"
                for member in workers
                if not member.healthy and member.state in ("alive", "suspect")
            ),
        ),
    ]


def _capped(kind: str, texts: Iterable[str]) -> list[str]:
    listed = list(texts)
    if len(listed) <= _NAMED:
        return listed
    return [*listed[:_NAMED], f"{len(listed) - _NAMED} more nodes are {kind}; see `covey nodes`"]


def nodes(
    members: Sequence[Member], heartbeats: Sequence[Mapping[str, object]], view: View | None, connected: bool
) -> list[dict[str, object]]:
    drained = set(view.drained if view else ())
    set_aside = dict(view.set_aside if view else ())
    return [
        {
            "name": member.name,
            "address": member.address,
            "state": member.state,
            "reason": member.reason or (f"set aside: {why}" if (why := set_aside.get(member.id)) else None),
            "role": member.role,
            "healthy": member.healthy and member.id not in set_aside,
            "drained": member.id in drained,
            "cpu_level": member.cpu_level,
            "jar_digest": member.jar_digest,
            "heartbeat": heartbeat,
            "id": member.id or None,
            "voter": bool(view and member.id in view.voters),
            "coordinator": bool(view and connected and member.id == view.leader),
        }
        for member, heartbeat in zip(members, heartbeats, strict=True)
    ]
