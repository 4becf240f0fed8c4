"""What the page may ask. Each answer costs the cluster a page of rows at most, whatever the queue's size."""

import asyncio
import time
from base64 import b64encode
from typing import Any

from ...protocol.errors import NotFoundError, UsageError
from ...protocol.units import format_cpu_list, parse_count, quote
from .. import calls
from ..aio import AsyncCluster
from ..cli.cluster import readable
from ..cli.jobs import grouped_reasons, job_fields
from ..records import JobDetail, Task
from ..steps import ask
from .picture import Load
from .tail import read_tail
from .watch import Watch

JOB_ROWS = 25
TASK_ROWS = 100
EVENT_ROWS = 40
_REASON_GROUPS = 12
_ITEM_CHARS = 500
_LARGEST = 2**62
_ACTIONS = ("cancel", "hold", "release", "retry")
_SERIES = ("time", *Load._fields, "queued")


class Query:
    def __init__(self, values: dict[str, str]) -> None:
        self.text = values.get

    def optional(self, name: str) -> int | None:
        return None if self.text(name) is None else self.number(name)

    def number(self, name: str, default: int | None = None, lowest: int = 0) -> int:
        if (value := self.text(name, default)) is None:
            raise UsageError(f"{name} is missing")
        return parse_count(value, name, lowest, _LARGEST)

    def choice(self, name: str, choices: Any) -> Any:
        if (value := self.text(name)) not in choices:
            raise UsageError(f"{name} is one of {', '.join(choices)}, not {quote(value or '')}")
        return value


def position(job: JobDetail, index: int) -> int:
    """How many of the job's tasks have a lower index."""
    return sum(min(count, max(0, -((first - index) // step))) for first, count, step in job.array)


def _task_row(task: Task) -> dict[str, Any]:
    row = task.as_dict() | {"cpus": format_cpu_list(task.cpus), "cores": None}
    if task.item and len(task.item) > _ITEM_CHARS:
        row["item"] = task.item[:_ITEM_CHARS] + "…"
    return row


class Answers:
    def __init__(self, cluster: AsyncCluster, watch: Watch) -> None:
        self._cluster, self._watch = cluster, watch

    async def cluster(self, query: Query) -> object:
        """Asks the cluster nothing. The map is left out if the page has this version."""
        watch, now = self._watch, time.time()
        watch.look()
        return {
            "now": now,
            "status": watch.status and watch.status.as_dict(),
            "error": watch.error,
            "overdue": watch.overdue,
            "totals": watch.totals,
            "load": watch.load and watch.load._asdict(),
            "series": _SERIES,
            "history": watch.history.last(query.number("span", 300, lowest=1), now),
            "version": watch.version,
            "map_rest": watch.map_rest,
            "map": None if query.optional("version") == watch.version else watch.map,
        }

    async def node(self, query: Query) -> object:
        if not (name := query.text("name")):
            raise UsageError("name is missing")
        if not (found := await self._cluster.nodes(name)):
            raise NotFoundError(f"there is no node {quote(name)}")
        node = min(found, key=lambda node: node.state == "refused")
        facts = {"address": node.address, "cpu level": node.cpu_level}
        holdings = usage.holdings if (usage := self._watch.usages.get(node.name)) else []
        return {
            "name": node.name,
            "fields": [(key, str(value)) for key, value in (*facts.items(), *readable("", node.heartbeat))],
            "tasks": [each | {"cpus": format_cpu_list(each["cpus"])} for each in holdings],
        }

    async def events(self, query: Query) -> object:
        found = self._cluster.events(job=query.optional("job"), last=EVENT_ROWS)
        return [event.as_dict() async for event in found]

    async def jobs(self, query: Query) -> object:
        found = self._cluster.jobs(
            query.choice("which", ("unfinished", "ended", "all")),
            user=query.text("user"),
            name=query.text("name"),
            newest=bool(query.text("newest")),
            after=query.number("after", 0),
            limit=JOB_ROWS + 1,
        )
        rows = [job.as_dict() async for job in found]
        return {"jobs": rows[:JOB_ROWS], "more": len(rows) > JOB_ROWS}

    async def job(self, query: Query) -> object:
        """With a page of tasks: that `from` a position, or the one with the task of that `index`."""
        id, index = query.number("id"), query.optional("index")
        job = await self._cluster.show(id)
        size = sum(job.counts.values())
        start = query.number("from", 0) if index is None else position(job, index)
        start = min(start, max(size - 1, 0)) // TASK_ROWS * TASK_ROWS
        tasks = self._cluster.drive(ask({"op": "tasks", "job": id, "cursor": start, "limit": TASK_ROWS}))
        why, page = await asyncio.gather(self._cluster.drive(calls.why(id)), tasks)
        groups = [line.strip().partition(": ")[::2] for line in grouped_reasons(why.nodes)]
        plain = "id", "name", "user", "state", "counts", "submitted", "started", "ended", "waiting_for"
        return {key: getattr(job, key) for key in plain} | {
            "mine": job.argv is not None,
            "fields": [(key, str(value)) for key, value in job_fields(job) if value not in (None, "")],
            "why": why.summary,
            "reasons": groups[:_REASON_GROUPS],
            "more_reasons": len(groups[_REASON_GROUPS:]),
            "first_running": job.running[0][0] if job.running else None,
            "first_failure": job.failure and job.failure.index,
            "size": size,
            "from": start,
            "page": TASK_ROWS,
            "tasks": [_task_row(Task(fields)) for fields in page["tasks"]],
        }

    async def log(self, query: Query) -> object:
        place = (
            query.number("job"),
            query.number("task"),
            query.choice("stream", ("both", "stdout", "stderr")),
        )
        tail = await self._cluster.drive(
            read_tail(*place, query.number("attempt", 0), query.optional("cursor"))
        )
        return vars(tail) | {"pieces": [(stream, b64encode(data).decode()) for stream, data in tail.pieces]}

    async def control(self, query: Query) -> object:
        (error,) = await self._cluster.control(query.choice("action", _ACTIONS), [query.number("job")])
        if error:
            raise error
        return {}
