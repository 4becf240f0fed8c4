"""What other users see of a job. A node's reason for a failure can quote the command, an item or a path."""

from msgspec.structs import replace

from ...protocol.local import Caller
from ...protocol.views import JobView, TaskPage, TaskView
from ..jobs.records import Progress

WITHHELD = "only the job's owner and root see why"


def may_touch(caller: Caller, progress: Progress) -> bool:
    return caller.root or caller.user == progress.user


def _without_reason(task: TaskView) -> TaskView:
    return replace(task, reason=WITHHELD) if task.reason and task.state != "lost" else task


def screen_job(caller: Caller, progress: Progress, view: JobView) -> JobView:
    if view.failure and not may_touch(caller, progress):
        view.failure = _without_reason(view.failure)
    return view


def screen_tasks(caller: Caller, progress: Progress, tasks: list[TaskView], cursor: int | None) -> TaskPage:
    return TaskPage(tasks if may_touch(caller, progress) else list(map(_without_reason, tasks)), cursor)
