"""From Python's forms of the job options to `JobOptions`. The agent validates; text passes through."""

from __future__ import annotations

import os

from ..protocol import items, limits
from ..protocol.errors import RefusedError, UsageError
from .text import did_you_mean

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from .keywords import Command
    from .steps import Message


def _same(value: Any) -> Any:
    return value


def _bytes(word: Any) -> bytes:
    return str(word).encode() if isinstance(word, int | float) else os.fsencode(word)


def _name(name: str) -> str:
    """A name is for reading, so bytes that are not text are spelt out."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _seconds(duration: Any) -> Any:
    return duration.total_seconds() if hasattr(duration, "total_seconds") else duration


def _texts(value: Any) -> list[Any]:
    """One text, several, or a mapping, which becomes KEY=VALUE."""
    if hasattr(value, "items"):
        return [f"{key}={each}" for key, each in value.items()]
    return [value] if isinstance(value, str | bytes) else list(value)


def _pairs(mapping: Any) -> list[tuple[bytes, bytes]]:
    return [(_bytes(key), _bytes(value)) for key, value in dict(mapping).items()]


def _env(value: Any) -> list[bytes]:
    if not hasattr(value, "items"):
        return [_bytes(entry) for entry in _texts(value)]
    pairs = _pairs(value)
    if any(b"=" in key for key, _ in pairs):
        raise ValueError("a variable's name cannot contain '='")
    return [b"=".join(pair) for pair in pairs]


def _job_ids(value: Any) -> list[int]:
    return [int(value)] if hasattr(value, "__index__") or isinstance(value, str) else list(map(int, value))


def _array(indexes: Any) -> str:
    if isinstance(indexes, str):
        return indexes
    if isinstance(indexes, range) and indexes:
        first, last = sorted((indexes[0], indexes[-1]))
        return f"{first}-{last}:{abs(indexes.step)}"
    if isinstance(indexes, int):
        raise ValueError(f"give the indexes, as in range({indexes})")
    runs: list[list[int]] = []
    for index in sorted(each.__index__() for each in indexes):
        if runs and runs[-1][1] + 1 == index:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    if not runs:
        raise ValueError("it has no index, so there is nothing to run")
    return ",".join(f"{first}-{last}" for first, last in runs)


def _each(values: Any) -> list[bytes]:
    if isinstance(values, str | bytes):
        raise ValueError("give a list of items, not one text")
    lines: list[bytes] = [value if type(value) is bytes else _bytes(value) for value in values]
    if not lines:
        raise ValueError("it has no item, so there is nothing to run")
    if len(lines) > limits.EACH_LINES:
        raise RefusedError(
            f"{len(lines):,} items are over the limit of {limits.EACH_LINES:,}; split the list"
        )
    blocks = items.pack(lines)
    if not all(lines) or sum(block.count(b"\n") + 1 for block in blocks) != len(lines):
        number = next(at for at, line in enumerate(lines, 1) if not line or b"\n" in line)
        raise ValueError(f"item {number} is empty or holds a line break; each must be one line")
    return blocks


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    name: conversion
    for conversion, names in (
        (_name, "name"),
        (_same, "token nodes limit cpus memory gpus binding cpu_level retries rerun_lost priority"),
        (_same, "umask script_at input window"),
        (bool, "each_node unpinned hold clean_env queue_anyway append attached"),
        (int, "warn_signal"),
        (dict, "tags"),
        (_seconds, "prefer_wait time_limit lost_after"),
        (_texts, "node prefer require resource"),
        (_job_ids, "after_ok after_any"),
        (os.fsencode, "cwd output error script"),
        (_array, "array"),
        (_each, "each"),
        (_env, "env"),
        (_pairs, "variables"),
    )
    for name in names.split()
}


def encode_options(keywords: Mapping[str, Any]) -> Message:
    options: Message = {}
    for name, value in keywords.items():
        if name not in _CONVERSIONS:
            raise UsageError(f"there is no job option {name}{did_you_mean(name, _CONVERSIONS)}")
        if value is not None:
            try:
                options[name] = _CONVERSIONS[name](value)
            except (TypeError, ValueError, AttributeError) as error:
                raise UsageError(f"{name}: {error}") from None
    if "cwd" in options and not options["cwd"].startswith(b"/"):
        options["cwd"] = os.path.join(working_directory(), options["cwd"])
    return options


def encode_command(command: Command) -> list[bytes]:
    if isinstance(command, str | bytes):
        raise UsageError(f"give the command as a list of words, or as ['sh', '-c', {command!r}] for a shell")
    try:
        return [_bytes(word) for word in command]
    except (TypeError, ValueError) as error:
        raise UsageError(f"the command must be a list of texts, bytes or paths: {error}") from None


def working_directory() -> bytes:
    """By the shell's name for it, since an automounter's real path may mean nothing on another host."""
    try:
        real = os.getcwdb()
    except OSError:
        raise UsageError("the current directory no longer exists; change to another, or give --cwd") from None
    named = os.environb.get(b"PWD", real)
    try:
        return named if named != real and named.startswith(b"/") and os.path.samefile(named, real) else real
    except OSError:
        return real


def umask() -> int:
    # os.umask can only read it by changing it, which other threads would notice.
    with open("/proc/self/status", "rb", buffering=0) as status:
        return int(status.read(512).partition(b"\nUmask:")[2].split(None, 1)[0], 8)


_encoded: tuple[dict[bytes, bytes], bytes] = ({}, b"")


def environment() -> bytes:
    """`os.environ` as in `JobSpec`. Comparing its dict is thirty times quicker than walking the mapping."""
    global _encoded
    variables: dict[bytes, bytes] = vars(os.environb)["_data"]
    if variables != _encoded[0]:
        variables = variables.copy()
        _encoded = variables, b"".join(b"%b=%b\0" % pair for pair in variables.items())
    return _encoded[1]


def new_token() -> str:
    return os.urandom(16).hex()
