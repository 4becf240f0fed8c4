"""Commands for root and the daemon's own user."""

import os

from ...protocol import limits
from ...protocol.errors import UsageError
from ...protocol.units import format_size, parse_duration
from .console import connect, say, write
from .job_options import read_file
from .parsing import Arguments, Option, command


@command(
    "NODE",
    Option("--deadline DURATION", "end the tasks that are still running after this long"),
    examples="covey drain --deadline 2h gpu1",
)
def drain(arguments: Arguments) -> None:
    """Its running tasks go on. `covey resume` ends the drain."""
    deadline = arguments.get("deadline")
    seconds = None if deadline is None else parse_duration(deadline, "--deadline")
    connect().drain(arguments.words[0], seconds)


@command("NODE", examples="covey resume gpu1")
def resume(arguments: Arguments) -> None:
    connect().resume(arguments.words[0])


@command("NODE", examples="covey forget gpu1")
def forget(arguments: Arguments) -> None:
    connect().forget(arguments.words[0])


@command(
    "allow|revoke DIGEST", examples="""covey jar allow "$(coveyd inspect --json | jq -r .jar_digest)" """
)
def jar(arguments: Arguments) -> None:
    """A node gets work only if the cluster accepts the digest of its code."""
    action, digest = arguments.words
    if action == "allow":
        connect().allow_jar(digest)
    elif action == "revoke":
        connect().revoke_jar(digest)
    else:
        raise UsageError(f"jar takes allow or revoke, not '{action}'")


@command(
    "[show|set|clear] [FILE]",
    examples="""
    covey rules set rules.py
    covey rules
    covey rules clear
    """,
)
def rules(arguments: Arguments) -> None:
    """The rules are a script that sees every submission, and accepts, corrects or rejects it."""
    match arguments.words:
        case [] | ["show"]:
            script = connect().rules()
            if script:
                write(1, script)
            else:
                say("there are no submission rules")
        case ["set", path]:
            script = read_file(path, limits.JOB_BYTES, "rules set")
            if not script.strip():
                raise UsageError(f"{path} is empty; `covey rules clear` removes the rules")
            connect().set_rules(script)
        case ["clear"]:
            connect().set_rules(b"")
        case _:
            raise UsageError("usage: covey rules [show | set FILE | clear]")


@command("FILE", examples="covey backup /srv/backup/covey.backup")
def backup(arguments: Arguments) -> None:
    """Only its owner can read the file. `coveyd recover` rebuilds a cluster from it."""
    path = arguments.words[0]
    size = connect().backup(path)
    if os.isatty(2):
        say(f"saved {format_size(size)} in {path}")
