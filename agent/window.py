"""What clients and Prometheus see of a running daemon."""

import asyncio
import os
from collections import Counter
from typing import TYPE_CHECKING

from ..protocol import units
from ..protocol.errors import NotFoundError
from ..protocol.local import Caller
from . import metrics, status, values
from .gateway import Splice
from .gossip.report import Member
from .status import Facts

if TYPE_CHECKING:
    from .daemon import Daemon

_ROWS_PER_STEP = 200  # A long listing must not hold up the heartbeat.


class Window:
    def __init__(self, daemon: "Daemon") -> None:
        self._daemon = daemon

    def status(self) -> object:
        return status.status(self._facts())

    def why_no_leader(self) -> str:
        return "; ".join(status.problems(self._facts())[:3]).removeprefix("no coordinator: ")

    async def nodes(self, name: str | None) -> object:
        daemon, gossip = self._daemon, self._daemon.gossip
        if name is not None and (live := [one for one in self._named(name) if one.liveness == "alive"]):
            await gossip.refresh(live[0].id)
        members = gossip.members() if name is None else self._named(name)
        rows: list[dict[str, object]] = []
        for start in range(0, len(members), _ROWS_PER_STEP):
            if start:
                await asyncio.sleep(0)
            some = members[start : start + _ROWS_PER_STEP]
            heartbeats = [gossip.heartbeat(member.id) for member in some]
            rows += status.nodes(some, heartbeats, daemon.view, daemon.uplink.connected)
        return rows

    def _named(self, name: str) -> list[Member]:
        members = self._daemon.gossip.members()
        if named := [member for member in members if member.name.casefold() == name.strip().casefold()]:
            return named
        nearest = values.nearest(name[:100], [member.name for member in members])
        raise NotFoundError(f"no node is named {units.quote(name)}; the nearest is {nearest}")

    async def open_stream(self, caller: Caller, node: str) -> Splice:
        return await self._daemon.streams.open(caller, node)

    def _facts(self) -> Facts:
        daemon, gossip = self._daemon, self._daemon.gossip
        figures, name = daemon.coordinator.figures, daemon.info.name
        own = [*daemon.host.warnings, *filter(None, [daemon.coordinator.trouble])]
        return Facts(
            cluster=daemon.config.cluster,
            name=name,
            node=daemon.info.id,
            cluster_id=gossip.cluster_id,
            members=gossip.members(),
            cloud_hash=gossip.cloud_hash,
            common_knowledge=gossip.common_knowledge,
            view=daemon.view,
            voter_names=daemon.folder.state.voter_names,
            connected=daemon.uplink.connected,
            etcd=daemon.config.ledger is not None,
            refusal=daemon.copy_of or gossip.refusal or daemon.uplink.refusal,
            link_trouble=daemon.uplink.trouble,
            ledger_problem=figures and figures.problem,
            problems=[*([] if daemon.copy_of else gossip.problems()), *(f"{name}: {text}" for text in own)],
        )

    def snapshot(self) -> metrics.Snapshot:
        daemon, gossip, info = self._daemon, self._daemon.gossip, self._daemon.info
        view, own = daemon.view, daemon.coordinator.leadership
        heartbeat = gossip.heartbeat(info.id)
        return metrics.Snapshot(
            cluster=daemon.config.cluster,
            name=info.name,
            role=info.role,
            jar_digest=info.jar_digest,
            heartbeat_counter=heartbeat["counter"] or 0,
            started=daemon.started,
            pid=os.getpid(),
            cloud_size=heartbeat["cloud_size"] or 0,
            common_knowledge=gossip.common_knowledge,
            vitals=daemon.host.vitals(),
            members=Counter(member.state for member in gossip.members()),
            refused=gossip.refused,
            unhealthy=daemon.unhealthy,
            has_coordinator=daemon.uplink.connected,
            leading=own is not None and own.leader == info.id,
            drained=view is not None and info.id in view.drained,
            voters=len(view.voters) if view else 0,
            figures=daemon.coordinator.figures,
        )

    def targets(self) -> list[metrics.Member]:
        return [
            metrics.Member(one.name, one.state, _metrics_address(one))
            for one in self._daemon.gossip.members()
        ]


def _metrics_address(member: Member) -> str | None:
    return str(values.Address(member.host, member.metrics_port)) if member.metrics_port else None
