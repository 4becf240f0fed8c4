"""The table of commands, and the one place where errors become messages and exit codes.

Start-up time matters: a command's module is imported only when it is used, and those of `run` and `submit`
import next to nothing. tests/client/test_startup.py holds the list.
"""

from __future__ import annotations

import errno
import os
import sys

from ...protocol.errors import CoveyError, UsageError
from ..errors import TimedOutError
from ..text import did_you_mean
from .console import say
from .parsing import Command, HelpWanted, parse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

# Each command's group in the help, its `Command` as module:name within `covey.client`, and its summary.
COMMANDS = {
    "run": ("Run work", "cli.run:run", "run a command on the cluster as if it ran here"),
    "submit": ("Run work", "cli.submit:submit", "queue a job, and print its id"),
    "wait": ("Run work", "cli.wait:wait", "wait until jobs have ended"),
    "cancel": ("Run work", "cli.control:cancel", "end jobs or single tasks"),
    "hold": ("Run work", "cli.control:hold", "keep queued tasks from starting"),
    "release": ("Run work", "cli.control:release", "let held tasks start"),
    "retry": ("Run work", "cli.control:retry", "rerun failed and cancelled tasks"),
    "jobs": ("Look at jobs", "cli.jobs:jobs", "list jobs"),
    "show": ("Look at jobs", "cli.jobs:show", "describe a job"),
    "tasks": ("Look at jobs", "cli.jobs:tasks", "list a job's tasks"),
    "logs": ("Look at jobs", "cli.logs:logs", "print what tasks have printed"),
    "why": ("Look at jobs", "cli.jobs:why", "say why a job waits, or how it ended"),
    "status": ("Look at the cluster", "cli.cluster:status", "say how the cluster is doing"),
    "nodes": ("Look at the cluster", "cli.cluster:nodes", "list the nodes, or describe one"),
    "events": ("Look at the cluster", "cli.cluster:events", "tell what happened when"),
    "top": ("Look at the cluster", "cli.top:top", "show nodes and jobs, live"),
    "web": ("Look at the cluster", "web.command:web", "show the cluster in a browser, live"),
    "up": ("Local cluster", "cli.updown:up", "start a cluster on this machine"),
    "down": ("Local cluster", "cli.updown:down", "stop it, and remove its state"),
    "drain": ("Administer", "cli.admin:drain", "give a node no new work"),
    "resume": ("Administer", "cli.admin:resume", "give a drained node work again"),
    "forget": ("Administer", "cli.admin:forget", "remove a node that is gone for good"),
    "jar": ("Administer", "cli.admin:jar", "allow or revoke a build of covey"),
    "rules": ("Administer", "cli.admin:rules", "show, set or clear the submission rules"),
    "backup": ("Administer", "cli.admin:backup", "save the ledger to a file"),
    "grid-engine": ("Other", "grid_engine.link:grid_engine", "make a folder with qsub, qstat and the rest"),
    "completion": ("Other", "cli.completion:completion", "print a completion script for bash, zsh or fish"),
    "help": ("Other", "cli.help:help", "explain a command"),
}
_ELSEWHERE = {"ps": "jobs", "ls": "jobs", "list": "jobs", "queue": "jobs", "kill": "cancel", "stop": "cancel"}


def load(name: str) -> Command:
    if name not in COMMANDS:
        hint = did_you_mean(_ELSEWHERE.get(name, name), COMMANDS) or "; `covey help` lists them"
        raise UsageError(f"there is no command '{name}'{hint}")
    module, attribute = COMMANDS[name][1].split(":")
    return getattr(__import__(f"covey.client.{module}", fromlist=[attribute]), attribute)


def _dispatch(words: list[str]) -> int:
    if not words:
        from .help import overview

        sys.stderr.write(overview())
        return 2
    if words[0] in ("--version", "-V"):
        from importlib.metadata import version

        print(f"covey {version('covey')}")
        return 0
    if words[:2] == ["completion", "words"]:
        from .completion import print_candidates

        return print_candidates(words[2:])
    name = "help" if words[0] in ("--help", "-h") else words[0]
    command = load(name)
    try:
        arguments = parse(name, command, words[1:])
    except HelpWanted:
        return _dispatch(["help", name])
    return command.run(arguments) or 0


def guarded(action: Callable[[], int], failure: int = 1) -> int:
    """The action's exit code, or that for its error. `failure` is for when covey failed or refused."""
    try:
        try:
            return action()
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except BrokenPipeError:
        return 128 + 13
    except KeyboardInterrupt:
        return 128 + 2
    except CoveyError as error:
        say(str(error))
        return 2 if isinstance(error, UsageError) else 124 if isinstance(error, TimedOutError) else failure
    except OSError as error:
        name = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        if not name and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            name = "cannot write the output: "
        say(f"{name}{error.strerror or error}")
        return failure


def _fill_standard_descriptors() -> None:
    """If one was closed, the socket to the agent would take its number and be sent tasks' output."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.open(os.devnull, os.O_RDWR)
            setattr(sys, name, open(number, "w" if number else "r"))  # noqa: SIM115


def main() -> NoReturn:
    _fill_standard_descriptors()
    sys.stdout.reconfigure(errors="backslashreplace", write_through=False)  # pyright: ignore
    words = sys.argv[1:]
    code = guarded(lambda: _dispatch(words), 125 if words[:1] == ["run"] else 1)
    os._exit(code)  # Everything is flushed, and taking the interpreter apart would cost a millisecond or two.
