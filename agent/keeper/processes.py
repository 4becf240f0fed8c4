"""Finding and signalling processes through /proc, and the system calls that `os` lacks."""

import contextlib
import ctypes
import os
import resource
import signal
import time
from collections.abc import Iterable
from typing import NamedTuple

libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PUNCH_HOLE_KEEP_SIZE = 3
_RLIMIT_LOCKS = 10
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    start: int  # in ticks since boot; with `pid` it names one process for ever
    resident_bytes: int
    dead: bool


def now() -> float:
    """The boot clock, which runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read(path: str) -> bytes:
    """A small file of the kernel's; empty if it is gone or closed to us."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 1 << 16)
        finally:
            os.close(file)
    except OSError:
        return b""


def look_up(pid: int) -> Process | None:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    dead = fields[0] in b"ZX" and int(fields[17]) <= 1  # A zombie's other threads may still run.
    return Process(pid, int(fields[1]), int(fields[3]), int(fields[19]), int(fields[21]) * _PAGE_BYTES, dead)


class Census:
    """All processes, at about one moment."""

    def __init__(self) -> None:
        self.all = [each for name in os.listdir("/proc") if name.isdigit() and (each := look_up(int(name)))]
        self._children: dict[int, list[Process]] = {}
        for process in self.all:
            self._children.setdefault(process.parent, []).append(process)

    def children(self, pid: int) -> list[Process]:
        return self._children.get(pid, [])

    def families(self, heads: Iterable[Process]) -> list[Process]:
        """These processes and their descendants, parents first."""
        found = list(heads)
        seen = set(found)
        for process in found:
            found += (children := [child for child in self.children(process.pid) if child not in seen])
            seen.update(children)
        return found

    def descendants(self, pid: int) -> list[Process]:
        return self.families(self.children(pid))


def send(processes: Iterable[Process], *signals: int) -> None:
    """Signal these very processes, and none that has since been given one's id."""
    for process in processes:
        with contextlib.suppress(OSError), open(os.pidfd_open(process.pid), "rb", buffering=0) as handle:
            if (present := look_up(process.pid)) and present.start == process.start:
                for number in signals:
                    signal.pidfd_send_signal(handle.fileno(), number)


def mark_descendants(mark: int) -> None:
    """Mark this process and all that come from it, whatever they do to their session or environment.

    The mark is the soft limit on file locks, which Linux has ignored since 2.4.25.
    """
    with contextlib.suppress(ValueError):  # where the hard limit is lower
        resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def is_marked(pid: int, mark: int) -> bool:
    return b" %d " % mark in read(f"/proc/{pid}/limits")


def adopt_orphans() -> None:
    _check(libc.prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0))))


def set_name(name: bytes) -> None:
    _check(libc.prctl(_PR_SET_NAME, name, *map(ctypes.c_ulong, (0, 0, 0))))


def signal_descriptor(number: int) -> int:
    """A descriptor that is readable while that signal, which must be blocked, is pending."""
    mask = ctypes.create_string_buffer(128)
    _check(libc.sigaddset(mask, number))
    return _check(libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK))


def release_free_memory() -> None:
    if hasattr(libc, "malloc_trim"):  # Only glibc holds on to it.
        libc.malloc_trim(ctypes.c_size_t(0))


def punch_hole(descriptor: int, start: int, length: int) -> None:
    _check(libc.fallocate(descriptor, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(length)))


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
