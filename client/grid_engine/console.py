"""What every command shares: output, ending with a message, and reading flags."""

from __future__ import annotations

import os

from ..cli.console import write
from ..text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

_LINES_A_WRITE = 4096


class Exit(Exception):
    """Ends the command with a message on standard error."""

    def __init__(self, message: str, code: int = 1) -> None:
        self.message = message
        self.code = code


def show(lines: Iterable[str]) -> None:
    """On standard output. The caller has made people's text `printable`."""
    rest = iter(lines)
    while batch := [line for _, line in zip(range(_LINES_A_WRITE), rest, strict=False)]:
        write(1, "\n".join([*batch, ""]).encode(errors="backslashreplace"))


def complain(message: str) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        write(2, "".join(f"{printable(line)}\n" for line in message.split("\n")).encode())
    except OSError:
        pass


def value_of(command: str, flag: str, rest: Iterator[str], code: int = 1) -> str:
    if (value := next(rest, None)) is None:
        raise Exit(f"{command}: ERROR! {flag} option must have argument", code)
    return value


def unsupported(command: str, flag: str) -> Exit:
    return Exit(f'{command}: covey does not support "{flag}"; `{command} -help` lists what it does')


def listed(text: str) -> list[str]:
    """The items of a list that is separated by commas or blanks."""
    return text.replace(",", " ").split()


def number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def task_range(text: str) -> range | None:
    """`N[-M[:STEP]]`."""
    span, colon, step = text.strip().partition(":")
    first, dash, last = span.partition("-")
    start, end, stride = number(first), number(last if dash else first), number(step if colon else "1")
    return (
        None if start is None or end is None or not stride or end < start else range(start, end + 1, stride)
    )


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def matches(name: str, pattern: str) -> bool:
    if name == pattern or not is_pattern(pattern):
        return name == pattern
    from fnmatch import fnmatchcase

    return fnmatchcase(name, pattern)


def me() -> str:
    """The caller, as the agent names them."""
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
