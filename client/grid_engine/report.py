"""`qstat -j`."""

import time
from collections.abc import Iterator

from ...protocol.errors import NotFoundError
from ..blocking import Cluster
from ..records import JobDetail
from ..text import printable
from . import formats, hosts, rows
from .console import Exit, number, show
from .facts import Facts
from .formats import element

_JAT_RUNNING = 128


def describe(cluster: Cluster, wanted: list[str], xml: bool) -> int:
    ids: list[int] = []
    for word in wanted:
        id = number(word.partition(".")[0])
        ids += [id] if id is not None else [row.id for row in rows.unfinished(cluster, ["*"], word)]
    found = rows.given(cluster, ids)
    owners = sorted({row.user for row in found.values() if row.ended})
    failed = {row.id for row in rows.unstarted(cluster, owners)}
    jobs = [cluster.show(id) for id, row in found.items() if not row.ended or id in failed]
    if xml:
        show(list(_xml(cluster, jobs) if jobs else _unknown_xml(wanted)))
    elif jobs:
        show([line for job in jobs for line in _text(cluster, job)])
    else:
        raise Exit(f"Following jobs do not exist: \n{', '.join(wanted)}")
    return 0


def _reasons(cluster: Cluster, job: JobDetail) -> list[str]:
    why = cluster.why(job.id)
    return [why.summary, *(f"{node} {reason}" for node, reasons in why.nodes.items() for reason in reasons)]


def _bindings(cluster: Cluster, job: JobDetail, bound: bool) -> Iterator[tuple[int, str]]:
    usage = {host.name: host for host in cluster.usage()} if bound and job.running else {}
    for index, node, _ in job.running:
        try:
            cpus = cluster.task(job.id, index).cpus if node in usage else None
        except NotFoundError:
            cpus = None
        yield index if job.array else 1, hosts.topology(usage[node], cpus) if cpus else "NONE"


def _text(cluster: Cluster, job: JobDetail) -> Iterator[str]:
    facts, tags = Facts(job), job.tags
    fields: dict[str, object] = {
        "job_number": job.id,
        "exec_file": f"job_scripts/{job.id}",
        "submission_time": time.ctime(job.submitted),
        "owner": job.user,
        **facts.owner._asdict(),
        "sge_o_log_name": job.user,
        "account": facts.account,
        "cwd": facts.cwd,
        "hard resource_list": tags.get("hard"),
        "soft resource_list": tags.get("soft"),
        "notify": str(facts.notify).upper(),
        "job_name": job.name,
        "priority": job.priority or None,
        "jobshare": 0,
        "hard_queue_list": tags.get("queue"),
        "job_args": ",".join(facts.command[1:]) or None,
        "script_file": "".join(facts.command[:1]) or None,
        "parallel environment": f"{facts.pe} range: {facts.pe_range}" if facts.pe else None,
        "jid_predecessor_list": ",".join(map(str, job.waiting_for)) or None,
        "project": tags.get("project"),
        "job-array tasks": ",".join(f"{at[0]}-{at[-1]}:{at.step}" for at in rows.ranges(job.array)) or None,
        "maximum concurrency": job.limit or None,
        "binding": facts.binding or "NONE",
        "job_type": "binary" if facts.binary else "NONE",
    }
    fields |= {f"binding {index:7}": cores for index, cores in _bindings(cluster, job, bool(facts.binding))}
    if job.done and job.failure:
        fields[f"error reason {job.failure.index or 1:4}"] = job.failure.reason
    first, *more = _reasons(cluster, job)
    fields["scheduling info"] = first
    yield formats.RULE
    yield from (
        f"{name + ':':28}{printable(str(value))}" for name, value in fields.items() if value is not None
    )
    yield from (f"{'':28}{printable(reason)}" for reason in more)


def _unknown_xml(wanted: list[str]) -> Iterator[str]:
    yield from (formats.XML_START, "<unknown_jobs >")
    yield from (element(2, "ST_name", word) for word in wanted)
    yield "</unknown_jobs>"


Tree = list[tuple[str, "str | int | Tree | None"]]


def _nested(tree: Tree, depth: int) -> Iterator[str]:
    for name, value in tree:
        if isinstance(value, list):
            yield from (f"{'  ' * depth}<{name}>", *_nested(value, depth + 1), f"{'  ' * depth}</{name}>")
        elif value is not None:
            yield element(depth, name, value)


def _xml(cluster: Cluster, jobs: list[JobDetail]) -> Iterator[str]:
    reasons: Tree = [("element", [("MES_message", text)]) for job in jobs for text in _reasons(cluster, job)]
    yield formats.XML_START
    yield f'<detailed_job_info  xmlns:xsd="{formats.SCHEMAS}/qstat/detailed_job_info.xsd">'
    yield from _nested([("djob_info", [("element", _job_tree(job)) for job in jobs])], 1)
    yield from _nested([("messages", [("element", [("SME_global_message_list", reasons)])])], 1)
    yield "</detailed_job_info>"


def _job_tree(job: JobDetail) -> Tree:
    facts = Facts(job)
    tasks: Tree = [
        (
            "ulong_sublist",
            [
                ("JAT_status", _JAT_RUNNING),
                ("JAT_task_number", index if job.array else 1),
                ("JAT_start_time", int(since)),
            ],
        )
        for index, _, since in job.running
    ]
    structure: Tree = [
        ("task_id_range", [("RN_min", part[0]), ("RN_max", part[-1]), ("RN_step", part.step)])
        for part in rows.ranges(job.array or [[1, 1, 1]])
    ]
    awaited: Tree = [("ulong_sublist", [("JRE_job_number", id)]) for id in job.waiting_for]
    return [
        ("JB_job_number", job.id),
        ("JB_exec_file", f"job_scripts/{job.id}"),
        ("JB_submission_time", int(job.submitted)),
        ("JB_owner", job.user),
        *((f"JB_{name}", value) for name, value in facts.owner._asdict().items()),
        ("JB_account", facts.account),
        ("JB_project", job.tags.get("project")),
        ("JB_notify", str(facts.notify).lower()),
        ("JB_job_name", job.name),
        ("JB_script_file", "".join(facts.command[:1]) or None),
        ("JB_ja_tasks", tasks or None),
        ("JB_cwd", facts.cwd),
        ("JB_jid_predecessor_list", awaited or None),
        ("JB_pe", facts.pe or None),
        ("JB_priority", job.priority + 1024),
        ("JB_ja_structure", structure),
        ("JB_ja_task_concurrency", job.limit),
    ]
