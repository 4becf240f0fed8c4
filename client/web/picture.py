"""The cluster boiled down to what the map and the chart draw. No I/O."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from ..cli.cluster import node_role, node_state
from ..records import Node, NodeUsage

FREE, WITHHELD = 0, -1  # in place of a job's id
CHART_POINTS = 300
_FINE_POINTS, _COARSE_POINTS, _COARSE_S = 3600, 1440, 60.0


class Load(NamedTuple):
    """Of the nodes that are in reach. Memory is in bytes."""

    cpus: float
    cpus_reserved: float
    cpus_busy: float  # with tasks
    cpus_outside: float  # with what covey did not start
    memory: float
    memory_reserved: float
    memory_used: float


def load_of(usage: NodeUsage) -> Load:
    nothing = {"cpus": 0.0, "physical_bytes": 0}
    node, tasks = ((usage.utilization or {}).get(part, nothing) for part in ("node", "tasks"))
    return Load(
        len(usage.cpus),
        sum(map(_cpus_held, usage.holdings)),
        round(tasks["cpus"], 2),
        round(max(0.0, node["cpus"] - tasks["cpus"]), 2),
        usage.memory,
        sum(holding["memory"] for holding in usage.holdings),
        tasks["physical_bytes"],
    )


def _cpus_held(holding: Mapping[str, Any]) -> float:
    return len(holding["cpus"]) * holding["share"] / 1000


def _runs(usage: NodeUsage) -> list[int]:
    """Job, thousandths reserved and count of each run of CPUs, in the order of the topology.

    A shared CPU goes by the job with the largest share.
    """
    owners = dict.fromkeys(usage.cpus, (FREE, 0))
    for holding in sorted(usage.holdings, key=lambda holding: holding["share"]):
        for cpu in holding["cpus"]:
            owners[cpu] = holding["job"], owners.get(cpu, (FREE, 0))[1] + holding["share"]
    cpus = (cpu for socket in usage.topology["sockets"] for core in socket for cpu in core)
    runs = groupby(owners.get(cpu, (WITHHELD, 0)) for cpu in cpus)
    return [number for owner, run in runs for number in (*owner, len(list(run)))]


def _running(usages: Iterable[NodeUsage]) -> list[dict[str, Any]]:
    jobs: dict[int, dict[str, Any]] = {}
    nodes: Counter[int] = Counter()
    for usage in usages:
        nodes.update({holding["job"] for holding in usage.holdings})
        for holding in usage.holdings:
            if not (job := jobs.get(id := holding["job"])):
                job = jobs[id] = {"id": id, "name": holding["name"], "user": holding["user"]}
                job["tasks"] = job["cpus"] = 0
            job["tasks"] += 1
            job["cpus"] += _cpus_held(holding)
    return [job | {"nodes": nodes[job["id"]]} for job in sorted(jobs.values(), key=lambda job: -job["cpus"])]


def cluster_map(nodes: Sequence[Node], usages: Mapping[str, NodeUsage]) -> tuple[dict[str, Any], Load]:
    """The map, in which nodes with the same topology share one shape, and the load of them all."""
    shapes: list[object] = []
    rows: list[dict[str, Any]] = []
    loads = [Load(0, 0, 0, 0, 0, 0, 0)]
    for node in nodes:
        row: dict[str, Any] = {"name": node.name, "state": node_state(node), "role": node_role(node)}
        rows.append(row | {"reason": node.reason})
        usage = usages.get(node.name)
        if usage and node.role == "worker" and node.state != "refused":
            if (shape := usage.topology["sockets"]) not in shapes:
                shapes.append(shape)
            load = load_of(usage)
            rows[-1] |= {"shape": shapes.index(shape), "runs": _runs(usage), "load": load._asdict()}
            loads += [load] * (node.state in ("alive", "suspect"))
    whole = Load(*(sum(column) for column in zip(*loads, strict=True)))
    return {"shapes": shapes, "nodes": rows, "jobs": _running(usages.values())}, whole


class History:
    """Samples, each a time and then numbers: every one of the last hour, and one a minute for a day."""

    def __init__(self) -> None:
        self._fine: deque[Sequence[float]] = deque(maxlen=_FINE_POINTS)
        self._coarse: deque[Sequence[float]] = deque(maxlen=_COARSE_POINTS)
        self._minute: list[Sequence[float]] = []

    def add(self, sample: Sequence[float]) -> None:
        if self._minute and sample[0] // _COARSE_S != self._minute[0][0] // _COARSE_S:
            self._coarse.append(_mean(self._minute))
            self._minute = []
        self._fine.append(sample)
        self._minute.append(sample)

    def last(self, span: float, now: float) -> list[Sequence[float]]:
        """About `CHART_POINTS` means at most. Their borders stay put, so that the chart does not shimmer."""
        older = (sample for sample in self._coarse if sample[0] < self._fine[0][0])
        samples = [sample for sample in (*older, *self._fine) if sample[0] >= now - span]
        width = span / CHART_POINTS
        return [_mean(list(group)) for _, group in groupby(samples, lambda sample: sample[0] // width)]


def _mean(samples: list[Sequence[float]]) -> Sequence[float]:
    return [round(fmean(column), 2) for column in zip(*samples, strict=True)]
