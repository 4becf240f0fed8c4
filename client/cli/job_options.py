"""The options that `run` and `submit` share."""

from __future__ import annotations

import os

from ...protocol import limits
from ...protocol.errors import CoveyError, NotFoundError, RefusedError, UsageError
from ..submission import new_token
from .console import say
from .parsing import Arguments, Option, job_id

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..blocking import Cluster

_PREFERENCES_CHECKED = 4  # each costs a round trip, and a longer list was not typed

JOB_OPTIONS = (
    Option("--name NAME", "the job's name (default: the command's)"),
    Option("--array 1-100[:STEP][,...][%LIMIT]", "one task per index, at most LIMIT at once"),
    Option("--each FILE", "one task per line (-: standard input); the line replaces {} and is in COVEY_ITEM"),
    Option("--each-node", "one task on every node that passes the filters"),
    Option("--nodes N", "N tasks on N hosts that start together or not at all"),
    Option("--limit N", "run at most N tasks at once"),
    Option("--node NAME...", "only on this node, or any of these"),
    Option("--prefer NAME[=WEIGHT]...", "rather on this node; the heaviest comes first"),
    Option("--prefer-wait DURATION", "how long to hold out for the best node (default 2s)"),
    Option("--require KEY=VALUE...", "only on nodes with this label"),
    Option("--cpus N", "logical CPUs for each task (default 1), all, or a fraction below 1 to share one"),
    Option("--memory SIZE", "memory for each task, reserved and enforced"),
    Option("--gpus N", "GPUs for each task"),
    Option("--resource NAME=N...", "reserve N of a node's resource for each task"),
    Option(
        "--binding STRATEGY", "whole cores: [set|env|pe] linear:N[:S,C], striding:N:STEP[:S,C], explicit:S,C"
    ),
    Option("--unpinned", "reserve the CPUs, but do not confine the task to them"),
    Option("--cpu-level NAME", "this CPU level or a later one, such as x86-64-v3 or zen3"),
    Option("--time-limit DURATION", "then a task is ended, and has failed"),
    Option("--retries N", "further attempts after a failure (default 0)"),
    Option("--lost-after DURATION", "patience with a silent node (default 60s)"),
    Option("--rerun-lost N", "further attempts after that; a task that is cut off is then killed"),
    Option("--priority N", "higher goes first"),
    Option("--after-ok JOB...", "start once JOB has succeeded, else be cancelled"),
    Option("--after-any JOB...", "start once JOB has ended"),
    Option("--env KEY=VALUE...", "set a variable"),
    Option("--clean-env", "do not send this shell's environment along"),
    Option("--cwd DIR", "the working directory (default: this one)"),
    Option("--output PATH", "a file on the node for the output; %j is the job, and %t or %a the task"),
    Option("--error PATH", "likewise for standard error (default: where --output goes)"),
    Option("--queue-anyway", "queue the job even if no node could run it now"),
    Option("--token TEXT", "submitting the same token again gives the same job"),
)


def job_keywords(arguments: Arguments) -> dict[str, Any]:
    """The given options as the API's keyword arguments."""
    keywords: dict[str, Any] = {
        "token": new_token()
    }  # made here, so that an interrupted command can print it
    for option in JOB_OPTIONS:
        if (values := arguments.values.get(option.name)) is not None:
            keywords[option.name] = values if option.repeats else values[-1] if values else True
    for name in ("after_ok", "after_any"):
        if name in keywords:
            keywords[name] = [job_id(word) for value in keywords[name] for word in value.split(",")]
    if "each" in keywords:
        keywords["each"] = _read_list(keywords["each"])
    return keywords


def mention_unknown_preferences(cluster: Cluster, keywords: dict[str, Any]) -> None:
    """A soft affinity refuses nothing, so a misspelt name would otherwise go unnoticed."""
    for preference in keywords.get("prefer", [])[:_PREFERENCES_CHECKED]:
        try:
            cluster.nodes(preference.partition("=")[0])
        except NotFoundError as error:
            say(f"--prefer: {error}")
        except CoveyError:
            return  # The job is stored, and this note is not worth failing for.


def read_file(path: str, limit: int, what: str) -> bytes:
    """A file that the command line names; `-` is standard input."""
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{what}: cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise RefusedError(f"{what}: {path} is over the limit of {limit >> 20} MiB")
    return data


def _read_list(path: str) -> list[bytes]:
    data = read_file(path, limits.EACH_BYTES, "--each")
    try:
        lines = list_lines(data)
    except ValueError as error:
        raise UsageError(f"--each: {'standard input' if path == '-' else path} {error}") from None
    if padded := next((line for line in lines if line != line.strip()), None):
        shown = os.fsdecode(padded if len(padded) < 80 else padded[:40] + b"..." + padded[-40:])
        say(f"--each: spaces at the start or end of a line are part of the item, as in '{shown}'")
    return lines


def list_lines(data: bytes) -> list[bytes]:
    """Line ends, a byte-order mark and blank lines are an editor's doing. Every other byte is the user's."""
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        raise ValueError("is UTF-16; save it as UTF-8, or convert it with `iconv -f utf-16 -t utf-8`")
    if b"\0" in data:
        raise ValueError("holds NUL bytes, as UTF-16 and `find -print0` make; give one item a line, in UTF-8")
    data = data.removeprefix(b"\xef\xbb\xbf")
    lines = data.split(b"\n" if b"\n" in data else b"\r")
    if b"\r" in data:
        lines = [line.rstrip(b"\r") for line in lines]
    lines = [line for line in lines if line and not line.isspace()]
    if not lines:
        raise ValueError("has no lines, so there is nothing to run")
    return lines
