"""A small process that runs one grant's tasks at a time, as their user.

It keeps time limits and leases by itself, so they hold while the keeper is frozen, and it kills its task
when the keeper dies. Whatever may block (a name lookup, a hung mount) blocks only this process.
"""

import contextlib
import math
import os
import select
import signal
import time

import msgspec

from ...protocol.framing import Frames, frame
from ...protocol.grants import Run
from ...protocol.job import Ending, Outcome
from . import processes
from .actions import Cut, Extend, Halt
from .attempt import Attempt
from .orders import (
    LEASE_REASON,
    Accepted,
    Born,
    Dismiss,
    Ended,
    Fed,
    Feed,
    Hatch,
    Hold,
    Mute,
    News,
    Order,
    Printed,
    Rested,
    Stuck,
    Work,
)
from .scratch import Scratch
from .spawn import Spawner, StartError, become
from .stdio import CHUNK_BYTES, Inlet, Stdio

_BATCH_S = 0.25  # longer than a grant of short tasks, which then takes one trip through the ledger
_BATCH_BYTES = 64 << 10
_LEASE_LOOK_S = 0.25  # poll's own clock stands still while the machine is suspended
_LAST_READS = 300  # empties any pipe or terminal, yet ends if an outsider holds it and writes on
_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)


class Shepherd:
    def __init__(self, request: Hatch, orders: int, news: int) -> None:
        self._request = request
        self._orders = orders
        self._news = news
        self._frames = Frames()
        self._outbox = bytearray()
        self._unrung_bytes = 0
        self._ring_at = math.inf
        self._exits = processes.signal_descriptor(signal.SIGCHLD)
        self._scratch = Scratch(f"{request.scratch}{os.getpid()}-")
        self._dismissed = False
        # The present work.
        self._work: Work | None = None
        self._offset = 0  # of the running task, or else of the next
        self._limit = 0  # the offset from which nothing starts
        self._halts: list[Halt] = []
        self._until = math.inf
        self._held: set[str] = set()
        self._muted = -1
        self._inlet: Inlet | None = None
        self._owes_fed = False
        # The present task.
        self._attempt: Attempt | None = None
        self._stdio = Stdio()
        self._key = ""
        self._urgent = False

    def serve(self) -> None:
        os.set_blocking(self._orders, False)
        os.set_blocking(self._news, False)
        self._tell(Born(os.getpid()), urgent=True)
        self._flush()
        os.setsid()  # only now: the keeper takes an unknown child in another session for a stray
        processes.set_name(b"covey-shepherd")
        processes.adopt_orphans()
        try:
            self._join_cgroup()
            account = become(self._request.user)
        except StartError as error:
            account = error.outcome
        try:
            while not self._dismissed:
                if self._work is None:
                    self._wait()
                    continue
                self._tell(Accepted())
                if isinstance(account, Outcome):
                    self._tell(Ended(account))
                else:
                    self._run(self._work, Spawner(self._work, account, self._scratch))
                self._rest(usable=not isinstance(account, Outcome))
        finally:
            self._scratch.remove()

    def _join_cgroup(self) -> None:
        if self._request.cgroup:
            try:
                with open(f"{self._request.cgroup}/cgroup.procs", "wb", buffering=0) as members:
                    members.write(b"0")
            except OSError as error:
                raise StartError(f"cannot join the cgroup {self._request.cgroup}: {error.strerror}") from None

    def _run(self, work: Work, spawner: Spawner) -> None:
        self._scratch.tidy()  # Somebody may have cleaned up since the last work.
        for run in work.runs:
            for position in range(len(run.indexes)):
                # The last outcome is out before the orders are read, so the keeper can tell from the
                # news alone which tasks its `Cut` came too late for.
                self._flush()
                while self._outbox and not self._dismissed:
                    self._wait()
                self._take_orders()
                if not self._may_start():
                    return
                outcome = self._run_task(spawner, run, position, work.check)
                if outcome is None:
                    return
                self._offset += 1
                self._tell(Ended(outcome))
                if outcome.ending is Ending.DECLINED:
                    return

    def _may_start(self) -> bool:
        if self._dismissed or self._offset >= self._limit or processes.now() >= self._until:
            return False
        return not (self._halts and any(halt.first <= self._offset < halt.stop for halt in self._halts))

    def _run_task(self, spawner: Spawner, run: Run, position: int, check: bool) -> Outcome | None:
        self._key, self._urgent = run.key, run.program.attached
        try:
            spawner.enter(run)
            if check:
                return None
            if not self._stdio.serves(run):
                self._stdio.open(run, run.indexes[position], spawner.node, self._inlet)
            attempt = Attempt(run.program, now := processes.now())
            if now >= self._until:  # A mount was slow.
                return None
            attempt.pid = spawner.spawn(run, position, self._stdio.streams, self._stdio.terminal)
            self._stdio.spawned()
            self._follow(attempt)
            return attempt.outcome()
        except (StartError, OSError, ValueError, IndexError) as error:
            if self._attempt:
                raise
            failure = error if isinstance(error, StartError) else StartError(f"cannot be set up: {error}")
            return msgspec.structs.replace(failure.outcome, ended=time.time())
        finally:
            if self._inlet:  # Input is for one task.
                self._inlet.close()
                self._inlet = None
            self._scratch.tidy()

    def _follow(self, attempt: Attempt) -> None:
        self._attempt = attempt
        while attempt.alive or (self._key in self._held and not attempt.hurried):
            self._wait()
        self._attempt = None
        if self._stdio.outlets:
            waiting = select.poll()
            for outlet in self._stdio.outlets:
                waiting.register(outlet, select.POLLIN)
            for _ in range(_LAST_READS):
                if not any([self._take_output(outlet) for outlet, _ in waiting.poll(0)]):  # noqa: C419
                    break

    def _rest(self, usable: bool) -> None:
        self._work, self._inlet, self._owes_fed, self._until = None, None, False, math.inf
        self._tell(Rested(usable), urgent=True)
        self._flush()
        self._stdio.close()
        os.chdir("/")  # An idle shepherd keeps no mount busy.

    def _wait(self) -> None:
        """Wait for one round of events and deal with them."""
        attempt, inlet = self._attempt, self._inlet
        events = select.poll()
        events.register(self._exits, select.POLLIN)
        if not self._dismissed:
            events.register(self._orders, select.POLLIN)
        if self._outbox:
            events.register(self._news, select.POLLOUT)
        elif attempt and (self._key not in self._held or attempt.hurried):
            for outlet in self._stdio.outlets:
                events.register(outlet, select.POLLIN)
        if inlet and inlet.ready and inlet.descriptor is not None:
            events.register(inlet.descriptor, select.POLLOUT)
        due = min(self._ring_at, attempt.deadline) if attempt else self._ring_at
        now = processes.now()
        if attempt and self._until < math.inf:
            due = min(due, self._until, now + _LEASE_LOOK_S)
        ready = events.poll(None if due == math.inf else min(max(due - now, 0), 3600) * 1000)
        now = processes.now()
        for descriptor, _ in ready:
            if descriptor == self._exits:
                os.read(self._exits, 1024)
                if attempt:
                    attempt.reap(now)
            elif descriptor == self._orders:
                self._take_orders()
            elif descriptor in self._stdio.outlets:
                self._take_output(descriptor)
        if inlet:
            self._pass_input(inlet)
        if attempt:
            self._keep_time(attempt, now)
        self._flush()
        if now >= self._ring_at:
            self._ring()

    def _keep_time(self, attempt: Attempt, now: float) -> None:
        if now >= self._until:
            self._until, self._limit = math.inf, 0
            attempt.end(Ending.LEASE_EXPIRED, LEASE_REASON, now, at_once=True)
        if now >= attempt.deadline:
            attempt.tick(now)
            if attempt.stuck:
                self._tell(Stuck(attempt.outcome()))

    def _take_output(self, outlet: int) -> bool:
        data = self._stdio.read(outlet)
        if data and self._muted != self._offset:
            self._tell(Printed(self._stdio.outlets[outlet], data), self._urgent)
        return bool(data)

    def _pass_input(self, inlet: Inlet) -> None:
        if inlet.hung_up:
            inlet.close()
            self._stdio.close()
        inlet.pump()
        if self._owes_fed and inlet.drained:
            self._owes_fed = False
            self._tell(Fed(inlet.offset, inlet.closed), urgent=True)

    def _take_orders(self) -> None:
        while not self._dismissed:
            try:
                data = os.read(self._orders, CHUNK_BYTES)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._obey(Dismiss())
            self._frames.feed(data)
            while (body := self._frames.pop()) is not None:
                self._obey(_decoder.decode(body))

    def _obey(self, order: Order) -> None:
        """Orders that were meant for earlier work do no harm, since `Work` resets all that they touch."""
        match order:
            case Work():
                self._work, self._offset, self._halts, self._muted = order, order.first, [], -1
                self._limit = order.first + sum(len(run.indexes) for run in order.runs)
                self._until = math.inf if order.until is None else order.until
                self._held = set(order.held)
                first = order.runs[0]
                # An earlier attempt has used up the input.
                if first.program.input != "none" and first.attempt == 1:
                    self._inlet = Inlet(first.program.window)
            case Cut():
                self._limit = min(self._limit, order.keep)
            case Halt():
                self._halts.append(order)
                if self._attempt and order.first <= self._offset < order.stop:
                    self._attempt.end(order.ending, order.reason, processes.now(), order.at_once)
            case Extend():
                self._until = order.until
            case Hold():
                (self._held.add if order.held else self._held.discard)(order.key)
            case Mute():
                self._muted = order.offset
            case Feed():
                if self._inlet:
                    self._inlet.take(order.message)
                    self._owes_fed = True
            case Dismiss():
                self._dismissed = True
                if self._attempt:
                    self._attempt.end(Ending.LOST, "its keeper died", processes.now(), at_once=True)

    def _tell(self, news: News, urgent: bool = False) -> None:
        self._outbox += frame(_encode(news))
        if urgent:
            self._ring_at = 0
        elif self._ring_at == math.inf and not isinstance(news, Accepted):
            self._ring_at = processes.now() + _BATCH_S

    def _flush(self) -> None:
        if not self._outbox:
            return
        try:
            written = os.write(self._news, self._outbox)
        except BlockingIOError:
            written = 0
        except OSError:
            written = len(self._outbox)  # The keeper is gone.
        del self._outbox[:written]
        self._unrung_bytes += written
        if self._outbox or self._unrung_bytes >= _BATCH_BYTES or processes.now() >= self._ring_at:
            self._ring()

    def _ring(self) -> None:
        # What is still in the outbox is rung for as soon as it has left.
        self._ring_at = processes.now() + _BATCH_S if self._outbox else math.inf
        if self._unrung_bytes:
            self._unrung_bytes = 0
            with contextlib.suppress(OSError):
                os.write(self._orders, b"!")
