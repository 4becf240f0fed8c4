"""Job scripts and files of options, as people save them."""

from __future__ import annotations

import os

from ...protocol import limits
from .console import Exit

_UNREADABLE = 14  # Grid Engine's exit code


class Quoted(str):
    """A word that lost its quotes. Lists need `raw`, since a comma inside quotes separates nothing."""

    raw: str


def read(path: str, kind: str = "script") -> bytes:
    """The file, or standard input for `-`, cleaned."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            content = file.read(limits.JOB_BYTES + 1)
    except (OSError, ValueError) as error:
        problem = f"error opening {path}: {getattr(error, 'strerror', error)}"
    else:
        if content.startswith(b"\x7fELF"):
            problem = f"{path} is a program, not a script; submit it with -b y"
        elif len(content) > limits.JOB_BYTES:
            problem = f"{path} is over the limit of {limits.JOB_BYTES >> 20} MiB; submit it with -b y"
        elif content.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in content[:4]:
            problem = f"{path} is UTF-16 or no text at all; save it as UTF-8"
        elif not (content := clean(content)).strip() and kind == "script":
            problem = "no input read from stdin" if path == "-" else f"{path} is empty"
        else:
            return content
    raise Exit(f"Unable to read {kind} file because of error: {problem}", _UNREADABLE)


def clean(content: bytes) -> bytes:
    """Without a byte-order mark, and with plain line ends. A script that carries binary data keeps them."""
    content = content.removeprefix(b"\xef\xbb\xbf")
    if b"\0" in content:
        return content
    if b"\n" not in content:
        return content.replace(b"\r", b"\n")
    # A file that was converted twice has two CRs on a line.
    return b"\n".join(line.rstrip(b"\r") for line in content.split(b"\n"))


def interpreter(script: bytes) -> list[str]:
    """What the `#!` line names, split as the kernel does."""
    first = script.lstrip().partition(b"\n")[0]
    return list(map(os.fsdecode, first[2:].strip().split(None, 1))) if first.startswith(b"#!") else []


def directives(content: bytes, prefix: str) -> list[tuple[int, str]]:
    """Number and rest of each line that starts with the prefix. `#$HOME/x` is code that was commented out."""
    start = os.fsencode(prefix)
    lines = enumerate(content.split(b"\n"), 1)
    found = ((at, os.fsdecode(line[len(start) :])) for at, line in lines if line.startswith(start))
    return [(at, rest) for at, rest in found if not prefix or rest[:1].isspace() or rest[:1] == "-"]


def split(line: str) -> list[str]:
    """Its words. Quotes of either kind group; a `#` that begins a word begins a comment."""
    words: list[str] = []
    letters: list[str] = []
    quote, start = "", None
    for at, letter in enumerate(line + " "):
        if quote:
            if letter == quote:
                quote = ""
            else:
                letters.append(letter)
        elif letter.isspace():
            if start is not None:
                words.append(_word("".join(letters), line[start:at]))
            letters, start = [], None
        elif letter == "#" and start is None:
            break
        else:
            start = at if start is None else start
            if letter in "\"'":
                quote = letter
            else:
                letters.append(letter)
    if quote:
        raise Exit(f"qsub: the quote {quote} is not closed", 2)
    return words


def _word(text: str, raw: str) -> str:
    if text == raw:
        return text
    word = Quoted(text)
    word.raw = raw
    return word


def pairs(word: str) -> list[tuple[str, str | None]]:
    """From `A=1,B,C="x,y"`. Quotes count only around a whole value, so `A=it's` and JSON stay as they are."""
    text = word
    if isinstance(word, Quoted):
        whole = word.raw[0] in "\"'" and word.raw.find(word.raw[0], 1) == len(word.raw) - 1
        text = word.raw[1:-1] if whole else word.raw
    found: list[tuple[str, str | None]] = []
    text, at = text + ",", 0
    unclosed = ""  # so that no search runs to the end twice
    while at < len(text):
        end = text.index(",", at)
        name, equals, value = text[at:end].partition("=")
        quote = value[:1]
        if quote in ('"', "'") and quote not in unclosed:
            opening = end - len(value)
            if (closing := text.find(quote + ",", opening + 1)) > 0:
                value, end = text[opening + 1 : closing], closing + 1
            else:
                unclosed += quote
        if name.strip() or equals:
            found.append((name.strip(), value if equals else None))
        at = end + 1
    return found
