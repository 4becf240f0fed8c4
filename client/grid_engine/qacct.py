"""`qacct`: a record for each task that has run, or their sums."""

import signal
import time
from collections.abc import Iterator

from ...protocol.errors import NotFoundError
from ..blocking import Cluster
from ..records import ENDED, JobDetail, Task
from ..text import printable
from . import formats
from .console import Exit, is_pattern, matches, number, show, task_range, unsupported
from .facts import Facts

_USAGE = """usage: qacct [options]
   [-j [job]]       a record for each task of the jobs with this id, name or pattern; else the sums
   [-t range]       only these tasks
   [-o [owner]]     only this user's; the sums by user
   [-h host] [-q queue] [-P project] [-A account]
   [-d days] [-b time] [-e time]     only what started then; a time is [[CC]YY]MMDDhhmm[.SS]"""
_OPTIONAL_VALUE = ("-j", "-o", "-u")
_REQUIRED_VALUE = ("-t", "-h", "-q", "-P", "-A", "-d", "-b", "-e")
_UNMEASURED = "minflt majflt nswap inblock oublock msgsnd msgrcv nsignals nvcsw nivcsw"


def qacct(words: list[str]) -> int:
    if "-help" in words:
        show([_USAGE])
        return 0
    flags = _read(words)
    records = _records(Cluster(), flags)
    if "-j" not in flags:
        show(_sums(records, "-o" in flags))
    elif first := next(records, None):
        show(_record(*first))
        show(line for record in records for line in _record(*record))
    elif wanted := flags["-j"]:
        raise Exit(f"error: job {'name' if number(wanted) is None else 'id'} {wanted} not found")
    return 0


