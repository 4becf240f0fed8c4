"""The leader's picture of the nodes: who is connected, admitted and fit for work."""

import difflib
from collections import Counter
from itertools import chain, islice

from msgspec.structs import replace

from ..protocol.cluster import CROWD_NODES, Hello, Pulse, View
from ..protocol.errors import NotFoundError
from ..protocol.launch import Peer
from ..protocol.node import NodeInfo
from .health import Verdict
from .jobs import commands
from .jobs.records import Cluster, Node
from .ledger.interface import Standing
from .ledger.voters import wanted as voters_wanted
from .placement.scheduler import Host, Scheduler
from .turn import Session, Turn

_CANDIDATES = 16
_FORGOTTEN_SHOWN = 32
_GOSSIP_DOWN = {"suspect": "is not answering", "dead": "is dead", "left": "has left"}


class Roster:
    def __init__(self, turn: Turn, scheduler: Scheduler, peers: dict[str, Peer]) -> None:
        self._turn, self._table, self._scheduler = turn, turn.table, scheduler
        self.peers = peers
        self.standing = Standing()
        self.sessions: dict[str, Session] = {}
        self.set_aside: dict[str, str] = {}
        self.by_name = {node.info.name.casefold(): id for id, node in self._table.nodes.items()}
        self.view: View | None = None
        self.candidates: tuple[str, ...] = ()
        self.stale = True  # the view, the candidates or the cluster's record may have changed
        self._hosts: dict[str, Host] = {}
        self._eligible: dict[str, None] = {}  # those with a session that were started to vote, if asked
        self._drained = {id: None for id, node in self._table.nodes.items() if node.drained}

    @property
    def cluster(self) -> Cluster:
        return self._table.summary.cluster

    def name(self, node: str) -> str:
        return self._table.nodes[node].info.name

    def find(self, name: str) -> Node:
        if (node := self.by_name.get(name.casefold())) is None:
            near = difflib.get_close_matches(name.casefold(), self.by_name, 1)
            hint = f"did you mean {self.name(self.by_name[near[0]])}?" if near else "`covey nodes` lists them"
            raise NotFoundError(f"no node is named {name!r}; {hint}")
        return self._table.nodes[node]

    def objection(self, hello: Hello) -> str | None:
        """Why this agent may not have a session."""
        info = hello.node
        if (sitting := self.sessions.get(info.id)) and sitting.boot != hello.boot:
            return (
                f"another running node, {self.name(info.id)}, has this node's identity; "
                "if this node's folder is a copy, empty it"
            )
        namesake = self.by_name.get(info.name.casefold(), info.id)
        if namesake != info.id and (namesake in self.sessions or self.gossip_state(namesake) == "alive"):
            return f"another running node is named {info.name}; choose another with --name"
        if info.role == "watchdog" and not self.cluster.allow_watchdog:
            return "--watchdog-client needs a cluster that was founded with --allow-watchdog"
        return None

    def gossip_state(self, node: str) -> str | None:
        return peer.state if (peer := self.peers.get(node)) else None

    def admit(self, session: Session, hello: Hello) -> None:
        info = hello.node
        if (namesake := self.by_name.get(info.name.casefold(), info.id)) != info.id:
            old = self._table.nodes[namesake]
            renamed = replace(old.info, name=f"{old.info.name}~{namesake[:6]}")
            self.store(replace(old, info=renamed, replaced=True, drained=False))
        known = self._table.nodes.get(info.id)
        if known is None or known.away_since is not None:
            self._turn.note("joined", f"{info.name} {'is back' if known else 'joined'}", info.name)
        session.boot, session.unhealthy, session.synced = hello.boot, hello.unhealthy, info.role != "worker"
        self.sessions[info.id] = session
        if info.role == "worker" and info.may_vote:
            self._eligible[info.id] = None
        self.store(replace(known, info=info, away_since=None, replaced=False) if known else Node(info))
        if info.id in self.cluster.forgotten:
            self.amend(forgotten=tuple(id for id in self.cluster.forgotten if id != info.id))
        if self.view:
            self._turn.send(session, self.view)
        self._turn.fence()

    def dismiss(self, node: str) -> None:
        """Its session has ended."""
        del self.sessions[node]
        self._eligible.pop(node, None)
        self.stale = True
        self.refresh(node)

    def store(self, node: Node) -> None:
        id = node.info.id
        if (old := self._table.nodes.get(id)) != node:
            if old:
                del self.by_name[old.info.name.casefold()]
            self.by_name[node.info.name.casefold()] = id
            self._turn.do(commands.SetNode(node))
            self._drained.pop(id, None)
            if node.drained:
                self._drained[id] = None
        self.refresh(id)

    def drop(self, node: str) -> None:
        del self.by_name[self.name(node).casefold()]
        for table in self._drained, self.set_aside, self._hosts:
            table.pop(node, None)
        self._turn.do(commands.DropNode(node))
        self._scheduler.remove_host(node)
        self.amend(forgotten=(*self.cluster.forgotten, node)[-_FORGOTTEN_SHOWN:])

    def amend(self, **changes: object) -> None:
        before = self.cluster
        if (cluster := replace(before, **changes)) != before:
            self._turn.do(commands.SetCluster(cluster))
            self.stale = True
            if (cluster.digest, cluster.allowed) != (before.digest, before.allowed):
                for node in self._table.nodes:
                    self.refresh(node)

    def put_aside(self, verdict: Verdict) -> None:
        node = verdict.node
        if 2 * (len(self.set_aside) + 1) > len(self.sessions) or node in self.set_aside:
            return
        self.set_aside[node] = verdict.reason
        name = self.name(node)
        self._turn.note("set_aside", f"{name} is set aside for {verdict.pause_s:g}s: {verdict.reason}", name)
        self._turn.after(verdict.pause_s, lambda: self.take_back(node))
        self.refresh(node)

    def take_back(self, node: str) -> None:
        if self.set_aside.pop(node, None):
            self._turn.note("resumed", f"{self.name(node)} is tried again", self.name(node))
            self.refresh(node)

    def usable(self, node: str) -> bool:
        host = self._hosts[node]
        return not (host.down or host.unfit or host.refused)

    def take_pulse(self, session: Session, pulse: Pulse) -> None:
        node = self._table.nodes[session.node]
        if bool(pulse.unhealthy) != bool(session.unhealthy):
            name, kind = node.info.name, "unhealthy" if pulse.unhealthy else "healthy"
            state = f"unhealthy: {pulse.unhealthy}" if pulse.unhealthy else "healthy again"
            self._turn.note(kind, f"{name} is {state}", name)
        before = session.unhealthy, session.leaving, self._hosts[session.node].outside_load
        session.unhealthy, session.leaving = pulse.unhealthy, pulse.leaving
        session.utilization = pulse.utilization
        if (pulse.unhealthy, pulse.leaving, _load(node, session)) != before:
            self.refresh(session.node)

    def refresh(self, node: str) -> None:
        """Tell the scheduler how the node stands now."""
        if (record := self._table.nodes.get(node)) is None:
            return
        session = self.sessions.get(node)
        refused = (
            "was replaced by a new node of its name" if record.replaced else self._jar_refusal(record.info)
        )
        host = Host(
            record.info,
            self._down(node, session),
            self._unfit(record, session),
            refused,
            _load(record, session),
        )
        if (old := self._hosts.get(node)) != host:
            self._hosts[node] = host
            self._scheduler.set_host(host)
            self.stale |= old is None or old.outside_load == host.outside_load

    def _down(self, node: str, session: Session | None) -> str | None:
        if reason := _GOSSIP_DOWN.get(self.gossip_state(node) or ""):
            return reason
        if session is None or not session.synced:
            return "has no link to the coordinator"
        return "is stopping" if session.leaving else None

    def _unfit(self, node: Node, session: Session | None) -> str | None:
        if node.drained:
            return "is drained"
        if session and session.unhealthy:
            return f"is unhealthy: {session.unhealthy}"
        if session and session.strays:
            return "is ending tasks that the ledger does not know"
        return f"is set aside: {reason}" if (reason := self.set_aside.get(node.info.id)) else None

    def _digests(self) -> tuple[str, ...]:
        cluster = self.cluster
        return tuple(dict.fromkeys((cluster.digest, *cluster.allowed))) if cluster.digest else cluster.allowed

    def _jar_refusal(self, info: NodeInfo) -> str | None:
        if info.skip_jar_check or self.cluster.digest is None or info.jar_digest in self._digests():
            return None
        return f"runs jar digest {info.jar_digest[:12]}, and the cluster accepts {self.cluster.digest[:12]}"

    def publish(self) -> None:
        """Draw the consequences of whatever changed, once a turn."""
        if not self.stale or self.standing.leader is None:
            return
        self._follow_voters_digest()
        cluster, standing = self.cluster, self.standing
        enough = (
            len(standing.voters) >= voters_wanted(cluster.expect) and len(self._table.nodes) >= cluster.expect
        )
        if enough and not cluster.ready:
            self.amend(ready=True)
            self._turn.note("founded", f"the cluster was founded by {len(self._table.nodes)} node(s)")
        self.stale = False
        sitting = [node for node in standing.coordinators if self._may_vote(node)]
        others = (node for node in self._eligible if node not in sitting and self._may_vote(node))
        self.candidates = (*sitting, *islice(others, _CANDIDATES))
        view = View(
            self._turn.term,
            standing.leader or "",
            standing.voters,
            standing.coordinators,
            self._digests(),
            self.cluster.ready,
            tuple(self._drained),
            tuple(self.set_aside.items()),
            cluster.forgotten,
            (standing.problem,) if standing.problem else (),
            cluster.shutdown,
            len(self._table.nodes) > CROWD_NODES,
        )
        if view != self.view:
            self.view = view
            self._turn.fence()
            for session in self.sessions.values():
                self._turn.send(session, view)

    def _may_vote(self, node: str) -> bool:
        return node in self._eligible and not self.sessions[node].leaving and not self._hosts[node].refused

    def _follow_voters_digest(self) -> None:
        voters, nodes, cluster = self.standing.voters, self._table.nodes, self.cluster
        for digest, votes in Counter(nodes[id].info.jar_digest for id in voters if id in nodes).most_common(
            1
        ):
            if 2 * votes > len(voters) and digest != cluster.digest:
                # In a rolling upgrade the old build stays welcome until it is revoked.
                kept = (cluster.digest,) if cluster.digest and digest in cluster.allowed else ()
                self.amend(digest=digest, allowed=tuple(dict.fromkeys(cluster.allowed + kept)))
                self._turn.note("jar", f"the voters run jar digest {digest[:12]}")


def _load(node: Node, session: Session | None) -> float:
    """The share of the host's CPUs or memory that others take, in tenths so that noise moves nothing."""
    if session is None or (use := session.utilization) is None:
        return 0.0
    offer = node.info.offer
    present = sum(map(len, chain.from_iterable(offer.topology.sockets)))
    cpus = (use.node.cpus - use.tasks.cpus) / max(present, 1)
    memory = (use.node.physical_bytes - use.tasks.physical_bytes) / max(offer.memory, 1)
    return round(min(max(cpus, memory / 2, 0.0), 1.0), 1)
