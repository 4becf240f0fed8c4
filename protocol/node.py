"""What a node offers to the cluster, and how it is doing."""

from typing import Literal

from msgspec import Struct

from .topology import Topology

Role = Literal["worker", "client", "watchdog"]
Liveness = Literal["alive", "suspect", "dead", "left", "refused"]


class Offer(Struct, frozen=True, omit_defaults=True):
    """What tasks may use. Fixed while an agent runs."""

    topology: Topology
    cpus: tuple[int, ...]  # the CPU ids on offer
    memory: int
    cpu_level: str  # archspec's name
    cpu_flags: tuple[str, ...] = ()  # in archspec's spelling, so that a refusal can name what is missing
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    labels: tuple[tuple[str, str], ...] = ()
    resources: tuple[tuple[str, int], ...] = ()
    only_user: str | None = None  # a daemon without root runs its own user's tasks only


class Usage(Struct, frozen=True):
    """Measured use, as opposed to what was reserved."""

    physical_bytes: int
    virtual_bytes: int
    cpus: float


class Utilization(Struct, frozen=True):
    """The difference between the two is load that covey did not start."""

    node: Usage
    tasks: Usage


class NodeInfo(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str
    role: Role
    jar_digest: str
    offer: Offer
    may_vote: bool = True
    skip_jar_check: bool = False
