"""Finds the words of a command that a shell would run as code."""

import re
from collections.abc import Iterable, Iterator

_SHELL = re.compile(rb"(?:r?bash|[dy]?ash|[mol]?ksh|pdksh|zsh|t?csh|fish|posh|hush|sh)(?:-?[0-9.]+|-static)?")
# These hand the value of an option to a shell, or split it into a command line themselves.
_WRAPPERS = {
    b"su": (b"c", b"--command"),
    b"runuser": (b"c", b"--command"),
    b"flock": (b"c", b"--command"),
    b"script": (b"c", b"--command"),
    b"env": (b"S", b"--split-string"),
}


def shell_scripts(argv: Iterable[bytes]) -> Iterator[bytes]:
    """A shell counts wherever it stands, since `env`, `nice`, `timeout` and many more may come first."""
    words = iter(argv)
    short = long = b""
    for word in words:
        program = word.rpartition(b"/")[2]
        if _SHELL.fullmatch(program):
            yield from _script(words)
        elif program in _WRAPPERS:
            short, long = _WRAPPERS[program]
        elif not word.startswith(b"-"):
            if long == b"--split-string":  # env's own options end at its first operand
                short = long = b""
        elif long and (word == long or re.fullmatch(rb"-[a-zA-Z]*" + short, word)):
            yield next(words, b"")
        elif long and word.startswith((long + b"=", b"-" + short)):
            yield word


def _script(words: Iterator[bytes]) -> Iterator[bytes]:
    """With `c` among a shell's options, its first operand is the script."""
    inline = False
    for word in words:
        if word.startswith((b"--command=", b"--init-command=")):
            yield word
        elif word in (b"--rcfile", b"--init-file"):
            next(words, None)
        elif re.fullmatch(rb"--[a-z-]*", word) or word == b"-":
            inline |= word == b"--command"
        elif re.fullmatch(rb"[-+][a-zA-Z0-9]+", word):
            inline |= b"c" in word
            for _ in range(word.lower().count(b"o")):  # as in `-eo pipefail`
                next(words, None)
        else:
            if inline or word.startswith(b"-c"):
                yield word
            return
