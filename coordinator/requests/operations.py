"""Requests about the cluster as a whole."""

import re

from msgspec.structs import replace

from ...protocol import local
from ...protocol.errors import DeniedError, RefusedError, UsageError
from ...protocol.units import parse_duration
from ...protocol.views import Holding, NodeUsage
from ..absence import Absences
from ..jobs.describe import index_at
from ..roster import Roster
from ..turn import Turn

RULES_BYTES = 1 << 20
_DIGESTS_MAX = 64


def require_operator(caller: local.Caller, what: str) -> None:
    if not caller.operator:
        raise DeniedError(f"only root and the daemon's own user may {what}")


class Operations:
    def __init__(self, turn: Turn, roster: Roster, absences: Absences) -> None:
        self._turn, self._table, self._roster, self._absences = turn, turn.table, roster, absences

    def maintain(self, caller: local.Caller, request: local.Maintain) -> None:
        require_operator(caller, f"{request.action} a node")
        node = self._roster.find(request.node)
        id, name = node.info.id, node.info.name
        if request.action == "drain":
            seconds = None if request.deadline is None else parse_duration(request.deadline, "--deadline")
            self._turn.note("drained", f"{name} was drained by {caller.user}", name)
            self._absences.drain(node, seconds)
        elif request.action == "resume":
            self._turn.note("resumed", f"{name} was resumed by {caller.user}", name)
            self._roster.store(replace(node, drained=False, drain_deadline=None))
            self._roster.take_back(id)
        elif id in self._roster.sessions or self._roster.gossip_state(id) == "alive":
            raise RefusedError(f"{name} is running; stop it with `coveyd stop` before you forget it")
        else:
            self._absences.forget(id)

    def jar(self, caller: local.Caller, request: local.Jar) -> None:
        require_operator(caller, f"{request.action} a jar digest")
        cluster, digest = self._roster.cluster, self._whole_digest(request.digest)
        others = tuple(allowed for allowed in cluster.allowed if allowed != digest)
        if request.action == "allow" and len(others) >= _DIGESTS_MAX:
            raise RefusedError(f"{_DIGESTS_MAX} digests are allowed already; revoke an old one first")
        if request.action == "revoke" and digest == cluster.digest:
            raise RefusedError(
                f"a majority of the voters runs {digest[:12]}; upgrade them before you revoke it"
            )
        self._roster.amend(allowed=(*others, digest) if request.action == "allow" else others)
        self._turn.note("jar", f"{caller.user} chose to {request.action} jar digest {digest[:12]}")

    def _whole_digest(self, text: str) -> str:
        text = text.strip().lower()
        known = {
            *self._roster.cluster.allowed,
            *(node.info.jar_digest for node in self._table.nodes.values()),
        }
        matches = [digest for digest in known if len(text) >= 6 and digest.startswith(text)]
        if len(matches) == 1:
            return matches[0]
        if not re.fullmatch("[0-9a-f]{64}", text):
            raise UsageError(
                f"{text[:80]!r} is neither a jar digest (64 hex digits) nor the start of one "
                "that a node runs; `coveyd inspect` prints a build's"
            )
        return text

    def rules(self, caller: local.Caller, request: local.Rules) -> bytes:
        require_operator(caller, "read or set the submission rules")
        if (script := request.script) is not None:
            if len(script) > RULES_BYTES:
                raise RefusedError(
                    f"the script is over the limit of {RULES_BYTES >> 20} MiB; let it call another"
                )
            script = script.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").lstrip()
            if request.script and not script.startswith(b"#!"):
                raise UsageError(
                    "the script's first line must name its interpreter, as in #!/usr/bin/env python3"
                )
            self._roster.amend(rules=script)
            self._turn.note("rules", f"{caller.user} {'set' if script else 'removed'} the submission rules")
        return self._roster.cluster.rules

    def usage(self) -> list[NodeUsage]:
        result: list[NodeUsage] = []
        for id, node in self._table.nodes.items():
            holdings: list[Holding] = []
            for grant in self._table.grants_on.get(id, {}).values():
                for run in (run for run in grant.runs[:1] if not run.void):
                    progress, allocation = self._table.jobs[run.job].progress, grant.allocation
                    who = progress.id, progress.name, progress.user, index_at(progress, run.first)
                    holdings.append(Holding(*who, allocation.cpus, allocation.share, allocation.memory))
            offer, session = node.info.offer, self._roster.sessions.get(id)
            offered = node.info.name, offer.topology, offer.cpus, offer.memory, len(offer.gpus)
            measured = session.utilization if session else None
            result.append(NodeUsage(*offered, measured, holdings, offer.labels, offer.resources))
        return sorted(result, key=lambda usage: usage.name)