def _read(words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    rest = words[::-1]
    while rest:
        if (flag := rest.pop()) not in _OPTIONAL_VALUE + _REQUIRED_VALUE:
            raise unsupported("qacct", flag)
        value = rest.pop() if rest and not rest[-1].startswith("-") else ""
        if not value and flag in _REQUIRED_VALUE:
            raise Exit(f"qacct: ERROR! {flag} option must have argument")
        flags["-o" if flag == "-u" else flag] = value
    id, dot, tasks = flags.get("-j", "").partition(".")
    return flags | {"-j": id, "-t": tasks} if dot and number(id) is not None else flags


def _moment(text: str) -> float:
    digits, _, seconds = text.partition(".")
    try:
        if len(digits) not in (8, 10, 12):
            raise ValueError
        whole = time.strftime("%Y")[: 12 - len(digits)] + digits + (seconds or "00")
        return time.mktime(time.strptime(whole, "%Y%m%d%H%M%S"))
    except (ValueError, OverflowError):
        raise Exit(f'qacct: "{text}" is no time; write [[CC]YY]MMDDhhmm[.SS]') from None


def _period(flags: dict[str, str]) -> tuple[float, float]:
    days = number(flags["-d"]) if "-d" in flags else float("inf")
    if days is None:
        raise Exit(f'qacct: "{flags["-d"]}" is no number of days')
    begin, end = (_moment(flags[flag]) if flag in flags else None for flag in ("-b", "-e"))
    if begin is not None:
        return begin, begin + days * 86400 if end is None else end
    return (end or time.time()) - days * 86400, end or float("inf")


def _jobs(cluster: Cluster, wanted: str, user: str | None) -> Iterator[JobDetail]:
    if (id := number(wanted)) is None:
        jobs = cluster.job_details("all", user=user, name=None if is_pattern(wanted) else wanted or None)
        return (job for job in jobs if matches(job.name, wanted or "*"))
    try:
        job = cluster.show(id)
    except NotFoundError:
        return iter(())
    return iter([job] if user in (None, job.user) else [])


def _records(cluster: Cluster, flags: dict[str, str]) -> Iterator[tuple[JobDetail, Facts, Task]]:
    begin, end = _period(flags)
    if (indexes := task_range(flags.get("-t", f"0-{2**31}"))) is None:
        raise Exit(f'qacct: "{flags["-t"]}" is no range of tasks; write it like 3 or 1-100')
    for job in _jobs(cluster, flags.get("-j", ""), flags.get("-o") or None):
        if not any(job.counts[state] for state in ENDED) or (job.ended or end) < begin:
            continue
        facts = Facts(job)
        own = {"-q": facts.queue, "-P": job.tags.get("project", ""), "-A": facts.account}
        if all(matches(value, flags.get(flag, "*")) for flag, value in own.items()):
            for task in cluster.tasks(job.id):
                # One that was deleted while it waited has no record.
                ran = task.state in ENDED and (task.node or task.state == "failed")
                wanted = task.index in indexes or not job.array
                on_time = begin <= (task.started or job.submitted) <= end
                if ran and wanted and on_time and matches(task.node or "", flags.get("-h", "*")):
                    yield job, facts, task


def _verdict(task: Task) -> tuple[str, str]:
    """`failed` and `exit_status`. Scripts read just one of them, so both say when a task was cut short."""
    if task.state == "succeeded" or (task.state == "failed" and task.started and task.exit_code):
        return "0    ", f"{task.exit_code:<20}"
    if task.state == "failed" and not task.started:
        return "1   : assumedly before job", f"{task.exit_code or 1:<20}"
    killer = task.signal or signal.SIGKILL
    status = (
        f"{128 + killer:<20} ({signal.strsignal(killer)})" if not task.exit_code else f"{task.exit_code:<20}"
    )
    return "100 : assumedly after job", status


def _wallclock(task: Task) -> float:
    return max(task.ended - task.started, 0) if task.started and task.ended else 0


def _record(job: JobDetail, facts: Facts, task: Task) -> Iterator[str]:
    def padded(value: object) -> str:
        return f"{printable(str(value)):20}"

    failed, exit_status = _verdict(task)
    cpu, peak = f"{task.cpu_seconds or 0:.3f}s", f"{formats.size(task.peak_memory_bytes or 0, 3)}B"
    fields = {
        "qname": padded(facts.queue),
        "hostname": padded(task.node or "UNKNOWN"),
        "group": padded(facts.owner.group),
        "owner": padded(job.user),
        "project": padded(job.tags.get("project", "NONE")),
        "department": padded("defaultdepartment"),
        "jobname": padded(job.name),
        "jobnumber": padded(job.id),
        "taskid": padded(task.index) if job.array else "undefined",
        "account": padded(facts.account),
        "priority": padded(job.priority),
        "qsub_time": time.ctime(job.submitted),
        "start_time": time.ctime(task.started) if task.started else "-/-",
        "end_time": time.ctime(task.ended) if task.ended else "-/-",
        "granted_pe": padded(facts.pe or "NONE"),
        "slots": padded(facts.slots),
        "failed": failed,
        "exit_status": exit_status,
        "ru_wallclock": f"{_wallclock(task):.0f}s",
        "ru_utime": cpu,
        "ru_stime": "0.000s",
        "ru_maxrss": peak,
        **{f"ru_{name}": "0.000B" for name in ("ixrss", "ismrss", "idrss", "isrss")},
        **{f"ru_{name}": padded(0) for name in _UNMEASURED.split()},
        "cpu": cpu,
        "mem": "0.000Bs",
        "io": "0.000B",
        "iow": "0.000s",
        "maxvmem": peak,
        "arid": "undefined",
        "ar_sub_time": "undefined",
        "category": f"-l {printable(job.tags['hard'])}" if "hard" in job.tags else "NONE",
    }
    yield formats.RULE
    yield from (f"{name:12} {value}" for name, value in fields.items())


def _sums(records: Iterator[tuple[JobDetail, Facts, Task]], by_owner: bool) -> Iterator[str]:
    sums: dict[str, tuple[float, float]] = {} if by_owner else {"": (0, 0)}
    for job, _, task in records:
        wallclock, cpu = sums.get(key := printable(job.user) if by_owner else "", (0, 0))
        sums[key] = wallclock + _wallclock(task), cpu + (task.cpu_seconds or 0)
    width = max(map(len, ["OWNER", *sums])) if by_owner else 0
    header = f"{'OWNER' * by_owner:{width}}{'WALLCLOCK':>14}{'CPU':>14}"
    yield from [header] if by_owner else ["Total System Usage", header]
    yield "=" * len(header)
    yield from (
        f"{key:{width}}{wallclock:14.0f}{cpu:14.3f}" for key, (wallclock, cpu) in sorted(sums.items())
    )
