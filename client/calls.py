"""Each operation, once, as a generator of steps. `blocking.py` and `aio.py` turn these into methods."""

from __future__ import annotations

from ..protocol import limits
from ..protocol.errors import CoveyError, NotFoundError, UnavailableError, from_wire
from . import submission
from .errors import SilenceError, TimedOutError, UnknownOutcomeError
from .records import Event, Explanation, JobDetail, JobInfo, Node, NodeUsage, Status, Task
from .steps import AGENT, NOW, Receive, ask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, Literal, TypeVar

    from ..protocol.job import TaskState
    from .keywords import Action, Command, Duration, JobKeywords, JobRef, Submission, Target
    from .steps import Call, Listing, Message

    _T = TypeVar("_T")
    Which = Literal["unfinished", "ended", "all"]

FOREVER = float("inf")
_LOCAL_PATIENCE_S = 15.0  # for what the agent answers by itself
_BATCH_ENVIRONMENT_BYTES = 16 << 20  # each job goes to the leader with a copy of the environment
_ASKED_FREELY = 500  # jobs
_ROUND_S_A_JOB = 2e-5
_TIMEOUT_GRACE_S = 2.0  # the leader keeps a wait's time; the client steps in only when none answers


def named(operation: Callable[..., Any], method: Callable[..., Any]) -> Any:
    """Lets `help` describe a method by the operation behind it."""
    method.__name__ = method.__qualname__ = operation.__name__
    method.__doc__ = operation.__doc__
    return method


# Submitting


def _enqueue(jobs: list[Message], token: str, environment: bytes | None) -> Call[list[int]]:
    if environment is None:
        environment = submission.environment()
    try:
        receipts = yield from ask({"op": "submit", "jobs": jobs, "environment": environment})
    except UnavailableError as error:
        unknown = UnknownOutcomeError(
            f"{error}\nThe submission may or may not have been stored. "
            f"Repeat it with --token {token} and it runs only once."
        )
        unknown.token = token
        raise unknown from None
    return [receipt["id"] for receipt in receipts]


def _with_defaults(keywords: JobKeywords) -> Message:
    options = submission.encode_options(keywords)
    if "cwd" not in options:
        options["cwd"] = submission.working_directory()
    if "token" not in options:
        options["token"] = submission.new_token()
    return {"umask": submission.umask(), **options}


def submit(command: Command, keywords: JobKeywords, environment: bytes | None) -> Call[int]:
    job: Message = {**_with_defaults(keywords), "argv": submission.encode_command(command)}
    return (yield from _enqueue([job], job["token"], environment))[0]


