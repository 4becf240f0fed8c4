"""The sampled numbers of a heartbeat. A name ends in its unit, and None means unknown.

They travel as an array, so a new field goes at the end and has a default.
"""

from typing import Any

import msgspec
from msgspec import Struct

from .node import Utilization

QUEUES_MAX = 8
QUEUE_NAME_CHARS = 16


class WorkQueue(Struct, frozen=True, array_like=True):
    name: str
    threads: int
    depth: int


class Vitals(Struct, frozen=True, array_like=True):
    sampled: float | None = None  # epoch seconds

    cpus_present: int | None = None
    cpus_allowed: int | None = None  # to the daemon, by its cpuset, affinity and quota
    cpus_offered: int | None = None
    load_average: float | None = None  # over a minute
    cpu_idle_seconds: float | None = None  # the kernel's idle ticks, over all CPUs since boot
    cpu_total_seconds: float | None = None
    process_cpu_seconds: float | None = None  # the agent's
    open_files: int | None = None  # the agent's

    # The first three add up to the host's memory.
    memory_tasks_bytes: int | None = None
    memory_other_bytes: int | None = None
    memory_free_bytes: int | None = None  # available without swapping
    memory_swapped_bytes: int | None = None
    disk_free_bytes: int | None = None  # where the node's folder is
    disk_total_bytes: int | None = None

    tasks_held: int | None = None
    requests_in_flight: int | None = None
    open_connections: int | None = None
    queues: tuple[WorkQueue, ...] = ()

    gflops: float | None = None  # of one core
    memory_bandwidth_bytes_per_second: float | None = None  # as one core sees it

    utilization: Utilization | None = None
    clock_offset_seconds: float | None = None  # how far the wall clock is ahead of the leader's

    def as_map(self) -> dict[str, Any]:
        """For JSON, where the numbers need their names."""
        return msgspec.structs.asdict(self) | {
            "queues": {queue.name: {"threads": queue.threads, "depth": queue.depth} for queue in self.queues},
            "utilization": msgspec.to_builtins(self.utilization),
        }
