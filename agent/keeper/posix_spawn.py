"""posix_spawn(3), called directly.

`os.posix_spawn` cannot name the two signals that glibc would leave ignored in the new process, and it
converts the whole environment for every task.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Mapping, Sequence

from .processes import libc

_SET_GROUP, _SET_DEFAULT_SIGNALS, _SET_SIGNAL_MASK, _SET_SESSION = 0x02, 0x04, 0x08, 0x80
_SET_SCHEDULER = 0x20
_OPAQUE_BYTES = 512  # more than any libc's attributes or file actions take
_SIGNAL_SET_BYTES = 128


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


_POLICY = os.sched_getscheduler(0)


def _give_way(attributes: ctypes.Array[ctypes.c_char]) -> bool:
    """Let this process interrupt no other when it wakes, if those that it starts can be spared that.

    It would interrupt each of them at its `execve`, only to wait for it, and that slows a short one.
    """
    if _POLICY == os.SCHED_OTHER and not libc.posix_spawnattr_setschedpolicy(attributes, _POLICY):
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return True
    return False


@functools.cache
def _attributes(flags: int) -> ctypes.Array[ctypes.c_char]:
    attributes = ctypes.create_string_buffer(_OPAQUE_BYTES)
    _check(libc.posix_spawnattr_init(attributes))
    if _give_way(attributes):
        flags |= _SET_SCHEDULER
    _check(libc.posix_spawnattr_setsigdefault(attributes, b"\xff" * _SIGNAL_SET_BYTES))
    _check(libc.posix_spawnattr_setsigmask(attributes, bytes(_SIGNAL_SET_BYTES)))
    _check(libc.posix_spawnattr_setflags(attributes, flags | _SET_DEFAULT_SIGNALS | _SET_SIGNAL_MASK))
    return attributes


_pid = ctypes.pointer(ctypes.c_int())


class _Actions:
    """What happens to descriptors. Only their numbers count, so the next task can mostly use it again."""

    def __init__(self, streams: tuple[tuple[int, int], ...], terminal: bytes | None) -> None:
        self.buffer = buffer = ctypes.create_string_buffer(_OPAQUE_BYTES)
        _check(libc.posix_spawn_file_actions_init(buffer))
        if terminal:
            _check(libc.posix_spawn_file_actions_addopen(buffer, 0, terminal, os.O_RDWR, 0))
        for theirs, ours in streams:
            _check(libc.posix_spawn_file_actions_adddup2(buffer, ours, theirs))

    def __del__(self) -> None:
        libc.posix_spawn_file_actions_destroy(self.buffer)


_actions = functools.lru_cache(4)(_Actions)


@functools.lru_cache(1)
def _arguments(argv: tuple[bytes, ...]) -> ctypes.Array[ctypes.c_char_p]:
    _without_nul(b"".join(argv))
    return (ctypes.c_char_p * (len(argv) + 1))(*argv)


class Environment:
    """Variables that stay, then a few whose values change from task to task."""

    def __init__(self, fixed: Mapping[bytes, bytes], changing: Sequence[bytes]) -> None:
        entries = [b"%s=%s" % entry for entry in fixed.items() if entry[0] not in changing]
        self.array = (ctypes.c_char_p * (len(entries) + len(changing) + 1))(*entries)
        self._places = {name: at for at, name in enumerate(changing, len(entries))}
        self._values: Mapping[bytes, bytes] = {}

    def update(self, changing: Mapping[bytes, bytes]) -> None:
        """Takes over the mapping, which has all the names given at first."""
        changed, self._values = changing.items() - self._values.items(), {}  # should a value be refused
        for name, value in changed:
            self.array[self._places[name]] = _without_nul(b"%s=%s" % (name, value))
        self._values = changing


def _without_nul(text: bytes) -> bytes:
    if b"\0" in text:
        raise ValueError("an argument or a variable holds a NUL byte")
    return text


def spawn(
    path: bytes,
    argv: tuple[bytes, ...],
    environment: Environment,
    streams: Mapping[int, int],
    terminal: bytes | None,
) -> int:
    """Start a process with default signal handling, as the leader of a group.

    `streams` maps its descriptors to ours. With the path of a `terminal`, it leads a session on that.
    """
    actions = _actions(tuple(streams.items()), terminal)
    attributes = _attributes(_SET_SESSION if terminal else _SET_GROUP)
    _check(libc.posix_spawn(_pid, path, actions.buffer, attributes, _arguments(argv), environment.array))
    return _pid[0]
