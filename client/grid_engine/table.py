"""The lines of qstat's listings, as text and as XML."""

from collections.abc import Iterable, Iterator

from ..text import printable
from . import formats
from .formats import element, escaped, field
from .resources import ALL_QUEUE
from .rows import Row, range_text, ranges

Line = tuple[Row, str, float, str, str]  # job, state, since when, node, tasks

_HEADER = (
    "job-ID  prior   name       user         state submit/start at     "
    "queue                          slots ja-task-ID "
)
_XML_STATES = {"r": "running", "z": "zombie"}


def running(rows: Iterable[Row]) -> list[Line]:
    return [
        (row, "r", since, node, str(index) if row.array else "")
        for row in rows
        if row.running
        for index, node, since in row.running
    ]


def waiting(rows: Iterable[Row], states: set[str], singly: bool) -> Iterator[Line]:
    """Those that may start come first, by priority. A job that is no array has one line."""
    pending = [row for row in rows if row.queued or row.held]
    for row in sorted(pending, key=lambda row: (row.blocked or not row.queued, -row.priority)):
        if not row.array:
            if (state := "hqw" if row.held or row.blocked else "qw") in states:
                yield row, state, row.submitted, "", ""
            continue
        free, held = ([], sorted(row.queued + row.held)) if row.blocked else (row.queued, row.held)
        for state, spans in ("qw", free), ("hqw", held):
            if spans and state in states:
                parts = ranges(spans)
                texts = (
                    (str(at) for part in parts for at in part)
                    if singly
                    else [",".join(map(range_text, parts))]
                )
                yield from ((row, state, row.submitted, "", text) for text in texts)


def over(rows: Iterable[Row], state: str) -> list[Line]:
    return [(row, state, row.submitted, "", "") for row in sorted(rows, key=lambda row: row.id)]


def instance(line: Line) -> str:
    return line[3] and f"{line[0].queue or ALL_QUEUE}@{line[3]}"


def _priority(row: Row, state: str) -> str:
    if state not in ("r", "qw"):
        return "0.00000"
    return f"{min(max(0.5 + row.priority / 2048, 0), 1):.5f}" if row.priority else "0.50000"


def lead(line: Line) -> str:
    """What every table of jobs starts with."""
    row, state = line[0], line[1]
    who = f"{field(row.name, 10)} {field(row.user, 12)}"
    return f"{row.id:7} {_priority(row, state)} {who} {state:5} {formats.table_time(int(line[2]))}"


def entries(lines: Iterable[Line], queues: bool, full_names: bool) -> Iterator[str]:
    for line in lines:
        queue = f" {field(instance(line), 30)}" if queues else ""
        yield f"{lead(line)}{queue} {formats.slots(line[0].millicpus):5} {line[4] or '       '}"
        if full_names:
            yield f"       Full jobname:     {printable(line[0].name)}"


def text(lines: Iterable[Line], full_names: bool) -> Iterator[str]:
    """Without a job there is no header."""
    rest = entries(lines, True, full_names)
    if (first := next(rest, None)) is not None:
        yield from (_HEADER, "-" * (len(_HEADER) - 1), first)
        yield from rest


def xml(started: Iterable[Line], others: Iterable[Line]) -> Iterator[str]:
    yield formats.XML_START
    yield f'<job_info  xmlns:xsd="{formats.SCHEMAS}/qstat/qstat.xsd">'
    for section, lines in ("queue_info", started), ("job_info", others):
        yield f"  <{section}>"
        yield from map(_job_list, lines)
        yield f"  </{section}>"
    yield "</job_info>"


def _job_list(line: Line) -> str:
    row, state, since, _, tasks = line
    when = "JAT_start_time" if state == "r" else "JB_submission_time"
    last = f"{element(3, 'tasks', tasks)}\n" if tasks else ""
    return f"""\
    <job_list state="{_XML_STATES.get(state, "pending")}">
      <JB_job_number>{row.id}</JB_job_number>
      <JAT_prio>{_priority(row, state)}</JAT_prio>
      <JB_name>{escaped(row.name)}</JB_name>
      <JB_owner>{escaped(row.user)}</JB_owner>
      <state>{state}</state>
      <{when}>{formats.xml_time(int(since))}</{when}>
      <queue_name>{escaped(instance(line))}</queue_name>
      <slots>{formats.slots(row.millicpus)}</slots>
{last}    </job_list>"""
