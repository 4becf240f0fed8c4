"""`covey up` and `covey down`."""

import os
import signal
import subprocess

from ...protocol.units import parse_count
from .. import local
from ..blocking import Cluster
from ..discovery import local_folder
from .console import say
from .parsing import Arguments, Option, command

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def _interrupt(number: int, _: object) -> None:
    raise SystemExit(128 + number)


def _run(words: list[str], environment: dict[str, str]) -> int:
    try:
        process = subprocess.Popen(words, env=environment, close_fds=False)
    except OSError as error:
        say(f"cannot run {words[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126

    def forward(number: int, _: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # else the terminal has sent it already
            process.send_signal(number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    code = process.wait()
    return code if code >= 0 else 128 - code


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@command(
    "[COMMAND...]",
    Option("--nodes N", f"how many (default {local.DEFAULT_NODES})"),
    examples="""
    covey up
    covey up --nodes 5 -- ./pipeline.sh
    """,
)
def up(arguments: Arguments) -> int:
    """Its nodes, node1, node2 and so on, listen on loopback and divide this machine's CPUs and memory.
    Repeating it restarts any node that has died. With a command, a cluster of its own is started, the
    command runs, and everything is removed again.
    """
    given = arguments.get("nodes")
    nodes = None if given is None else parse_count(given, "--nodes", 1, local.MOST_NODES)
    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        if arguments.words:
            with local.throwaway(nodes) as cluster:
                if sharing := cluster.sharing():
                    say(sharing)
                return _run(arguments.words, {**os.environ, **cluster.variables()})
        cluster = local.LocalCluster(local_folder())
        started = cluster.up(nodes)
    except SystemExit as interruption:
        return int(interruption.code or 0)
    names = cluster.names()
    listed = ", ".join(names) if len(names) <= 5 else f"{names[0]} to {names[-1]}"
    say(f"a local cluster is {'up' if started else 'already up'}: {listed}; `covey down` stops it")
    if started and (sharing := cluster.sharing()):
        say(sharing)
    with Cluster(cluster.folder / names[0]) as connected:
        for problem in connected.status().problems:
            say(problem)
    if chosen := os.environ.get("COVEY_DIR"):
        say(f"COVEY_DIR is set, so commands still go to {chosen}; unset it to use the local cluster")
    return 0


@command(examples="covey down")
def down(_: Arguments) -> None:
    """Its tasks are ended, and its jobs and their output are removed."""
    stopped = local.LocalCluster(local_folder()).down()
    say("the local cluster is down" if stopped else "no local cluster is running")
