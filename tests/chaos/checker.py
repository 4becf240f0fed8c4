"""Compares what clients were told, what tasks wrote down, and what the ledger says. No I/O."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.chaos.diary import FAILURE_CODE

ENDED = ("succeeded", "failed", "cancelled", "lost")


@dataclass
class History:
    orders: list  # of workload.Order
    lines: list  # of diary.Line, in order
    jobs: list  # the ledger's, as the client API gives them
    tasks: dict  # likewise, by job id
    massacres: list  # of nemesis.Massacre


def violations(history):
    """Each broken promise, in words."""
    stories = defaultdict(list)
    for line in history.lines:
        stories[line.job, line.task].append(line)
    jobs = {job.id: job for job in history.jobs}
    found = [*_strangers(history), *_shared_cpus(history)]
    for order in history.orders:
        if complaint := _job_complaint(order, jobs, history.tasks):
            found.append(f"{order.name} {complaint}")
            continue
        job = jobs[order.ids[0]]
        bereft = {
            massacre.node
            for massacre in history.massacres
            if massacre.ended >= job.submitted and massacre.began <= (job.ended or massacre.began)
        }
        for task in history.tasks[job.id]:
            story = stories[order.name, task.index]
            found += (
                f"{order.name} (job {job.id}.{task.index}) {complaint}: it wrote "
                f"{[f'{line.event} {line.attempt} on {line.node}' for line in story]}, and the ledger has "
                f"attempt {task.attempt} {task.state} on {task.node} ({task.reason})"
                for check in (_runs, _result, _survival)
                for complaint in check(order, task, story, bereft)
            )
    return found


def _strangers(history):
    ordered = {order.name for order in history.orders}
    for name, count in Counter(job.name for job in history.jobs).items():
        if count > (name in ordered):
            yield f"{name} is in the ledger {count} time(s), more often than it was ordered"


def _job_complaint(order, jobs, tasks):
    if len(set(order.ids)) != 1:
        return f"was acknowledged as jobs {sorted(set(order.ids))}"
    if (job := jobs.get(order.ids[0])) is None or job.name != order.name:
        return f"was acknowledged as job {order.ids[0]}, and is missing"
    if [task.index for task in tasks[job.id]] != list(range(order.size)):
        return f"has {len(tasks[job.id])} of its {order.size} tasks"
    if job.state not in ENDED:
        return f"never ended: {job.counts}"
    if (job.state == "succeeded") != all(task.state == "succeeded" for task in tasks[job.id]):
        return f"has {job.state}, unlike its tasks"
    return None


def _runs(order, task, story, bereft):
    """Promises 2 and 5."""
    retries, reruns = order.options.get("retries", 0), order.options.get("rerun_lost", 0)
    attempts = [line.attempt for line in story if line.event == "start"]
    if len(attempts) > 1 + retries + reruns or len(set(attempts)) < len(attempts):
        yield "ran too often"
    written = [line.attempt for line in story]
    if written != sorted(written) or any(line.event == "overlap" for line in story):
        yield "overlapped itself"
    if not reruns and any(line.event == "success" and line.node not in bereft for line in story[:-1]):
        yield "ran again after a success"
    if max(attempts, default=0) > task.attempt:
        yield "ran unknown to the ledger"
    if any(line.node != order.options.get("node", line.node) for line in story):
        yield "ran on a forbidden host"


def _result(order, task, story, bereft):
    """Promise 3."""
    last = {line.event for line in story if (line.attempt, line.node) == (task.attempt, task.node)}
    if task.state not in ENDED:
        yield "never ended"
    if task.state == "succeeded" and "success" not in last:
        yield "is a false success"
    if task.exit_code == FAILURE_CODE and "failure" not in last:
        yield "is a false failure"
    if task.exit_code == FAILURE_CODE and task.attempt <= order.options.get("retries", 0):
        yield "was denied its retries"


def _survival(order, task, story, bereft):
    """Promise 4, and that the true result replaces `lost`."""
    if task.state == "succeeded" or task.exit_code == FAILURE_CODE:
        return
    if task.state == "cancelled":
        if order.cancel_after_s is None:
            yield "was cancelled by nobody"
    elif "nodes" in order.options and task.state == "failed":
        if "gang" not in (task.reason or ""):
            yield "was ended for no cause"
    elif task.node not in bereft and not 0 < order.options.get("rerun_lost", 0) < task.attempt:
        yield "was ended for no cause"


def _shared_cpus(history):
    """A task that has a CPU to itself writes its last line before any other task writes from that CPU."""
    whole = {order.name for order in history.orders if "cpus" not in order.options}
    latest = {}
    for line in history.lines:
        before, latest[line.node, line.cpus] = latest.get((line.node, line.cpus)), line
        if line.job in whole and line.event != "start" and before and before[:3] != line[:3]:
            yield f"{line.job}.{line.task} shared CPU {line.cpus} of {line.node} with {before.job}"
