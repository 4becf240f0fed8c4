"""`covey status`, `nodes` and `events`."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

from ...protocol import limits
from ...protocol.errors import NotFoundError
from ...protocol.units import format_size, parse_count
from ..records import Node
from ..text import did_you_mean, printable
from .console import connect
from .display import Row, clock_time, print_fields, print_json, print_json_list, print_table, to_json
from .parsing import JSON, Arguments, Option, command, job_id

_RECENT_EVENTS = 50


@command("", JSON, examples="covey status")
def status(arguments: Arguments) -> None:
    """As the local node sees it, with or without a coordinator. Exits 0 whenever that node answered."""
    cluster = connect()
    found = cluster.status()
    if arguments.has("json"):
        print_json(found)
        return
    states = Counter(node_state(node) for node in cluster.nodes())
    print_fields(
        [
            ("cluster", found.cluster),
            ("health", found.health),
            ("coordinator", found.coordinator or "none"),
            ("voters", ", ".join(found.voters) or "none"),
            ("nodes", ", ".join(f"{n} {state.replace(',', ' and ')}" for state, n in states.most_common())),
            ("this node", found.node),
            (
                "cloud hash",
                f"{found.cloud_hash} ({'all agree' if found.common_knowledge else 'not all agree'})",
            ),
            *(("problem", problem) for problem in found.problems),
        ]
    )


def node_state(node: Node) -> str:
    present = node.state in ("alive", "suspect")
    return ",".join(
        [node.state, *["drained"] * node.drained, *["unhealthy"] * (present and not node.healthy)]
    )


def node_role(node: Node) -> str:
    return "coordinator" if node.coordinator else "voter" if node.voter else node.role


def _node_row(node: Node) -> Row:
    def cell(key: str, show: Any = str) -> str:
        value = node.heartbeat.get(key)
        return "" if value is None else show(value)

    return (
        node.name,
        node_state(node),
        node_role(node),
        node.address,
        cell("cpus_offered"),
        cell("tasks_held"),
        cell("load_average", "{:.2f}".format),
        cell("memory_free_bytes", format_size),
        node.cpu_level or "",
        node.reason or "",
    )


def readable(prefix: str, values: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """A heartbeat's names end in their units."""
    for key, value in values.items():
        name = prefix + key.replace("_", " ")
        if isinstance(value, dict):
            yield from readable(f"{name}: ", cast(dict[str, Any], value))
        elif value is None:
            yield name, "unknown"
        elif isinstance(value, bool):
            yield name, "yes" if value else "no"
        elif key.endswith("_bytes"):
            yield name.removesuffix(" bytes"), format_size(value)
        elif key.endswith("_bytes_per_second"):
            yield name.removesuffix(" bytes per second"), f"{format_size(value)}/s"
        elif key in ("started", "time", "sampled"):
            yield name, clock_time(value)
        else:
            yield name, round(value, 2) if isinstance(value, float) else value


@command(
    "[NODE]",
    JSON,
    examples="""
    covey nodes
    covey nodes gpu1
    """,
)
def nodes(arguments: Arguments) -> None:
    """With a name, it shows that node's whole heartbeat."""
    cluster = connect()
    name = arguments.words[0] if arguments.words else None
    found = cluster.nodes(name)
    if name is not None and not found:
        hint = did_you_mean(name, [node.name for node in cluster.nodes()])
        raise NotFoundError(f"there is no node '{name}'{hint or '; `covey nodes` lists them'}")
    if arguments.has("json"):
        print_json_list(found)
    elif name is None:
        headings = (
            "NAME",
            "STATE",
            "ROLE",
            "ADDRESS",
            ">CPUS",
            ">TASKS",
            ">LOAD",
            ">FREE",
            "CPU LEVEL",
            "REASON",
        )
        print_table(headings, map(_node_row, found))
    else:
        for at, node in enumerate(found):
            print(end="\n" * bool(at))
            head = {"name": node.name, "state": node_state(node), "reason": node.reason}
            head |= {"role": node_role(node), "address": node.address}
            print_fields([*head.items(), *readable("", node.heartbeat)])


@command(
    "",
    Option("-f --follow", "go on printing new events; with --json, one object a line"),
    Option("--job JOB", "only this job's"),
    Option("--last N", f"how many past events (default {_RECENT_EVENTS})"),
    JSON,
    examples="""
    covey events --follow
    covey events --job 12
    """,
)
def events(arguments: Arguments) -> None:
    job, follow = arguments.get("job"), arguments.has("follow")
    chosen = None if job is None else job_id(job)
    last = parse_count(arguments.get("last") or _RECENT_EVENTS, "--last", 0, limits.PAGE_ROWS)
    found = connect().events(job=chosen, last=last, follow=follow)
    if arguments.has("json") and not follow:
        print_json_list(found)
        return
    for event in found:
        print(
            to_json(event) if arguments.has("json") else f"{clock_time(event.time)}  {printable(event.text)}"
        )
        if follow:
            sys.stdout.flush()
