"""What every command needs: the cluster, and standard output and error."""

from __future__ import annotations

import os
import select

from ..text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..blocking import Cluster


def write(descriptor: int, data: bytes) -> None:
    """All of it, unbuffered, even if another program has made the descriptor non-blocking."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def say(message: str) -> None:
    """A note or an error, on standard error."""
    text = "\n".join(map(printable, message.split("\n")))
    try:  # noqa: SIM105 (contextlib is slow to import)
        write(2, os.fsencode(f"covey: {text}\n"))
    except (OSError, UnicodeError):
        pass  # There is nowhere left to complain to.


def own_environment() -> bytes | None:
    """As it was given to this process: Python may have added LC_CTYPE to `os.environ`."""
    try:
        with open("/proc/self/environ", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None


def connect() -> Cluster:
    from ..blocking import Cluster

    cluster = Cluster(environment=own_environment())
    if cluster.daemon.note:
        say(cluster.daemon.note)
    return cluster
