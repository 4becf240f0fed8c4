"""Weighers choose among the hosts where a task fits. Each keeps the best by one measure, and hands ties on
to the next, so that none can win by its scale. None ever returns an empty set."""

from collections.abc import Callable
from dataclasses import dataclass

from .fleet import Fleet
from .line import Line
from .queue import Queue
from .reservations import Reservations
from .shape import CPU


@dataclass(frozen=True, slots=True)
class Scene:
    fleet: Fleet
    queue: Queue
    reservations: Reservations


def _without(hosts: int, unwanted: int) -> int:
    return (hosts ^ (hosts & unwanted) or hosts) if unwanted else hosts


def retry_elsewhere(hosts: int, line: Line, scene: Scene) -> int:
    return _without(hosts, scene.fleet.traits.having_any("id", line.avoid)) if line.avoid else hosts


def soft_affinity(hosts: int, line: Line, scene: Scene) -> int:
    best, best_weight = 0, 0
    for name, weight in line.prefer:
        if best and weight < best_weight:
            break
        if found := hosts & scene.fleet.traits.having("name", name):
            best, best_weight = best | found, weight
    return best or hosts


def leave_awaited_hosts(hosts: int, line: Line, scene: Scene) -> int:
    """Other jobs have reserved these hosts or asked for them by name, and this one need not be there."""
    return _without(_without(hosts, scene.reservations.claimed), scene.queue.named_hosts())


def utilization(hosts: int, line: Line, scene: Scene) -> int:
    return scene.fleet.load.smallest(hosts)


def keep_room(hosts: int, line: Line, scene: Scene) -> int:
    """The tightest fit, so that free GPUs keep their CPUs and empty hosts stay empty for wide jobs."""
    free = scene.fleet.free
    free.refresh()
    if line.shape.least_millicpus < CPU:
        hosts = free.share.at_least(hosts, line.shape.least_millicpus) or hosts
    return free.cpus.smallest(free.gpus.smallest(hosts))


WEIGHERS: tuple[Callable[[int, Line, Scene], int], ...] = (
    retry_elsewhere,
    soft_affinity,
    leave_awaited_hosts,
    utilization,
    keep_room,
)


def best(hosts: int, line: Line, scene: Scene) -> int:
    if hosts.bit_count() == 1:
        return hosts
    for weigher in WEIGHERS:
        hosts = weigher(hosts, line, scene)
    return hosts
