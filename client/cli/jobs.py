"""`covey jobs`, `show`, `tasks` and `why`."""

import os
import shlex
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

from ...protocol.units import format_cpu_list, format_duration, format_size, parse_count
from ..records import JobDetail, JobInfo, Task
from ..text import printable
from .console import connect
from .describe import STATES, counts_text, failure_text, finished, signal_name
from .display import Row, clock_time, print_fields, print_json, print_json_list, print_table
from .parsing import JSON, Arguments, Option, command, job_and_task, job_id

JOB_HEADINGS = (">ID", "NAME", "USER", "STATE", ">DONE", ">TIME", "TASKS")
_NAMES_SHOWN = 8


def _elapsed(started: float | None, ended: float | None, now: float) -> str:
    return "" if started is None else format_duration((ended or now) - started)


def job_row(job: JobInfo, now: float) -> Row:
    total = sum(job.counts.values())
    done = f"{finished(job.counts)}/{total}"
    mixed = counts_text(job.counts) if job.counts.get(job.state) != total else ""
    return str(job.id), job.name, job.user, job.state, done, _elapsed(job.started, job.ended, now), mixed


@command(
    "",
    Option("-a --all", "ended jobs too"),
    Option("--user NAME", "only this user's"),
    Option("--name NAME", "only jobs of this name"),
    Option("--last N", "only the newest N"),
    JSON,
    examples="""
    covey jobs
    covey jobs --all --last 20
    """,
)
def jobs(arguments: Arguments) -> None:
    """Unfinished jobs, oldest first."""
    last = arguments.get("last")
    limit = None if last is None else parse_count(last, "--last", 1)
    found: Iterable[JobInfo] = connect().jobs(
        "all" if arguments.has("all") else "unfinished",
        user=arguments.get("user"),
        name=arguments.get("name"),
        newest=limit is not None,
        limit=limit,
    )
    if limit is not None:
        found = reversed(list(found))
    if arguments.has("json"):
        print_json_list(found)
    else:
        now = time.time()
        print_table(JOB_HEADINGS, (job_row(job, now) for job in found))


def some_of(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _span_text(first: int, count: int, step: int) -> str:
    last = first + (count - 1) * step
    return str(first) if count == 1 else f"{first}-{last}" + f":{step}" * (step != 1)


def _needs_fields(needs: dict[str, Any]) -> list[tuple[str, object]]:
    def pairs(key: str) -> str:
        return ", ".join(f"{name}={value}" for name, value in needs.get(key, ()))

    millicpus = needs.get("millicpus", 1000)
    return [
        ("cpus", f"{millicpus / 1000:g}" if millicpus else "all"),
        ("memory", format_size(needs["memory"]) if needs.get("memory") else None),
        ("gpus", needs.get("gpus") or None),
        ("resources", pairs("resources")),
        ("binding", needs.get("binding")),
        ("cpu level", needs.get("cpu_level")),
        ("requires", pairs("labels")),
        ("only on", some_of(needs.get("hosts", []))),
        ("prefers", pairs("prefer")),
    ]


def job_fields(job: JobDetail) -> list[tuple[str, object]]:
    def path(value: bytes | None) -> str | None:
        return os.fsdecode(value) if value else None

    def ids(values: list[int]) -> str:
        return some_of([str(value) for value in values])

    return [
        ("job", job.id),
        ("name", job.name),
        ("user", job.user),
        ("state", job.state),
        ("tasks", counts_text(job.counts)),
        ("failure", failure_text(job) if job.failure else None),
        ("command", job.argv and shlex.join(map(os.fsdecode, job.argv))),
        ("directory", path(job.cwd)),
        ("output", path(job.output)),
        ("error", path(job.error)),
        ("array", some_of([_span_text(*span) for span in job.array])),
        ("at once", job.limit or None),
        ("hosts", job.gang or None),
        *_needs_fields(job.needs),
        ("priority", job.priority or None),
        ("time limit", job.time_limit and format_duration(job.time_limit)),
        ("retries", job.retries or None),
        (
            "rerun lost",
            f"{job.rerun_lost}, after {format_duration(job.lost_after)}" if job.rerun_lost else None,
        ),
        ("after ok", ids(job.after_ok)),
        ("after any", ids(job.after_any)),
        ("waiting for", ids(job.waiting_for)),
        ("nodes", some_of([site.name for site in job.sites])),
        ("submitted", clock_time(job.submitted)),
        ("started", clock_time(job.started)),
        ("ended", clock_time(job.ended)),
        ("time", _elapsed(job.started, job.ended, time.time())),
    ]


@command("JOB", JSON, examples="covey show 12")
def show(arguments: Arguments) -> None:
    job = job_id(arguments.words[0])
    cluster = connect()
    detail = cluster.show(job)
    if arguments.has("json"):
        print_json(detail)
    else:
        waits = detail.counts.get("queued") or detail.counts.get("held")
        print_fields([*job_fields(detail), ("why", cluster.why(job).summary if waits else None)])


def _task_row(task: Task, now: float, with_item: bool) -> Row:
    return (
        str(task.index),
        *([task.item or ""] if with_item else []),
        task.state,
        task.node or "",
        str(task.attempt or ""),
        signal_name(task.signal) if task.signal else "" if task.exit_code is None else str(task.exit_code),
        format_cpu_list(task.cpus),
        _elapsed(task.started, task.ended, now) if task.ended or task.state == "running" else "",
        "" if task.cpu_seconds is None else format_duration(task.cpu_seconds),
        "" if task.peak_memory_bytes is None else format_size(task.peak_memory_bytes),
        task.reason or "",
    )


@command(
    "JOB[.TASK]",
    Option("--state STATE...", "only tasks in this state", STATES),
    JSON,
    examples="""
    covey tasks 12
    covey tasks --state failed --json 12
    """,
)
def tasks(arguments: Arguments) -> None:
    job, index = job_and_task(arguments.words[0])
    cluster = connect()
    found = cluster.tasks(job) if index is None else [cluster.task(job, index)]
    states = arguments.values.get("state", STATES)
    chosen = (task for task in found if task.state in states)
    if arguments.has("json"):
        print_json_list(chosen)
        return
    first = next(chosen, None)
    with_item = first is not None and first.item is not None
    headings = [
        ">TASK",
        *["ITEM"] * with_item,
        "STATE",
        "NODE",
        ">TRY",
        ">EXIT",
        "CPUS",
        ">TIME",
        ">CPU TIME",
    ]
    now = time.time()
    rows = (_task_row(task, now, with_item) for task in chain([first] if first else [], chosen))
    print_table([*headings, ">MEMORY", "REASON"], rows)


def grouped_reasons(nodes: dict[str, list[str]]) -> list[str]:
    """A line for each set of nodes that have the same reasons, the largest first."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, reasons in nodes.items():
        groups.setdefault(tuple(reasons), []).append(name)
    return [
        f"  {some_of(names)}: {'; '.join(reasons) or 'could run it'}"
        for reasons, names in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


@command("JOB", JSON, examples="covey why 12")
def why(arguments: Arguments) -> None:
    """One line, and then each node's reasons."""
    job = job_id(arguments.words[0])
    explanation = connect().why(job)
    if arguments.has("json"):
        print_json(explanation)
    else:
        print(*map(printable, [explanation.summary, *grouped_reasons(explanation.nodes)]), sep="\n")
