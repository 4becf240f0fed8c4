"""What tasks write down themselves, with no help from covey.

All append to one file, and each line is one write, so the file's order is the order in which things happened.
"""

import fcntl
from pathlib import Path
from typing import NamedTuple

FAILURE_CODE = 3

# Arguments: the job's name, on how many attempts every seventh task fails, and a command to sleep with.
# The kernel holds a sleeper's lock until its last process is gone. A task that is told to end exits with 0.
SCRIPT = f"""
exec 3>>diary
me="$1 $COVEY_TASK $COVEY_ATTEMPT $COVEY_NODE $COVEY_CPUSET"
trap 'echo "$me interrupted" >&3; exit 0' TERM
echo "$me start" >&3
if [ -n "$3" ]; then
    exec 4>"locks/$1.$COVEY_TASK"
    flock --nonblock --conflict-exit-code 9 4
    [ $? != 9 ] || echo "$me overlap" >&3
    $3 & wait $! || exit 4
fi
if [ $((COVEY_TASK % 7)) = 0 ] && [ "$COVEY_ATTEMPT" -le "$2" ]; then
    echo "$me failure" >&3
    exit {FAILURE_CODE}
fi
echo "$me success" >&3
"""


class Line(NamedTuple):
    job: str
    task: int
    attempt: int
    node: str
    cpus: str
    event: str  # start, overlap, interrupted, failure or success


def sleep(seconds):
    return f"sleep {seconds}"


def sleep_in_storm(seconds):
    return f"flock --shared --timeout {seconds} --conflict-exit-code 0 storm true"


def prepare(folder: Path):
    """Gives a file. The storm lasts until that is closed."""
    (folder / "locks").mkdir()
    (folder / "diary").touch()
    fcntl.flock(storm := (folder / "storm").open("w"), fcntl.LOCK_EX)
    return storm


def read(folder: Path):
    with (folder / "diary").open() as file:
        return [
            Line(job, int(task), int(attempt), node, cpus, event)
            for job, task, attempt, node, cpus, event in map(str.split, file)
        ]
