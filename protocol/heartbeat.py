"""What a node says about itself with its probes, answers and announcements."""

import hashlib
import os
from typing import Any

import msgspec
from msgspec import Struct

from .vitals import Vitals


class Heartbeat(Struct, frozen=True, array_like=True):
    """It travels as an array, so a new field goes at the end and has a default."""

    counter: int = 0  # rises with each datagram of one start of the agent
    started: float | None = None  # epoch seconds
    time: float | None = None  # the sender's wall clock
    pid: int | None = msgspec.field(default_factory=os.getpid)
    cluster_hash: str | None = None
    cloud_hash: str | None = None
    cloud_size: int = 1
    common_knowledge: bool = False
    jar_digest: str | None = None
    client: bool = False
    watchdog_client: bool = False
    vitals: Vitals = Vitals()


def name_hash(cluster: str) -> bytes:
    """Lets clusters that share a network tell each other's datagrams from damaged ones. It is no secret."""
    return hashlib.sha256(cluster.casefold().encode()).digest()[:8]


def flatten(heartbeat: Heartbeat | None) -> dict[str, Any]:
    """For JSON. A node that has not been heard yet has the same keys, all null."""
    if heartbeat is None:
        return dict.fromkeys(flatten(Heartbeat()))
    fields = msgspec.structs.asdict(heartbeat)
    del fields["vitals"]
    return fields | heartbeat.vitals.as_map()
