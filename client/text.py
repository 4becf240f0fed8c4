"""Showing people's text safely."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a byte that was not text
        return f"\\x{ord(character) & 0xFF:02x}"
    return character.encode("unicode_escape").decode()


def printable(text: str | bytes) -> str:
    """One line, in which terminal escapes, line breaks and other control characters show as text."""
    if isinstance(text, bytes):
        text = os.fsdecode(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _escape(each) for each in text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name; empty if nothing is near."""
    from difflib import get_close_matches

    return "".join(f"; did you mean {near}?" for near in get_close_matches(word.lower(), list(choices), 1))
