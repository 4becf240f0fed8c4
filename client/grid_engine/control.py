"""`qdel`, `qhold` and `qrls`. They report on standard output, errors too, as Grid Engine does."""

from __future__ import annotations

from ...protocol.errors import DeniedError, NotFoundError
from ..blocking import Cluster
from ..text import printable
from . import rows
from .console import Exit, complain, listed, matches, me, number, show, task_range, unsupported, value_of
from .rows import Row

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..keywords import Action, Target

    Wanted = tuple[str, range | None]  # an id, name or pattern, and which of its tasks

_USAGE = """usage: {command} [options] job_task_list
   {own}
   [-help]                                  print this help
   [-u user_list]                           {verb} all jobs of users specified in list
   job_task_list                            {verb} all jobs given in list

job_task_list           job_tasks[,job_tasks,...]
job_tasks               [job_id['.'task_id_range]|job_name|pattern][' -t 'task_id_range]
task_id_range           task_id['-'task_id[':'step]]
user_list               user[,user,...]"""
_VERBS = {"qdel": "delete", "qhold": "hold", "qrls": "release"}


def qdel(words: list[str]) -> int:
    return _act("qdel", "cancel", words, _deleted, 1)


def qhold(words: list[str]) -> int:
    return _act("qhold", "hold", words, _held, 3)


def qrls(words: list[str]) -> int:
    return _act("qrls", "release", words, _released, 3)


class _Choice:
    """A job as it was before the action, and the tasks meant: None for all."""

    def __init__(self, row: Row, tasks: range | None) -> None:
        self.row = row
        self.tasks = None if tasks is not None and not row.array and 1 in tasks else tasks
        self.running = [index for index, _, _ in row.running if self.tasks is None or index in self.tasks]
        self.held = self._among(row.held)
        self.waiting = sorted(self._among(row.queued) + self.held, key=lambda part: part.start)

    def _among(self, spans: rows.Spans) -> list[range]:
        parts = rows.ranges(spans)
        return list(
            parts if self.tasks is None else filter(None, (_common(part, self.tasks) for part in parts))
        )

    def targets(self, cluster: Cluster) -> list[Target]:
        id, tasks = self.row.id, self.tasks
        if tasks is None:
            return [id]
        if tasks.step == 1:
            return [(id, tasks[0], tasks[-1])]
        # From the whole array, since a row names only so many ranges. With none, the first gets the error.
        parts = self._among(cluster.show(id).array)
        return [(id, index) for part in parts for index in part] or [(id, tasks[0])]


