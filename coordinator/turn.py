"""The leader's pending decisions: commands already applied, and the messages that wait for their commit."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from ..protocol.cluster import FromLeader
from ..protocol.node import Utilization
from .jobs import commands
from .jobs.records import Job
from .jobs.table import Table


@dataclass(eq=False, slots=True)
class Session:
    """One connection from an agent."""

    node: str
    heard: float
    boot: str | None = None  # None until its hello is accepted
    synced: bool = False  # its keeper's inventory has been taken in
    closed: bool = False
    leaving: bool = False
    unhealthy: str | None = None
    utilization: Utilization | None = None
    strays: set[int] = field(default_factory=set[int])  # grants that it runs and the ledger does not know


Effect = tuple[Session, FromLeader | None]  # None closes the session


class Turn:
    """The leader applies its commands at once, and the world learns of them only once they are committed."""

    def __init__(self, table: Table, term: int, now: float, wall: float) -> None:
        self.table = table
        self.term = term
        self.now = now
        self.wall = wall
        self.changed: dict[int, Job] = {}
        self.immediate: list[Effect] = []
        self._commands: list[commands.Command] = []
        self._effects: list[Effect] = []
        self._fenced = False
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_ids = count()

    def do(self, command: commands.Command) -> None:
        if not self._commands:
            self.table.time = self.wall
        self._commands.append(command)
        for job in self.table.apply(command):
            self.changed[job.progress.id] = job

    @property
    def applied(self) -> int:
        """How many commands this turn has begun to apply."""
        return len(self._commands)

    def note(self, kind: str, text: str, node: str | None = None) -> None:
        self.do(commands.Note(kind, text, node))

    def send(self, session: Session, message: FromLeader | None) -> None:
        self._effects.append((session, message))

    def fence(self) -> None:
        """Hold this turn's messages until a majority has confirmed that this node still leads."""
        self._fenced = True

    def after(self, delay: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + delay, next(self._timer_ids), action))

    def run_timers(self) -> None:
        due: list[Callable[[], None]] = []
        while self._timers and self._timers[0][0] <= self.now:
            due.append(heapq.heappop(self._timers)[2])
        for action in due:
            action()

    def deadline(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def take(self) -> tuple[bytes | None, list[Effect]]:
        """The entry to append, if any, and what to send once it and all before it are committed."""
        wanted = self._commands or self._fenced
        entry = commands.encode(commands.Entry(self.table.time, self._commands)) if wanted else None
        effects = self._effects
        self._commands, self._effects, self._fenced = [], [], False
        return entry, effects
