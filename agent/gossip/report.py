"""A node's view in the words that people read."""

from dataclasses import dataclass

from ...protocol.node import Liveness, Role
from ...protocol.units import format_duration
from .messages import Outsider, Record
from .node import Node
from .settings import format_address

SKEW_S = 2.0
_NAMED_MAX = 8


@dataclass(frozen=True, slots=True)
class Member:
    id: str  # empty for a host that is kept out
    name: str
    host: str
    port: int
    state: Liveness
    liveness: Liveness  # as `state`, but a member with a refused jar digest is alive or suspect
    reason: str | None
    role: Role
    healthy: bool
    jar_digest: str | None
    metrics_port: int | None = None
    cpu_level: str | None = None

    @property
    def address(self) -> str:
        return format_address((self.host, self.port))


def member(node: Node, record: Record) -> Member:
    refusal = own_refusal(node) if record.id == node.table.me.id else _refusal(node, record)
    silence = {"suspect": "it has stopped answering", "dead": "it does not answer", "left": "it was stopped"}
    return Member(
        id=record.id,
        name=record.name,
        host=record.host or "127.0.0.1",  # it listens on all addresses, and has met nobody yet
        port=record.port,
        state="refused" if refusal else record.state,
        liveness=record.state,
        reason=refusal or silence.get(record.state) or record.unhealthy,
        role=record.role,
        healthy=record.unhealthy is None,
        jar_digest=record.jar_digest,
        metrics_port=record.metrics_port,
        cpu_level=record.cpu_level,
    )


def members(node: Node) -> list[Member]:
    """Of several records with one name, those that are dead or gone show only if all are: then the latest."""
    table = node.table
    gone = sorted((table.records[each] for each in table.gone), key=lambda record: record.age)
    unclaimed = {record.name.casefold(): record for record in gone if table.holder(record.name) is None}
    rows = [
        member(node, record) for record in [*map(table.records.__getitem__, table.ring), *unclaimed.values()]
    ]
    rows += [
        Member("", _label(out), out.host, out.port, "refused", "refused", out.reason, "worker", False, None)
        for out in (_outsiders(node) if own_refusal(node) is None else ())
    ]
    return sorted(rows, key=lambda row: (row.name.casefold(), row.state == "refused"))


def own_refusal(node: Node) -> str | None:
    """Why this node is out, if it is."""
    if node.identity.refusal is not None:
        return node.identity.refusal
    if node.table.alone and (other := node.outsiders.sought()) is not None and node.leader.node is None:
        return f"it cannot join {format_address((other.host, other.port))}: {other.reason}"
    return _refusal(node, node.table.me)


def problems(node: Node) -> list[str]:
    refusal, table = own_refusal(node), node.table
    found = [f"this node is refused: {refusal}"] if refusal else []
    turned_away = refusal and table.alone and table.me.expect is None  # so a cluster did answer
    if node.cluster_id is None and node.identity.refusal is None and not turned_away:
        found.append(_awaited(node))
    refused = [
        f"{record.name} is refused: {reason}"
        for record in map(table.records.__getitem__, table.ring)
        if record.id != table.me.id and (reason := _refusal(node, record))
    ]
    sought = node.outsiders.sought() if refusal else None
    for outsider in _outsiders(node):
        if outsider != sought:
            address = format_address((outsider.host, outsider.port))
            who = f"{outsider.name} at {address}" if outsider.name else address
            refused.append(f"{who} is refused: {outsider.reason}")
    if len(refused) > _NAMED_MAX:
        refused[_NAMED_MAX:] = [f"{len(refused) - _NAMED_MAX} more hosts are refused; see 'covey nodes'"]
    return found + refused + _skew(node)


def _label(outsider: Outsider) -> str:
    return outsider.name or format_address((outsider.host, outsider.port))


def _outsiders(node: Node) -> list[Outsider]:
    """Anybody can send a bad datagram in a member's name. That member still answers, so it is not out."""
    if not (outsiders := node.outsiders.all()):
        return []
    inside = {record.address for record in node.table.records.values() if record.live}
    return [outsider for outsider in outsiders if (outsider.host, outsider.port) not in inside]


def _refusal(node: Node, record: Record) -> str | None:
    if not record.live or not node.jar_refused(record):
        return None
    accepted = " and ".join(digest[:12] for digest in node.digests)
    return (
        f"its jar digest is {record.jar_digest[:12]} and the cluster accepts {accepted}; install the same "
        f"covey and --jar files, or run 'covey jar allow {record.jar_digest}'"
    )


def _awaited(node: Node) -> str:
    table, founding, settings = node.table, node.founding, node.settings
    if table.me.expect is None:
        if table.alone:
            where = ", ".join(map(format_address, settings.join[:_NAMED_MAX]))
            return (
                f"no cluster has answered {f'at {where}' if where else 'yet'}; check --join and the "
                "firewall, or found one with --expect"
            )
        return "no cluster is founded yet; that takes --expect N on N hosts that may vote"
    candidates, quorum = founding.candidates(), founding.quorum()
    if len(candidates) >= quorum:
        return f"founding the cluster: waiting for the {len(table.ring)} nodes to agree"
    ids = {record.id for record in candidates}
    others = [table.records[each] for each in table.ring if each not in ids][:_NAMED_MAX]
    text = (
        f"waiting for {quorum} nodes to found the cluster; {len(candidates)} so far "
        f"({', '.join(sorted(record.name for record in candidates)[:_NAMED_MAX])})"
    )
    for other in others:
        if other.expect is not None:
            text += (
                f"; {other.name} does not count, as its jar digest is {other.jar_digest[:12]} and this "
                f"node's is {table.me.jar_digest[:12]}"
            )
        elif other.role == "worker":
            text += f"; {other.name} does not count, as it has no --expect or may not vote"
    return text


def _skew(node: Node) -> list[str]:
    table = node.table
    skews = {
        each: skew for each, skew in node.skews.items() if each in table.records and each not in table.gone
    }
    skewed = sorted((table.records[each].name, skew) for each, skew in skews.items() if abs(skew) > SKEW_S)
    if len(skewed) > 1 and len(skewed) == len(skews):
        gap = format_duration(round(min(abs(skew) for _, skew in skewed)))
        return [f"the clock of {table.me.name} differs from all others by {gap} or more; run NTP on it"]
    return [
        f"the clock of {name} is {format_duration(round(abs(skew)))} "
        f"{'ahead of' if skew > 0 else 'behind'} that of {table.me.name}; run NTP on both"
        for name, skew in skewed[:_NAMED_MAX]
    ]
