"""Requests that are answered once something has happened."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import cast

import msgspec

from ...protocol import limits
from ...protocol.errors import CoveyError, RefusedError
from ...protocol.local import Failure, Reply
from ..jobs.records import Job
from ..turn import Session, Turn

EVENTS = 0  # stands in for a job id: any new event wakes these
_RESULT_BYTES = limits.MESSAGE_BYTES - 1024  # leaves room for the reply around it
_ROWS_A_STEP = 15  # the most that msgpack gives a header of one byte
_encode = msgspec.msgpack.Encoder().encode

# Gives the answer, or None to go on waiting. It gets the jobs that changed, and whether time is up.
Check = Callable[[list[Job], bool], object | None]


def _encode_result(result: object) -> bytes:
    """Refuses what no message can carry, and a list as soon as that shows."""
    if not isinstance(result, list):
        _check_size(len(data := _encode(result)))
        return data
    rows = cast(list[object], result)
    encoded = bytearray(b"\xdd" + len(rows).to_bytes(4))  # an array of that length
    for at in range(0, len(rows), _ROWS_A_STEP):
        encoded += memoryview(_encode(rows[at : at + _ROWS_A_STEP]))[1:]
        _check_size(len(encoded))
    return bytes(encoded)


def _check_size(size: int) -> None:
    if size > _RESULT_BYTES:
        raise RefusedError(
            f"the answer is over the limit of {limits.MESSAGE_BYTES >> 20} MiB; ask for fewer jobs at a time"
        )


@dataclass(eq=False, slots=True)
class _Wait:
    session: Session
    id: int
    jobs: list[int]
    check: Check
    changed: list[Job] = field(default_factory=list[Job])


class Waits:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._by_job: dict[int, dict[_Wait, None]] = {}
        self._by_session: dict[Session, dict[int, _Wait]] = {}
        self._last_event = turn.table.summary.last_event

    def answer(self, session: Session, id: int, result: object) -> None:
        self._turn.send(session, Reply(id, msgspec.Raw(_encode_result(result))))

    def refuse(self, session: Session, id: int, error: CoveyError) -> None:
        # A leader that was deposed unawares could miss a job, so it must not say that there is none.
        self._turn.fence()
        self._turn.send(session, Reply(id, error=Failure(error.kind, str(error))))

    def start(
        self, session: Session, id: int, jobs: Iterable[int], check: Check, timeout: float | None
    ) -> None:
        if (result := check([], timeout is not None and not timeout > 0)) is not None:
            self.answer(session, id, result)
            return
        self.abandon(session, id)
        wait = self._by_session.setdefault(session, {})[id] = _Wait(session, id, list(jobs), check)
        for job in wait.jobs:
            self._by_job.setdefault(job, {})[wait] = None
        if timeout is not None:
            self._expire_at(session, id, self._turn.now + timeout)

    def _expire_at(self, session: Session, id: int, deadline: float) -> None:
        """In steps, so that a wait that ended early leaves no timer behind for long."""

        def step() -> None:
            if wait := self._by_session.get(session, {}).get(id):
                if deadline <= self._turn.now:
                    self._try(wait, expired=True)
                else:
                    self._expire_at(session, id, deadline)

        self._turn.after(min(deadline - self._turn.now + 1e-6, 10.0), step)

    def wake(self, changed: dict[int, Job]) -> None:
        due: dict[_Wait, None] = {}
        for id, job in changed.items():
            for wait in self._by_job.get(id, ()):
                wait.changed.append(job)
                due[wait] = None
        if self._last_event != (last_event := self._turn.table.summary.last_event):
            self._last_event = last_event
            due.update(self._by_job.get(EVENTS, {}))
        for wait in due:
            self._try(wait, expired=False)

    def _try(self, wait: _Wait, expired: bool) -> None:
        changed, wait.changed = wait.changed, []
        try:
            if (result := wait.check(changed, expired)) is None:
                return
            self.answer(wait.session, wait.id, result)
        except CoveyError as error:
            self.refuse(wait.session, wait.id, error)
        self.abandon(wait.session, wait.id)

    def abandon(self, session: Session, id: int) -> None:
        if (waits := self._by_session.get(session)) and (wait := waits.pop(id, None)):
            if not waits:
                del self._by_session[session]
            for job in wait.jobs:
                del self._by_job[job][wait]
                if not self._by_job[job]:
                    del self._by_job[job]

    def drop(self, session: Session) -> None:
        for id in list(self._by_session.get(session, ())):
            self.abandon(session, id)
