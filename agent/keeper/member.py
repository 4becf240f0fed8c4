"""The keeper's record of one shepherd. It is plain data, so that an upgrade in place can carry it over."""

import contextlib
import os

import msgspec
from msgspec import Struct

from ...protocol.framing import Frames, frame
from ...protocol.grants import Run
from ...protocol.job import Outcome
from .actions import Begin
from .contain import Cell
from .orders import NEWS_BYTES, News, Order

PIPE_BYTES = 1 << 20
_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[News] = msgspec.msgpack.Decoder(News)


class Task(Struct):
    """What the keeper knows of the task that a shepherd runs, or is about to."""

    since: float  # epoch seconds
    printed: int = 0
    output: tuple[int, int] | None = None
    unkept: str | None = None  # why the rest of its output is dropped
    peak_bytes: int = 0  # as sampled


class Shift(Struct):
    """One `Begin`, while a shepherd works on it."""

    begin: Begin
    task: Task
    offset: int  # of `task`, in the grant
    run_at: int = 0
    position: int = 0  # in that run
    attended_runs: list[Run] = []  # those with a client that reads or writes
    accepted: bool = False
    ran: bool = False
    cut_due: bool = False
    verdict: Outcome | None = None  # for `task`, once the keeper has killed the shepherd

    @property
    def run(self) -> Run | None:
        return self.begin.runs[self.run_at] if self.run_at < len(self.begin.runs) else None

    def advance(self, now: float) -> None:
        self.task = Task(now)
        self.offset += 1
        self.position += 1
        if self.position == len(self.begin.runs[self.run_at].indexes):
            self.run_at, self.position = self.run_at + 1, 0


class Member(Struct, eq=False):
    user: str
    orders: int  # descriptors
    news: int
    retires_at: float  # on the boot clock; so that changes to the user's groups take effect
    cell: Cell | None
    pid: int = 0
    reaped: bool = False
    gone: bool = False  # its socket has closed
    dismissed: bool = False
    doomed: bool = False  # the keeper is killing it
    affinity: tuple[int, ...] = ()
    oom_score: int = 0
    shift: Shift | None = None
    outbox: bytearray = bytearray()
    unparsed: bytes = b""

    def queue(self, order: Order) -> None:
        self.outbox += frame(_encode(order))

    def flush(self) -> bool:
        """Gives whether all orders have left."""
        try:
            del self.outbox[: os.write(self.orders, self.outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self.outbox.clear()  # It has died, as its socket will show.
        return not self.outbox

    def collect(self) -> list[News]:
        """All that it has written so far. Raises ProtocolError or msgspec.DecodeError for nonsense."""
        frames = Frames()
        frames.feed(self.unparsed)
        with contextlib.suppress(BlockingIOError):
            frames.feed(os.read(self.news, PIPE_BYTES))
        news: list[News] = []
        while (body := frames.pop(NEWS_BYTES)) is not None:
            news.append(_decoder.decode(body))
        self.unparsed = frames.drain()
        return news