def submit_many(
    commands: Iterable[Submission], keywords: JobKeywords, environment: bytes | None
) -> Call[list[int]]:
    shared = _with_defaults(keywords)
    token = shared["token"]
    jobs: list[Message] = []
    for number, entry in enumerate(commands):
        command, own = _command_and_options(entry)
        job = {**shared, "token": f"{token}/{number}", "argv": submission.encode_command(command)}
        jobs.append({**job, **submission.encode_options(own)} if own else job)
    ids: list[int] = []
    environment = submission.environment() if environment is None else environment
    batch = max(1, min(limits.JOBS_PER_REQUEST, _BATCH_ENVIRONMENT_BYTES // (len(environment) + 1)))
    for at in range(0, len(jobs), batch):
        try:
            ids += yield from _enqueue(jobs[at : at + batch], token, environment)
        except CoveyError as error:
            if ids:
                error.add_note(f"The first {at} jobs were stored. token={token!r} submits only the others.")
            raise
    return ids


def _command_and_options(entry: Any) -> tuple[Command, JobKeywords]:
    match entry:
        case (_, {}):
            return entry[0], entry[1]  # pyright: ignore[reportUnknownVariableType]
        case _:
            return entry, {}


# Waiting


def _ask_until(request: Message, deadline: float) -> Call[Any]:
    """For requests that wait. Gives None if the deadline passed without an answer."""
    if deadline == FOREVER:
        return (yield from ask(request, FOREVER))
    left = max(0.0, deadline - (yield NOW))
    request["timeout"] = min(left, request.get("timeout", left))
    try:
        return (yield from ask(request, left + _TIMEOUT_GRACE_S))
    except SilenceError:
        return None


def _deadline(timeout: float | None) -> Call[float]:
    return FOREVER if timeout is None else (yield NOW) + timeout


def _timed_out(unfinished: list[int]) -> TimedOutError:
    others = f" and {len(unfinished) - 1:,} more" if len(unfinished) > 1 else ""
    return TimedOutError(f"timed out waiting for job {unfinished[0]}{others}; nothing was cancelled")


def wait(job: JobRef, timeout: float | None = None) -> Call[JobInfo]:
    """Waits until the job has ended, well or badly. Raises `TimedOutError` after `timeout` seconds."""
    deadline = yield from _deadline(timeout)
    while True:
        view = yield from _ask_until({"op": "watch", "job": int(job)}, deadline)
        if view is not None and (info := JobInfo(view)).done:
            return info
        if (yield NOW) >= deadline:
            raise _timed_out([int(job)])


def _endings(jobs: Iterable[JobRef], timeout: float | None, at_first: bool) -> Listing[tuple[int, TaskState]]:
    deadline = yield from _deadline(timeout)
    waiting = list(dict.fromkeys(map(int, jobs)))
    while waiting:
        asked = yield NOW
        reply = yield from _ask_until({"op": "wait", "jobs": waiting, "any": at_first}, deadline)
        ended: dict[int, TaskState] = dict(reply or ())
        waiting = [job for job in waiting if job not in ended]
        late = (yield NOW) >= deadline
        yield list(ended.items())
        if waiting and late and len(ended) < limits.WAIT_ROWS:
            raise _timed_out(waiting)
        if at_first and len(waiting) > _ASKED_FREELY and len(ended) < limits.WAIT_ROWS:
            # Each round names every job that is left, so a long list lets more of them end between two.
            yield Receive(AGENT, min(asked + len(waiting) * _ROUND_S_A_JOB, deadline) - (yield NOW))


def collect(listing: Listing[_T]) -> Call[list[_T]]:
    """Runs a listing inside a call."""
    found: list[_T] = []
    answer = None
    try:
        while True:
            step, answer = listing.send(answer), None
            if isinstance(step, list):
                found += step
            else:
                answer = yield step
    except StopIteration:
        return found


def wait_all(jobs: Iterable[JobRef], timeout: float | None = None) -> Call[dict[int, TaskState]]:
    """Waits until all have ended, and gives each one's state by its id."""
    return dict((yield from collect(_endings(jobs, timeout, at_first=False))))


def as_completed(jobs: Iterable[JobRef], timeout: float | None = None) -> Listing[tuple[int, TaskState]]:
    """Each job's id and state, as it ends."""
    return _endings(jobs, timeout, at_first=True)


def progress(job: JobRef, interval: float = 0.25, timeout: float | None = None) -> Listing[JobInfo]:
    """The job's state every `interval` seconds, and at once when it ends."""
    deadline = yield from _deadline(timeout)
    while True:
        view = yield from _ask_until({"op": "watch", "job": int(job), "timeout": interval}, deadline)
        if view is not None:
            yield [info := JobInfo(view)]
            if info.done:
                return
        if (yield NOW) >= deadline:
            raise _timed_out([int(job)])


# Looking


def show(job: JobRef) -> Call[JobDetail]:
    """Everything about the job but its single tasks."""
    return JobDetail((yield from ask({"op": "show", "job": int(job)})))


def why(job: JobRef) -> Call[Explanation]:
    """Why the job waits, or how it ended, with each node's reasons."""
    return Explanation((yield from ask({"op": "why", "job": int(job)})))


def task_page(job: JobRef, cursor: int = 0, index: int | None = None) -> Call[tuple[list[Task], int | None]]:
    page = yield from ask({"op": "tasks", "job": int(job), "cursor": cursor, "index": index})
    return [Task(fields) for fields in page["tasks"]], page["cursor"]


def task(job: JobRef, index: int = 0) -> Call[Task]:
    """One task. A job that is no array has just task 0."""
    found, _ = yield from task_page(job, index=index)
    if not found:
        raise NotFoundError(f"job {int(job)} has no task {index}")
    return found[0]


def tasks(job: JobRef) -> Listing[Task]:
    """The job's tasks as they are now, in order of index."""
    cursor = 0
    while cursor is not None:
        found, cursor = yield from task_page(job, cursor)
        yield found


def results(job: JobRef) -> Listing[Task]:
    """The job's tasks as they finish, until it has ended."""
    cursor = 0
    while cursor is not None:
        page = yield from ask({"op": "results", "job": int(job), "cursor": cursor}, FOREVER)
        cursor = page["cursor"]
        yield [Task(fields) for fields in page["tasks"]]


def _job_pages(request: Message, limit: int | None, record: Callable[[Message], _T]) -> Listing[_T]:
    left = FOREVER if limit is None else limit
    while left > 0:
        rows = int(min(left, limits.PAGE_ROWS))
        page = yield from ask({"op": "jobs", **request, "limit": rows})
        yield [record(fields) for fields in page]
        if len(page) < rows:
            return
        request["after"] = page[-1]["id"]
        left -= rows


def jobs(
    which: Which = "unfinished",
    *,
    user: str | None = None,
    name: str | None = None,
    newest: bool = False,
    after: int = 0,
    limit: int | None = None,
) -> Listing[JobInfo]:
    """Jobs in order of id, or `newest` first, starting beyond the id `after`."""
    request = {"which": which, "user": user, "name": name, "newest": newest, "after": after}
    return _job_pages(request, limit, JobInfo)


def job_details(
    which: Which = "unfinished",
    *,
    user: str | None = None,
    name: str | None = None,
    newest: bool = False,
    after: int = 0,
    limit: int | None = None,
) -> Listing[JobDetail]:
    """As `jobs`, with what `show` gives for each."""
    request = {"which": which, "user": user, "name": name, "newest": newest, "after": after, "detail": True}
    return _job_pages(request, limit, JobDetail)


def status() -> Call[Status]:
    """The cluster's health as the local node sees it. Needs no coordinator."""
    return Status((yield from ask({"op": "status"}, _LOCAL_PATIENCE_S)))


def nodes(name: str | None = None) -> Call[list[Node]]:
    """Every node, or those of that name, as the local node sees them. Needs no coordinator."""
    return [Node(fields) for fields in (yield from ask({"op": "nodes", "name": name}, _LOCAL_PATIENCE_S))]


def usage() -> Call[list[NodeUsage]]:
    """What is reserved and what is used on each node."""
    return [NodeUsage(fields) for fields in (yield from ask({"op": "usage"}))]


def events(
    *, job: JobRef | None = None, after: int | None = None, last: int = limits.PAGE_ROWS, follow: bool = False
) -> Listing[Event]:
    """The `last` events, or all beyond the number `after`; with `follow`, new ones for ever."""
    request = {"op": "events", "job": None if job is None else int(job)}
    if after is None:
        page = yield from ask({**request, "limit": min(max(last, 1), limits.PAGE_ROWS)})
        yield [Event(fields) for fields in page] if last else []
        after = page[-1]["number"] if page else 0
        if not follow:
            return
    while page := (yield from ask({**request, "after": after, "follow": follow}, FOREVER)):
        after = page[-1]["number"]
        yield [Event(fields) for fields in page]


# Acting


def _target(target: Target) -> list[int]:
    if not isinstance(target, tuple):
        return [int(target)]
    return [int(target[0]), target[1], target[-1]]


def control(action: Action, targets: Iterable[Target]) -> Call[list[CoveyError | None]]:
    """Acts on every target that it can, and gives an error or None for each."""
    encoded = [_target(target) for target in targets]
    errors: list[CoveyError | None] = []
    for at in range(0, len(encoded), limits.JOBS_PER_REQUEST):
        batch = encoded[at : at + limits.JOBS_PER_REQUEST]
        request = {"op": "control", "action": action, "targets": batch, "token": submission.new_token()}
        errors += [each and from_wire(each["kind"], each["message"]) for each in (yield from ask(request))]
    return errors


def _control_all(action: Action, targets: Iterable[Target]) -> Call[None]:
    for error in (yield from control(action, targets)):
        if error:
            raise error


def cancel(target: Target, *more: Target) -> Call[None]:
    """Ends jobs, or tasks given as `(job, index)`. Does not wait for their processes to go."""
    return _control_all("cancel", (target, *more))


def hold(target: Target, *more: Target) -> Call[None]:
    """Keeps queued tasks from starting."""
    return _control_all("hold", (target, *more))


def release(target: Target, *more: Target) -> Call[None]:
    """Lets held tasks start."""
    return _control_all("release", (target, *more))


def retry(target: Target, *more: Target, lost: bool = False) -> Call[None]:
    """Reruns failed and cancelled tasks; with `lost`, also those that may still be alive."""
    return _control_all("retry_lost" if lost else "retry", (target, *more))


def drain(node: str, deadline: Duration | None = None) -> Call[None]:
    """Gives the node no new work. Tasks still running after `deadline` are ended."""
    limit = submission.encode_options({"time_limit": deadline}).get("time_limit")
    yield from ask({"op": "maintain", "action": "drain", "node": node, "deadline": limit})


def resume(node: str) -> Call[None]:
    """Ends a drain."""
    yield from ask({"op": "maintain", "action": "resume", "node": node})


def forget(node: str) -> Call[None]:
    """Removes a node that is gone for good."""
    yield from ask({"op": "maintain", "action": "forget", "node": node})


def allow_jar(digest: str) -> Call[None]:
    """Admits nodes that run this build."""
    yield from ask({"op": "jar", "action": "allow", "digest": digest})


def revoke_jar(digest: str) -> Call[None]:
    """Stops admitting nodes that run this build."""
    yield from ask({"op": "jar", "action": "revoke", "digest": digest})


def rules() -> Call[bytes]:
    """The submission rules' script; empty if there is none."""
    return (yield from ask({"op": "rules"})) or b""


def set_rules(script: str | bytes) -> Call[None]:
    """Stores the script that sees every submission. An empty one removes the rules."""
    yield from ask({"op": "rules", "script": script.encode() if isinstance(script, str) else script})
