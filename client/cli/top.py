"""`covey top`: the node and job tables, live."""

import os
import select
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Generator
from contextlib import contextmanager, suppress

from ...protocol.errors import CoveyError, UsageError
from ...protocol.units import format_size, parse_duration
from ..blocking import Cluster
from ..records import JobInfo, Node, NodeUsage, Status
from ..steps import ask
from ..text import printable
from .cluster import node_role, node_state
from .console import connect, write
from .describe import counts_text
from .display import BOLD, COLOURS, DIM, RED, Row, is_coloured, is_terminal, paint, table_lines
from .jobs import JOB_HEADINGS, job_row
from .parsing import Arguments, Option, command

_NODE_HEADINGS = (
    "NODE",
    "STATE",
    "ROLE",
    "RESERVED",
    ">CPUS",
    ">BUSY",
    ">MEMORY",
    ">USED",
    ">TASKS",
    "REASON",
)
_JOBS_READ = 500
_PROBLEMS_SHOWN = 3
_BAR_CELLS = 10


class Picture:
    """The latest that is known. The agent's part and the coordinator's part arrive separately."""

    def __init__(self) -> None:
        self.hint = ""
        self.status: Status | None = None
        self.nodes: list[Node] = []
        self.usage: dict[str, NodeUsage] = {}
        self.unfinished: list[JobInfo] = []
        self.ended: list[JobInfo] = []
        self.job_count = 0
        self.tasks: dict[str, int] = {}  # of all unfinished jobs, by state
        self.errors: dict[str, str] = {}

    def read_agent(self, cluster: Cluster) -> None:
        self.status, self.nodes = cluster.status(), cluster.nodes()

    def read_coordinator(self, cluster: Cluster) -> None:
        totals = cluster.drive(ask({"op": "totals"}))
        self.job_count = totals["jobs"]
        self.tasks = {state: totals["tasks"][state] for state in ("running", "queued", "held")}
        self.usage = {node.name: node for node in cluster.usage()}
        self.unfinished = list(cluster.jobs(limit=_JOBS_READ))
        self.ended = list(cluster.jobs("ended", newest=True, limit=50))

    def lines(self, rows: int, coloured: bool) -> list[str]:
        lines = self._head(coloured)
        order = {"running": 0, "queued": 1}
        jobs = sorted(self.unfinished, key=lambda job: order.get(job.state, 2)) + self.ended
        nodes = sorted(self.nodes, key=lambda node: node_state(node) == "alive")  # trouble first
        room = max(2, rows - len(lines) - 4)
        node_room = min(len(nodes), max(room // 2, room - len(jobs)))
        now = time.time()
        shown = jobs[: max(len(self.unfinished), room - node_room)]  # ended ones only fill spare rows
        unread = max(self.job_count - _JOBS_READ, 0)
        job_rows = [job_row(job, now) for job in shown]
        lines += ["", *_fitted(_NODE_HEADINGS, list(map(self._node_row, nodes)), node_room, coloured)]
        lines += ["", *_fitted(JOB_HEADINGS, job_rows, room - node_room, coloured, unread)]
        return lines[:rows]

    def _head(self, coloured: bool) -> list[str]:
        problems = list(self.errors.values())[:1]
        lines: list[str] = []
        if status := self.status:
            alive = sum(node.state == "alive" for node in self.nodes)
            lines = [
                f"{paint(printable(status.cluster), BOLD, coloured)}  "
                f"{paint(status.health, COLOURS[status.health], coloured)}  "
                f"coordinator {printable(status.coordinator or 'none')}  "
                f"{alive}/{len(self.nodes)} nodes alive  "
                + paint(time.strftime("%H:%M:%S") + self.hint, DIM, coloured),
                f"unfinished jobs: {self.job_count:,}  their tasks: {counts_text(self.tasks) or 'none'}"
                if status.coordinator and self.usage
                else "no news from a coordinator, so reservations and jobs are missing or out of date",
            ]
            problems += status.problems
        return lines + [paint(printable(each), RED, coloured) for each in problems[:_PROBLEMS_SHOWN]]

    def _node_row(self, node: Node) -> Row:
        cells = [""] * 6
        if usage := self.usage.get(node.name):
            cpus = sum(len(each["cpus"]) * each["share"] for each in usage.holdings) / 1000
            filled = min(_BAR_CELLS, round(_BAR_CELLS * cpus / max(1, len(usage.cpus))))
            measured = usage.utilization and usage.utilization["tasks"]
            cells = [
                f"[{'|' * filled:{_BAR_CELLS}}]",
                f"{cpus:g}/{len(usage.cpus)}",
                f"{measured['cpus']:.1f}" if measured else "",
                f"{format_size(sum(each['memory'] for each in usage.holdings))}/{format_size(usage.memory)}",
                format_size(measured["physical_bytes"]) if measured else "",
                str(len(usage.holdings)),
            ]
        return node.name, node_state(node), node_role(node), *cells, node.reason or ""


def _fitted(headings: Row, rows: list[Row], room: int, coloured: bool, unread: int = 0) -> list[str]:
    if len(rows) <= room and not unread:
        return list(table_lines(headings, rows, coloured))
    shown = min(max(0, room - 1), len(rows))
    more = paint(f"and {len(rows) - shown + unread:,} more", DIM, coloured)
    return [*table_lines(headings, rows[:shown], coloured), more]


@contextmanager
def _whole_screen() -> Generator[None]:
    """The alternate screen, with no cursor, and with long lines cut and not wrapped."""
    settings = termios.tcgetattr(0) if os.isatty(0) else None
    write(1, b"\x1b[?1049h\x1b[?25l\x1b[?7l")
    try:
        if settings:
            tty.setcbreak(0)
        yield
    finally:
        write(1, b"\x1b[?7h\x1b[?25h\x1b[?1049l")
        if settings:
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _redraw(*_: object) -> None:
    """Having a handler is enough: the signal rings the bell."""


def _live(cluster: Cluster, picture: Picture, interval: float) -> None:
    news, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def keep_reading(part: str) -> None:
        while True:
            try:
                getattr(picture, part)(cluster)
                picture.errors.pop(part, None)
            except CoveyError as error:
                picture.errors[part] = str(error)
            with suppress(BlockingIOError):
                os.write(bell, b"\0")
            time.sleep(interval)

    for part in ("read_agent", "read_coordinator"):
        threading.Thread(target=keep_reading, args=(part,), daemon=True).start()
    signal.set_wakeup_fd(bell)
    signal.signal(signal.SIGWINCH, _redraw)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # It would leave the shell on the alternate screen.
    with _whole_screen():
        while True:
            ready = select.select([news, 0] if os.isatty(0) else [news], [], [])[0]
            if 0 in ready and os.read(0, 64) in (b"", b"q", b"Q", b"\x1b", b"\x04"):
                return
            with suppress(BlockingIOError):
                os.read(news, 4096)
            lines = picture.lines(os.get_terminal_size(1).lines or 24, is_coloured(sys.stdout))
            sys.stdout.write("\x1b[H" + "\x1b[K\r\n".join(lines) + "\x1b[J")
            sys.stdout.flush()


@command("", Option("--interval DURATION", "between updates (default 1s)"), examples="covey top")
def top(arguments: Arguments) -> None:
    """RESERVED, CPUS and MEMORY are promised to tasks; BUSY and USED are what those tasks really use.
    Without a terminal it prints the tables once.
    """
    interval = parse_duration(arguments.get("interval") or "1s", "--interval")
    if not 0.1 <= interval <= 3600:
        raise UsageError("--interval must be from 0.1s to 1h")
    cluster, picture = connect(), Picture()
    if is_terminal(sys.stdout):
        picture.hint = "  q quits"
        _live(cluster, picture, interval)
    else:
        picture.read_agent(cluster)
        if picture.status and picture.status.coordinator:
            picture.read_coordinator(cluster)
        print(*picture.lines(sys.maxsize, coloured=False), sep="\n")
