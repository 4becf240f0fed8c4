"""`qstat`. It prints nothing until it has the whole queue, so a table is never cut short by an outage."""

import gc
from collections.abc import Iterable, Iterator
from itertools import chain

from ..blocking import Cluster
from . import hosts, rows, table
from .console import Exit, listed, matches, me, show, unsupported, value_of
from .formats import field
from .resources import ALL_QUEUE
from .table import Line

_USAGE = """usage: qstat [options]
   [-u user,...]       these users' jobs; '*' for everybody's. Default: yours
   [-s {p|r|z|h|a}]    pending, running, ended or held jobs
   [-q queue,...]      jobs of these queues
   [-g d]              each pending task on a line of its own
   [-g c]              a summary of the queues
   [-r]                with full names
   [-f] [-ne]          by queue instance; without the empty ones
   [-j job,...]        all about these jobs
   [-xml]"""
_STATES = {"p": {"qw", "hqw", "Eqw"}, "r": {"r"}, "s": set[str](), "z": {"z"}, "h": {"hqw"}}
_STATES["a"] = _STATES["p"] | _STATES["r"]
_PENDING = ["", "#" * 76, " - PENDING JOBS" * 5, "#" * 76]


class _Query:
    def __init__(self, words: list[str]) -> None:
        self.users: list[str] = []
        self.queues: list[str] = []
        self.jobs: list[str] = []
        self.states = _STATES["a"]
        self.switches: set[str] = set()
        rest, lists = iter(words), {"-u": self.users, "-q": self.queues, "-j": self.jobs}
        for word in rest:
            if word in lists:
                lists[word] += listed(value_of("qstat", word, rest))
            elif word == "-s":
                if not set(letters := value_of("qstat", word, rest)) <= _STATES.keys() or "ha" in letters:
                    raise unsupported("qstat", f"-s {letters}")
                self.states = {state for letter in letters for state in _STATES[letter]}
            elif word == "-g":
                if (grouping := value_of("qstat", word, rest)) not in ("c", "d"):
                    raise unsupported("qstat", f"-g {grouping}")
                self.switches.add(f"-g {grouping}")
            elif word in ("-f", "-ne", "-r", "-xml", "-help"):
                self.switches.add(word)
            else:
                raise unsupported("qstat", word)
        if "-xml" in self.switches and (other := sorted(self.switches & {"-f", "-g c"})):
            raise unsupported("qstat", f"-xml {other[0]}")
        self.users = self.users or [me()]

    def admits(self, queue: str, host: str) -> bool:
        """A job that has no host yet may get any."""
        wanted = (each.partition("@") for each in self.queues or ["*"])
        return any(
            matches(queue, name) and (not at or not host or matches(host, at)) for name, _, at in wanted
        )

    def among(self, lines: Iterable[Line]) -> Iterable[Line]:
        if not self.queues:
            return lines
        return (line for line in lines if self.admits(line[0].queue or ALL_QUEUE, line[3]))


def qstat(words: list[str]) -> int:
    query = _Query(words)
    if "-help" in query.switches:
        show([_USAGE])
        return 0
    gc.disable()  # It would walk a long queue again and again, and the process is about to end.
    cluster = Cluster()
    if query.jobs:
        from .report import describe

        return describe(cluster, query.jobs, "-xml" in query.switches)
    if "-j" in words:
        raise Exit("qstat: ERROR! -j option must have argument")
    if "-g c" in query.switches:
        show(_summary(hosts.workers(cluster), query))
        return 0
    started, others = map(query.among, _lines(cluster, query))
    if "-xml" in query.switches:
        show(table.xml(started, others))
    elif "-f" in query.switches:
        show(_by_instance(hosts.workers(cluster), started, others, query))
    else:
        show(table.text(chain(started, others), "-r" in query.switches))
    return 0


def _lines(cluster: Cluster, query: _Query) -> tuple[Iterable[Line], Iterable[Line]]:
    """Ended jobs are asked for last, so one that ends meanwhile is not missed. Nor is it listed twice."""
    states, users = query.states, query.users
    live = rows.unfinished(cluster, users, placed=states == {"r"}) if states - {"z"} else []
    if "z" in states:
        state, over = "z", rows.ended(cluster, users)
    else:
        state, over = "Eqw", rows.unstarted(cluster, users) if "Eqw" in states else []
    if over:
        ids = {row.id for row in live}
        over = [row for row in over if row.id not in ids]
    waiting = table.waiting(live, states, "-g d" in query.switches)
    return table.running(live) if "r" in states else [], chain(waiting, table.over(over, state))


def _by_instance(
    workers: list[hosts.Host], started: Iterable[Line], others: Iterable[Line], query: _Query
) -> Iterator[str]:
    full_names = "-r" in query.switches
    lines: dict[str, list[Line]] = {}
    for line in started:
        lines.setdefault(table.instance(line), []).append(line)
    yield "queuename                      qtype resv/used/tot. load_avg arch          states"
    instances = [(queue, host) for host in workers for queue in host.queues]
    for queue, host in sorted(instances, key=lambda pair: pair[0]):
        name = f"{queue}@{host.name}"
        if query.admits(queue, host.name) and (name in lines or "-ne" not in query.switches):
            slots, load = f"0/{host.used}/{host.slots}", "-NA-" if host.load == "-" else host.load
            yield "-" * 81
            yield f"{field(name, 30)} BI    {slots:14} {load:8} {host.arch:13} {host.states}"
            yield from table.entries(lines.pop(name, ()), False, full_names)
    # Left over: jobs on a node that has since lost the queue's label.
    pending = table.entries(chain(*lines.values(), others), False, full_names)
    if (first := next(pending, None)) is not None:
        yield from chain(_PENDING, [first], pending)


def _summary(workers: list[hosts.Host], query: _Query) -> Iterator[str]:
    yield "CLUSTER QUEUE                   CQLOAD   USED    RES  AVAIL  TOTAL aoACDS  cdsuE"
    yield "-" * 80
    for queue in sorted({queue for host in workers for queue in host.queues}):
        if members := [host for host in workers if queue in host.queues and query.admits(queue, host.name)]:
            loads = [
                float(host.load) / int(host.values()["num_proc"]) for host in members if host.load != "-"
            ]
            counts = (
                *(sum(host.used for host in members), 0),
                sum(host.slots - host.used for host in members if not host.states),
                sum(host.slots for host in members),
                sum(host.slots for host in members if host.states == "a"),
                sum(host.slots for host in members if host.states not in ("", "a")),
            )
            load = f"{sum(loads) / len(loads):.2f}" if loads else "-NA-"
            yield f"{field(queue, 30)} {load:>7}" + "".join(f" {count:6}" for count in counts)
