"""Finds the words of a command that a shell would run as code."""

import re
from collections.abc import Iterator, Sequence

_SHELL = re.compile(rb"(?:r?bash|[dy]?ash|[mol]?ksh|pdksh|zsh|t?csh|fish|posh|hush|sh)(?:-?[0-9.]+|-static)?")
# These hand an option's value to a shell, or split it into a command line themselves. Each has the option in
# its two spellings, and the number of operands that may come before it.
_WRAPPERS = {
    b"su": (b"c", b"--command", 3),
    b"runuser": (b"c", b"--command", 3),
    b"flock": (b"c", b"--command", 1),
    b"script": (b"c", b"--command", 1),
    b"env": (b"S", b"--split-string", 0),
}
# So that a huge command stays cheap: how many programs' options are followed, and how far.
_PROGRAMS = 64
_OPTION_WORDS = 256


def shell_scripts(argv: Sequence[bytes]) -> Iterator[bytes]:
    """A shell counts wherever it stands, since `env`, `nice`, `timeout` and many more may come first."""
    followed = 0
    for after, word in enumerate(argv, 1):
        program = word.rpartition(b"/")[2]
        if program not in _WRAPPERS and not _SHELL.fullmatch(program):
            continue
        if (followed := followed + 1) > _PROGRAMS:
            yield from argv[after:]  # any of them might be
            return
        words = iter(argv[after : after + _OPTION_WORDS])
        yield from _of_wrapper(words, *_WRAPPERS[program]) if program in _WRAPPERS else _of_shell(words)


def _of_shell(words: Iterator[bytes]) -> Iterator[bytes]:
    """With `c` among a shell's options, its first operand is the script."""
    inline = False
    for word in words:
        if word.startswith((b"--command=", b"--init-command=")):
            yield word
        elif word in (b"--rcfile", b"--init-file"):
            next(words, None)
        elif re.fullmatch(rb"-|--[a-z-]*", word):
            inline |= word == b"--command"
        elif re.fullmatch(rb"[-+][a-zA-Z0-9]+", word):
            inline |= b"c" in word
            if b"o" in word.lower():  # as in `-eo pipefail`
                next(words, None)
        else:
            if inline or word.startswith(b"-c"):
                yield word
            return


def _of_wrapper(words: Iterator[bytes], short: bytes, long: bytes, operands: int) -> Iterator[bytes]:
    for word in words:
        if word == long or re.fullmatch(rb"-[a-zA-Z]*" + short, word):
            yield next(words, b"")
        elif word.startswith((long + b"=", b"-" + short)):
            yield word
        elif not word.startswith(b"-") and (operands := operands - 1) < 0:
            return