def _common(one: range, other: range) -> range:
    from math import gcd

    shared = gcd(one.step, other.step)
    if (other.start - one.start) % shared:
        return range(0)
    period = other.step // shared
    step = one.step * period
    first = one.start + one.step * ((other.start - one.start) // shared * pow(one.step // shared, -1, period))
    lowest = max(one.start, other.start)
    return range(lowest + (first - lowest) % step, min(one.stop, other.stop), step)


def _act(
    command: str, action: Action, words: list[str], report: Callable[[_Choice], Iterator[str]], failure: int
) -> int:
    own = f"{'[-f]':41}force action" if command == "qdel" else f"{'[-h u]':41}the user's hold, the only kind"
    usage = _USAGE.format(command=command, own=own, verb=_VERBS[command])
    if "-help" in words:
        show([usage])
        return 0
    wanted, users = _read(command, words)
    if not wanted and not users:
        complain(usage)
        show(["ERROR! no option argument"])
        return 1
    cluster = Cluster()
    found = _find(cluster, wanted, users)
    targets = [each.targets(cluster) if isinstance(each, _Choice) else [] for each in found]
    errors = iter(cluster.control(action, [target for some in targets for target in some]))
    ended = [each.row.id for each in found if isinstance(each, _Choice) and each.row.ended]
    dismissed = rows.dismiss(cluster, ended) if command == "qdel" else set[int]()
    code = 0
    for each, some in zip(found, targets, strict=True):
        error = next(filter(None, [next(errors) for _ in some]), None)
        if isinstance(each, str):
            problem = each
        elif isinstance(error, DeniedError):
            verb = "delete" if command == "qdel" else "modify"
            problem = f'{me()} - you do not have the necessary privileges to {verb} the job "{each.row.id}"'
        elif error:
            missing = isinstance(error, NotFoundError) and each.tasks
            problem = _unknown(f"{each.row.id}.{rows.range_text(missing)}") if missing else f"error: {error}"
        elif each.row.id in dismissed:
            show([f"{printable(me())} has deleted job {each.row.id}"])
            continue
        else:
            show([f"job {each.row.id} has already ended"] if each.row.ended else report(each))
            continue
        show([printable(problem)])
        code = failure
    return code


def _unknown(job: str) -> str:
    return f'denied: job "{job}" does not exist'


def _read(command: str, words: list[str]) -> tuple[list[Wanted], list[str]]:
    wanted: list[Wanted] = []
    users: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "-u":
            users += listed(value_of(command, word, rest))
        elif word == "-t" and wanted:
            wanted[-1] = wanted[-1][0], _tasks(command, value_of(command, word, rest))
        elif word == "-h" and command != "qdel":
            if (kind := value_of(command, word, rest)) != "u":
                raise unsupported(command, f"-h {kind}")
        elif word.startswith("Your job"):
            wanted.append((id_in(word), None))
        elif not word.startswith("-"):
            for item in filter(None, map(str.strip, word.split(","))):
                id, dot, tasks = item.partition(".")
                wanted.append(
                    (id, _tasks(command, tasks)) if dot and number(id) is not None else (item, None)
                )
        elif (command, word) != ("qdel", "-f"):
            raise unsupported(command, word)
    return wanted, users


def id_in(printed: str) -> str:
    """Snakemake takes all that qsub printed for the job's id."""
    words = printed.split()
    return "".join(words[2:3] if printed.startswith("Your job") else words).partition(".")[0]


def _tasks(command: str, text: str) -> range:
    if (tasks := task_range(text)) is None:
        raise Exit(f'{command}: "{text}" is no range of tasks; write it like 3, 1-100 or 1-100:10')
    return tasks


def _find(cluster: Cluster, wanted: list[Wanted], users: list[str]) -> list[_Choice | str]:
    """A choice for each job, or what to say where there is none."""
    if not wanted:
        found: list[_Choice | str] = [_Choice(row, None) for row in _listed(cluster, users, None)]
        return found or [f"There is no job registered for the following user: {','.join(users)}"]
    by_id = rows.given(cluster, filter(None, (number(job) for job, _ in wanted)))
    found = []
    for job, tasks in dict.fromkeys(wanted):
        if (id := number(job)) is None:
            named = _listed(cluster, users or [me()], job)
        else:
            named = [by_id[id]] if id in by_id else []
        found += [_Choice(row, tasks) for row in named] or [_unknown(job)]
    return found


def _listed(cluster: Cluster, users: list[str], name: str | None) -> list[Row]:
    """What qstat shows."""
    found = rows.unfinished(cluster, users, name) + rows.unstarted(cluster, users)
    return list({row.id: row for row in found if name is None or matches(row.name, name)}.values())


def _deleted(choice: _Choice) -> Iterator[str]:
    row, user = choice.row, printable(me())
    for index in choice.running:
        what = f"job-array task {row.id}.{index}" if row.array else f"job {row.id}"
        yield f"{user} has registered the {what} for deletion"
    if choice.tasks is None and choice.waiting:
        yield f"{user} has deleted job {row.id}"
    for part in () if choice.tasks is None else choice.waiting:
        what = (
            f"task {row.id}.{part[0]}" if len(part) == 1 else f"tasks {rows.range_text(part)} of job {row.id}"
        )
        yield f"{user} has deleted job-array {what}"


def _modified(choice: _Choice, changed: bool, parts: list[range]) -> Iterator[str]:
    if choice.tasks is not None:
        yield from (f"modified hold of job-array task {choice.row.id}.{at}" for part in parts for at in part)
    elif changed:
        yield f"modified hold of job {choice.row.id}"


def _held(choice: _Choice) -> Iterator[str]:
    return _modified(choice, True, choice.waiting)


def _released(choice: _Choice) -> Iterator[str]:
    return _modified(choice, choice.row.on_hold or bool(choice.held), choice.held)
