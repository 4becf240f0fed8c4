"""posix_spawn(3), called directly.

`os.posix_spawn` cannot name the two signals that glibc would leave ignored in the new process, and it
converts the whole environment for every task.
"""

import ctypes
import os
from collections.abc import Mapping, Sequence

from .processes import libc

_SET_GROUP, _SET_DEFAULT_SIGNALS, _SET_SIGNAL_MASK, _SET_SESSION = 0x02, 0x04, 0x08, 0x80
_OPAQUE_BYTES = 512  # more than any libc's attributes or file actions take
_SIGNAL_SET_BYTES = 128


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))


def _attributes(flags: int) -> ctypes.Array[ctypes.c_char]:
    attributes = ctypes.create_string_buffer(_OPAQUE_BYTES)
    _check(libc.posix_spawnattr_init(attributes))
    _check(libc.posix_spawnattr_setsigdefault(attributes, b"\xff" * _SIGNAL_SET_BYTES))
    _check(libc.posix_spawnattr_setsigmask(attributes, bytes(_SIGNAL_SET_BYTES)))
    _check(libc.posix_spawnattr_setflags(attributes, flags | _SET_DEFAULT_SIGNALS | _SET_SIGNAL_MASK))
    return attributes


_OWN_GROUP, _OWN_SESSION = _attributes(_SET_GROUP), _attributes(_SET_SESSION)
_actions = ctypes.create_string_buffer(_OPAQUE_BYTES)
_pid = ctypes.pointer(ctypes.c_int())


class Environment:
    """Variables that stay, then a few whose values change from task to task."""

    def __init__(self, fixed: Mapping[bytes, bytes], changing: Sequence[bytes]) -> None:
        entries = [b"%s=%s" % entry for entry in fixed.items() if entry[0] not in changing]
        self.array = (ctypes.c_char_p * (len(entries) + len(changing) + 1))(*entries)
        self._first = len(entries)
        self._values: list[bytes | None] = [None] * len(changing)

    def update(self, changing: Mapping[bytes, bytes]) -> None:
        """The names must come in the order given at first."""
        for at, (name, value) in enumerate(changing.items()):
            if value != self._values[at]:
                self.array[self._first + at] = _without_nul(b"%s=%s" % (name, value))
                self._values[at] = value


def _without_nul(text: bytes) -> bytes:
    if b"\0" in text:
        raise ValueError("an argument or a variable holds a NUL byte")
    return text


def spawn(
    path: bytes,
    argv: Sequence[bytes],
    environment: Environment,
    streams: Mapping[int, int],
    terminal: bytes | None,
) -> int:
    """Start a process with default signal handling, as the leader of a group.

    `streams` maps its descriptors to ours. With the path of a `terminal`, it leads a session on that.
    """
    _without_nul(b"".join(argv))
    arguments = (ctypes.c_char_p * (len(argv) + 1))(*argv)
    _check(libc.posix_spawn_file_actions_init(_actions))
    try:
        if terminal:
            _check(libc.posix_spawn_file_actions_addopen(_actions, 0, terminal, os.O_RDWR, 0))
        for theirs, ours in streams.items():
            _check(libc.posix_spawn_file_actions_adddup2(_actions, ours, theirs))
        attributes = _OWN_SESSION if terminal else _OWN_GROUP
        _check(libc.posix_spawn(_pid, path, _actions, attributes, arguments, environment.array))
    finally:
        libc.posix_spawn_file_actions_destroy(_actions)
    return _pid[0]
