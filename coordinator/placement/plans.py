"""When a blocked task can be expected to start on a host, and what others may use there until then."""

from collections.abc import Collection
from math import inf

from msgspec import Struct

from .fleet import Node
from .room import Booking, Room
from .room_filters import GPUS, MEMORY, RESOURCES, fits
from .shape import Shape

LEAST_GUESS_S = 60.0

Step = tuple[float, Room]  # a task that is sure to end by this time may use this room


class Plan(Struct, frozen=True):
    start: float
    spare: Room  # what others may take without putting that off
    draining: bool  # only CPUs are lacking, and it holds those that come free


def _by_expected_end(
    node: Node, backfill: Collection[int], now: float
) -> list[tuple[bool, float, int, Booking]]:
    """Backfill without a time limit took what the blocked task did not need, so it comes last."""
    ends: list[tuple[bool, float, int, Booking]] = []
    for grant, booking in node.bookings.items():
        if booking.time_limit is not None:
            ends.append((False, booking.started + booking.time_limit, -grant, booking))
        else:
            age = now - booking.started  # what has run long tends to run on
            ends.append(
                (grant in backfill, now + (age if age > LEAST_GUESS_S else LEAST_GUESS_S), -grant, booking)
            )
    ends.sort()
    return ends


def plan(node: Node, shape: Shape, memory: int, backfill: Collection[int], now: float) -> Plan:
    """Let the host's tasks end in their expected order until the blocked one fits. `backfill` are the grants
    that it has let in."""
    room = later = node.room
    start = now
    if room.millicpus < shape.least_millicpus or not fits(room, shape, memory):
        later = room.copy()
        for _, end, _, booking in _by_expected_end(node, backfill, now):
            later.give(booking)
            start = end if end > start else start
            if later.millicpus >= shape.least_millicpus and fits(later, shape, memory):
                break
        else:
            later = node.capacity
    gathered = room.copy() if backfill else room  # what it has lent for a limited time is still its own
    for grant in backfill:
        if node.bookings[grant].time_limit is not None:
            gathered.give(node.bookings[grant])
    # It holds the scarcest things first, so that no CPU stands idle for a job that lacks its licence.
    spare = room.copy()
    for name, count in shape.terms.resources:
        if count:
            spare.resources[name] -= count
    spare.gpus = room.gpus[shape.terms.gpus :]
    draining = False
    if RESOURCES.passes(gathered, shape, memory) and GPUS.passes(gathered, shape, memory):
        spare.memory -= memory
        if draining := MEMORY.passes(gathered, shape, memory):
            spare.hold_cpus(shape, later)
    return Plan(start, spare, draining)


def steps(free: Room, plans: list[Step]) -> list[Step]:
    """The longer a task may run, the more of the (start, spare) plans it must leave room for."""
    found: list[Step] = []
    room = free
    for start, spare in sorted(plans, key=lambda each: each[0]):
        found.append((start, room))
        room = spare if room is free else room.common(spare)
    return [*found, (inf, room)]
