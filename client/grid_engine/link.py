"""`covey grid-engine link DIR`."""

import os
import shlex
import sys
from pathlib import Path

from ...protocol.errors import RefusedError, UsageError
from ..cli.console import say
from ..cli.parsing import Arguments, command
from .main import COMMANDS

_MARK = "# Made by `covey grid-engine link`."
_SHEBANG_BYTES = 127  # what every kernel reads


@command(
    "link DIR",
    examples="""
    covey grid-engine link ~/covey-bin
    export PATH=~/covey-bin:$PATH
    qsub -cwd job.sh
    """,
)
def grid_engine(arguments: Arguments) -> None:
    """Put DIR in your PATH to use them. A real Grid Engine's commands are never replaced."""
    action, folder = arguments.words
    if action != "link":
        raise UsageError(f"grid-engine takes link, not '{action}'")
    path = Path(folder).absolute()
    link(path)
    if str(path) not in os.environ.get("PATH", "").split(":"):
        say(f'to use the commands: export PATH={shlex.quote(str(path))}:"$PATH"')


def link(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in COMMANDS:
        if os.path.lexists(folder / name) and not _is_ours(folder / name):
            raise RefusedError(f"{folder / name} is another program; choose another folder, or remove it")
    for name in COMMANDS:
        draft = folder / f".{name}.{os.getpid()}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o777), "wb") as file:
            file.write(os.fsencode(_launcher(name)))
        draft.replace(folder / name)  # A workflow may be calling the old one.


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(8192)


def _launcher(name: str) -> str:
    """-P keeps other files in the folder from being imported. -X utf8 makes names the same in any locale."""
    start = f"#!{sys.executable} -PXutf8"
    if len(start.split()) != 2 or len(os.fsencode(start)) > _SHEBANG_BYTES:
        # The shell runs the second line, and Python takes it for a string.
        start = f"#!/bin/sh\n''':' ; exec {shlex.quote(sys.executable)} -PXutf8 \"$0\" \"$@\"\n'''"
    return f"{start}\n{_MARK}\nfrom {__package__}.main import main\n\nmain({name!r})\n"
