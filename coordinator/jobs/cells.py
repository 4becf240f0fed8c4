"""A task's whole state in one integer, so that equal neighbours share a run.

The low four bits are the state. Above them stand three counters: attempts made, failures that were
retried, and losses that were rerun. `HOLD` marks a task that is held, or will be if it leaves its node
without having finished.
"""

from ...protocol.job import TaskState

QUEUED = 0
HELD = 1
BACKOFF = 2  # waits before a retry
GRANTED = 3
CANCELLING = 4  # granted, and told to stop
SILENT = 5  # lost, but perhaps alive on a silent node
SUCCEEDED = 6
FAILED = 7
CANCELLED = 8
LOST = 9  # and known to be dead
DROPPED = 10  # cancelled while it waited, so there is no outcome
UNPLACED = 11  # failed because no node would take it, so there is no outcome

WAITING = (QUEUED, HELD, BACKOFF)
ON_NODE = (GRANTED, CANCELLING, SILENT)
WITHOUT_OUTCOME = (SILENT, DROPPED, UNPLACED)
NAMES: tuple[TaskState, ...] = (
    "queued",
    "held",
    "queued",
    "running",
    "running",
    "lost",
    "succeeded",
    "failed",
    "cancelled",
    "lost",
    "cancelled",
    "failed",
)

STATE = 0xF
ATTEMPT, HOLD, FAILURE, LOSS = 1 << 4, 1 << 27, 1 << 28, 1 << 44


def attempts(cell: int) -> int:
    return cell % HOLD // ATTEMPT


def failures(cell: int) -> int:
    return cell % LOSS // FAILURE


def losses(cell: int) -> int:
    return cell // LOSS


def with_state(cell: int, state: int) -> int:
    return cell & ~STATE | state


def waiting(cell: int, state: int = QUEUED) -> int:
    """The cell of a task that is to run again."""
    return with_state(cell, HELD if cell & HOLD else state)
