"""`qhost`."""

from collections import Counter
from collections.abc import Iterator

from ..blocking import Cluster
from ..text import printable
from . import formats, hosts, rows, table
from .console import Exit, listed, matches, show, unsupported, value_of
from .formats import escaped, field
from .hosts import Host
from .resources import QUEUE_LABEL

_USAGE = """usage: qhost [options]
   [-h host,...]        only these hosts
   [-q]                 with their queues
   [-j] [-u user,...]   with their jobs; only these users'
   [-F [name,...]]      with their topology, labels and free resources
   [-xml]"""
_COLUMNS = {
    "arch_string": ("ARCH", "<12"),
    "num_proc": ("NCPU", ">4"),
    "m_socket": ("NSOC", ">4"),
    "m_core": ("NCOR", ">4"),
    "m_thread": ("NTHR", ">4"),
    "load_avg": ("LOAD", ">5"),
    "mem_total": ("MEMTOT", ">7"),
    "mem_used": ("MEMUSE", ">7"),
    "swap_total": ("SWAPTO", ">7"),
    "swap_used": ("SWAPUS", ">7"),
}
_GLOBAL = dict.fromkeys(_COLUMNS, "-")
_JOBS_HEADER = (
    "job-ID  prior   name       user         state submit/start at     queue      master ja-task-ID "
)


def qhost(words: list[str]) -> int:
    flags: dict[str, list[str]] = {}
    rest = iter(words)
    for word in rest:
        if word in ("-h", "-u"):
            flags[word] = listed(value_of("qhost", word, rest))
        elif word in ("-q", "-j", "-F", "-xml", "-help"):
            flags[word] = []
        elif list(flags)[-1:] == ["-F"] and not word.startswith("-"):
            flags["-F"] += listed(word)
        else:
            raise unsupported("qhost", word)
    if "-help" in flags:
        show([_USAGE])
        return 0
    if "-xml" in flags and (other := sorted(flags.keys() & {"-j", "-u"})):
        raise unsupported("qhost", f"-xml {other[0]}")
    cluster = Cluster()
    workers = hosts.workers(cluster)
    if names := [name.lower() for name in flags.get("-h", ())]:
        workers = [host for host in workers if any(matches(host.name.lower(), name) for name in names)]
        if not workers:
            raise Exit(f'error: can\'t resolve hostname "{names[0]}"')
    held = _resources_held(cluster, workers) if "-F" in flags else {}
    if "-xml" in flags:
        show(_xml(workers, flags, held))
        return 0
    jobs: dict[str, list[table.Line]] = {}
    if "-j" in flags or "-u" in flags:
        for line in table.running(rows.given(cluster, _job_ids(workers)).values()):
            if any(matches(line[0].user, user) for user in flags.get("-u", ["*"])):
                jobs.setdefault(line[3], []).append(line)
    show(_text(workers, flags, jobs, held))
    return 0


def _job_ids(workers: list[Host]) -> list[int]:
    return sorted({holding["job"] for host in workers for holding in host.usage.holdings})


def _resources_held(cluster: Cluster, workers: list[Host]) -> dict[int, dict[str, int]]:
    """By a task of each job, where there are resources to hold."""
    ids = _job_ids([host for host in workers if host.usage.resources])
    return {id: dict(cluster.show(id).needs.get("resources", ())) for id in ids}


def _resources(host: Host, wanted: list[str], held: dict[int, dict[str, int]]) -> list[tuple[str, str, str]]:
    """Kind, name and value."""
    usage, taken = host.usage, Counter[str]()
    for holding in usage.holdings:
        taken.update(held.get(holding["job"], {}))
    busy = {cpu for holding in usage.holdings for cpu in holding["cpus"]}
    found = [
        ("hl", "m_topology", hosts.topology(usage)),
        ("hl", "m_topology_inuse", hosts.topology(usage, busy)),
        *(("hl", name.removesuffix("_string"), value) for name, value in host.values().items()),
        *(("hf", name, value) for name, value in usage.labels if value != QUEUE_LABEL),
        *(("hc", name, f"{count - taken[name]:f}") for name, count in usage.resources),
    ]
    return [each for each in found if not wanted or each[1] in wanted]


def _row(name: str, values: dict[str, str]) -> str:
    return f"{field(name, 23)} " + " ".join(format(values[key], form) for key, (_, form) in _COLUMNS.items())


def _text(
    workers: list[Host],
    flags: dict[str, list[str]],
    jobs: dict[str, list[table.Line]],
    held: dict[int, dict[str, int]],
) -> Iterator[str]:
    header = _row("HOSTNAME", {key: title for key, (title, _) in _COLUMNS.items()})
    yield from (header, "-" * len(header), _row("global", _GLOBAL))
    for host in workers:
        yield _row(host.name, host.values())
        for at, (kind, name, value) in enumerate(
            _resources(host, flags["-F"], held) if "-F" in flags else ()
        ):
            yield printable(f"   {'' if at else ' Host Resource(s):      '}{kind}:{name}={value}")
        for queue in host.queues if "-q" in flags else ():
            yield f"   {field(queue, 20)} BI    {f'0/{host.used}/{host.slots}':13} {host.states}"
        if host.name in jobs:
            yield from (f"   {_JOBS_HEADER}", f"   {'-' * (len(_JOBS_HEADER) - 1)}")
        for line in jobs.get(host.name, ()):
            yield f"   {table.lead(line)} {field(table.instance(line), 10)} MASTER {line[4] or '       '}"


def _xml(workers: list[Host], flags: dict[str, list[str]], held: dict[int, dict[str, int]]) -> Iterator[str]:
    yield formats.XML_START
    yield f'<qhost xmlns:xsd="{formats.SCHEMAS}/qhost/qhost.xsd">'
    for host in None, *workers:
        yield f" <host name='{escaped(host.name) if host else 'global'}'>"
        for name, value in (host.values() if host else _GLOBAL).items():
            yield f"   <hostvalue name='{name}'>{value}</hostvalue>"
        for kind, name, value in _resources(host, flags["-F"], held) if host and "-F" in flags else ():
            attributes = f"name='{escaped(name)}' dominance='{kind}'"
            yield f"   <resourcevalue {attributes}>{escaped(value)}</resourcevalue>"
        if host and "-q" in flags:
            values = {"qtype_string": "BI", "slots_used": host.used, "slots": host.slots, "slots_resv": 0}
            for queue in map(escaped, host.queues):
                yield f" <queue name='{queue}'>"
                for name, value in (values | {"state_string": host.states}).items():
                    yield f"   <queuevalue qname='{queue}' name='{name}'>{value}</queuevalue>"
                yield " </queue>"
        yield " </host>"
    yield "</qhost>"
