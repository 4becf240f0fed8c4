"""`covey cancel`, `hold`, `release` and `retry`."""

from __future__ import annotations

from .console import connect, say
from .parsing import Arguments, Option, command, job_and_task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..keywords import Action


def _act(action: Action, arguments: Arguments) -> int:
    targets = [job if task is None else (job, task) for job, task in map(job_and_task, arguments.words)]
    errors = [error for error in connect().control(action, targets) if error]
    for error in errors:
        say(str(error))
    return 1 if errors else 0


@command("JOB[.TASK]...", examples="covey cancel 12 13.7")
def cancel(arguments: Arguments) -> int:
    """A running task gets SIGTERM, and SIGKILL 10 s later. Cancelling an ended job does nothing."""
    return _act("cancel", arguments)


@command("JOB[.TASK]...", examples="covey hold 12")
def hold(arguments: Arguments) -> int:
    """Running tasks go on."""
    return _act("hold", arguments)


@command("JOB[.TASK]...", examples="covey release 12")
def release(arguments: Arguments) -> int:
    return _act("release", arguments)


@command(
    "JOB[.TASK]...",
    Option("--lost", "lost tasks too, although they may still be alive"),
    examples="covey retry 12 && covey wait 12",
)
def retry(arguments: Arguments) -> int:
    return _act("retry_lost" if arguments.has("lost") else "retry", arguments)
