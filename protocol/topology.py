"""A host's CPUs."""

from msgspec import Struct


class Topology(Struct, frozen=True):
    """All online CPUs. Each level is sorted by lowest CPU id; a position is a logical number."""

    sockets: tuple[tuple[tuple[int, ...], ...], ...]  # socket, core, CPU ids
    numa: tuple[tuple[int, tuple[int, ...]], ...]  # (NUMA node id, CPU ids); a CPU may be in none
