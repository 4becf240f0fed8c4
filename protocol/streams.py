"""A client's conversation with a node's keeper, which carries tasks' input and output.

After `OpenStream`, the agents only copy bytes. The keeper is told the `Caller` first, and serves a job to
its owner and root. A node keeps one log for each job, in which a cursor is a position. So a broken stream
is resumed, with no gap or repeat, by reading on from the last cursor.
"""

from msgspec import Struct

STDOUT = 1
STDERR = 2


class Read(Struct, tag_field="op", tag="read", omit_defaults=True):
    """Answered by `Output`s and then `End`, or by `Broken`. Reads are served in the order sent."""

    key: str
    cursor: int = 0
    until: int | None = None  # None: to the present end
    follow: bool = False  # wait for more, also for a job that has not arrived yet; there is no `End`
    task: int | None = None
    attempt: int | None = None
    streams: int = STDOUT | STDERR
    consume: bool = False  # this is the reader that an attached job waits for


class Input(Struct, tag_field="op", tag="input", omit_defaults=True):
    """Standard input from byte `offset` on; what the task already has is skipped. Answered by `Taken`."""

    key: str
    offset: int
    data: bytes = b""
    end: bool = False


class Resize(Struct, tag_field="op", tag="resize"):
    key: str
    rows: int
    columns: int


class Output(Struct, tag_field="op", tag="output"):
    pieces: list[tuple[int, int, bytes]]  # task, stream, bytes; may be empty
    cursor: int


class End(Struct, tag_field="op", tag="end"):
    pass


class Taken(Struct, tag_field="op", tag="taken"):
    offset: int
    closed: bool  # the task wants no more


class Broken(Struct, tag_field="op", tag="broken"):
    kind: str  # see `errors.py`
    message: str


ToStream = Read | Input | Resize
FromStream = Output | End | Taken | Broken
