"""A node's metrics in Prometheus' text format. docs/monitoring.md lists them.

Every label has a fixed set of values, so the number of series does not grow. An unknown number is left out.
"""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ..protocol.job import Ending, TaskState
from ..protocol.launch import Figures, Histogram
from ..protocol.node import Liveness
from ..protocol.vitals import Vitals

if TYPE_CHECKING:
    from .metrics import Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
REFUSALS = ("key", "cluster", "jar_digest", "replay", "malformed")

_Value = float | None | tuple[str, Mapping[str, float]]  # one number, or a label and one for each value
# Field of `Vitals`, name, help.
_VITALS = (
    ("sampled", "sample_timestamp_seconds", "When the host was last measured."),
    ("cpus_present", "cpus_present", "Online CPUs of the host."),
    ("cpus_allowed", "cpus_allowed", "CPUs that the daemon may use."),
    ("cpus_offered", "cpus_offered", "CPUs on offer to tasks."),
    ("load_average", "load_average", "The host's load average over a minute."),
    ("cpu_idle_seconds", "host_cpu_idle_seconds_total", "Idle time of all the host's CPUs."),
    ("cpu_total_seconds", "host_cpu_seconds_total", "Time of all the host's CPUs, idle or not."),
    ("process_cpu_seconds", "agent_cpu_seconds_total", "CPU time of the agent."),
    ("open_files", "agent_open_files", "File descriptors of the agent."),
    ("memory_tasks_bytes", "memory_tasks_bytes", "Memory held by tasks."),
    ("memory_other_bytes", "memory_other_bytes", "Memory held by everything else."),
    ("memory_free_bytes", "memory_free_bytes", "Memory available without swapping."),
    ("memory_swapped_bytes", "memory_swapped_bytes", "Swap space in use."),
    ("disk_free_bytes", "disk_free_bytes", "Free space on the disk of the node's folder."),
    ("disk_total_bytes", "disk_size_bytes", "Size of the disk of the node's folder."),
    ("tasks_held", "tasks_held", "Tasks that the node holds."),
    ("requests_in_flight", "requests_in_flight", "Requests that await an answer."),
    ("open_connections", "open_connections", "Connections of the agent."),
    ("memory_bandwidth_bytes_per_second", "memory_bandwidth_bytes_per_second", "Measured on one core."),
    ("clock_offset_seconds", "clock_offset_seconds", "How far the clock is ahead of the leader's."),
)


class _Node(Collector):
    def __init__(self, snapshot: "Snapshot") -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self._snapshot
        yield from _membership(snapshot)
        yield from _vitals(snapshot.vitals)
        if snapshot.figures:
            yield from _voter(snapshot.figures)
            if snapshot.leading:
                yield from _leader(snapshot.figures)


def render(snapshot: "Snapshot") -> bytes:
    return generate_latest(_Node(snapshot))


def _membership(s: "Snapshot") -> Iterator[Metric]:
    facts = {"cluster_name": s.cluster, "name": s.name, "role": s.role, "jar_digest": s.jar_digest}
    info = GaugeMetricFamily("covey_node_info", "Who this node is.", labels=list(facts))
    info.add_metric(list(facts.values()), 1)
    yield info
    yield from _family("agent_start_time_seconds", "When the agent started.", s.started)
    yield from _family("agent_pid", "Process id of the agent.", s.pid)
    yield from _family("heartbeats_total", "The counter in this node's heartbeat.", s.heartbeat_counter)
    refused = dict.fromkeys(REFUSALS, 0) | dict(s.refused)
    yield from _family("heartbeats_refused_total", "Heartbeats turned away.", ("reason", refused))
    members = {state: s.members.get(state, 0) for state in get_args(Liveness)}
    yield from _family("members", "Nodes in each state, as this one sees them.", ("state", members))
    yield from _family("cloud_size", "Members in this node's cloud hash.", s.cloud_size)
    yield from _family("common_knowledge", "1 if all live members report one cloud hash.", s.common_knowledge)
    yield from _family("healthy", "0 while this node's health keeps work from it.", not s.unhealthy)
    yield from _family("drained", "1 while this node is drained.", s.drained)
    yield from _family("coordinator", "1 on the leader.", s.leading)
    yield from _family("has_coordinator", "1 while this node has a session with a leader.", s.has_coordinator)
    yield from _family("voters", "Voters of the ledger, as last heard.", s.voters)


def _vitals(vitals: Vitals) -> Iterator[Metric]:
    for field, name, description in _VITALS:
        yield from _family(name, description, getattr(vitals, field))
    yield from _family("flops", "Measured on one core.", vitals.gflops and vitals.gflops * 1e9)
    for field, description in (("threads", "Threads of a work queue."), ("depth", "Items in a work queue.")):
        values = {queue.name: getattr(queue, field) for queue in vitals.queues}
        yield from _family(f"work_queue_{field}", description, ("queue", values))
    if use := vitals.utilization:
        for field, name, description in (
            ("physical_bytes", "utilization_physical_bytes", "Physical memory in use."),
            ("virtual_bytes", "utilization_virtual_bytes", "Virtual memory in use."),
            ("cpus", "utilization_cpus", "CPUs in use."),
        ):
            values = {"node": getattr(use.node, field), "tasks": getattr(use.tasks, field)}
            yield from _family(name, description, ("scope", values))


def _voter(figures: Figures) -> Iterator[Metric]:
    yield from _family("elections_total", "Elections that this coordinator has seen.", figures.elections)
    yield from _family("ledger_index", "The last entry that this coordinator applied.", figures.ledger_index)
    yield from _family("ledger_healthy", "0 while this coordinator's ledger fails.", not figures.problem)
    yield _histogram(
        "ledger_sync_seconds", "Time to make a write to the ledger durable.", figures.ledger_sync
    )


def _leader(figures: Figures) -> Iterator[Metric]:
    tasks = {state: figures.tasks.get(state, 0) for state in get_args(TaskState)}
    outcomes = dict.fromkeys(("succeeded", "failed"), 0) | figures.outcomes
    outcomes = {ending.name.lower(): 0 for ending in Ending if ending is not Ending.EXITED} | outcomes
    yield from _family("tasks", "Tasks in each state; the final states since the founding.", ("state", tasks))
    yield from _family("jobs_unfinished", "Jobs that have not ended.", figures.unfinished_jobs)
    yield from _family("task_outcomes_total", "Attempts by how they ended.", ("outcome", outcomes))
    yield from _family(
        "queue_oldest_timestamp_seconds", "When the longest-waiting job was submitted.", figures.oldest_wait
    )
    yield _histogram("queue_wait_seconds", "Time from submission to a grant.", figures.queue_wait)
    yield _histogram("dispatch_latency_seconds", "Time from placement to the node.", figures.dispatch_latency)


def _family(name: str, description: str, value: _Value) -> Iterator[Metric]:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if isinstance(value, tuple):
        family = kind(f"covey_{name}", description, labels=[value[0]])
        for label, number in value[1].items():
            family.add_metric([label], number)
        if family.samples:
            yield family
    elif value is not None:
        yield kind(f"covey_{name}", description, value=float(value))


def _histogram(name: str, description: str, histogram: Histogram) -> Metric:
    bounds = [*map(str, map(float, histogram.bounds)), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"covey_{name}", description, buckets=buckets, sum_value=histogram.total)
