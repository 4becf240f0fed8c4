"""The keeper's shepherds from birth to burial.

The keeper adopts whatever a dead shepherd leaves. It kills all that before it says the shepherd is gone.
"""

import asyncio
import contextlib
import os
import signal
from typing import Protocol

from . import processes
from .member import Member
from .nursery import Nursery
from .orders import Dismiss, Order

IDLE_S = 10.0  # of a shepherd
HIBERNATE_AFTER_S = 120.0
_SWEEP_S = 0.005
_SWEEP_S_MAX = 1.0


class Listener(Protocol):
    def collect(self, member: Member) -> None:
        """Take its news."""

    def attend(self, member: Member) -> None:
        """It has rung, or its orders have left at last."""

    def mourn(self, member: Member) -> None:
        """It and all its processes are gone."""


class Pool:
    def __init__(self, nursery: Nursery, listener: Listener) -> None:
        self.members: list[Member] = []
        self._nursery = nursery
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._idle: dict[Member, float] = {}  # with when each is dismissed
        self._retirement: asyncio.TimerHandle | None = None
        self._hibernation: asyncio.TimerHandle | None = None
        self._used_at = 0.0
        self._next_sweep: asyncio.TimerHandle | None = None

    def take(self, user: str, affinity: tuple[int, ...]) -> Member:
        fitting = [member for member in self._idle if member.user == user]
        if not fitting:
            return self.enrol(self._nursery.hatch(user))
        member = next((each for each in fitting if each.affinity == affinity), fitting[0])
        del self._idle[member]
        return member

    def enrol(self, member: Member) -> Member:
        self.members.append(member)
        self._loop.add_reader(member.orders, self._answer_bell, member)
        return member

    def release(self, member: Member, idle_max: int) -> None:
        self._used_at = processes.now()
        if processes.now() >= member.retires_at or (member.cell and not member.cell.reusable):
            self.dismiss(member)
            return
        self._idle[member] = min(member.retires_at, processes.now() + IDLE_S)
        if len(self._idle) > idle_max:
            self.dismiss(next(iter(self._idle)))
        self._plan_retirement()

    def dismiss(self, member: Member) -> None:
        self._idle.pop(member, None)
        member.dismissed = True
        self.send(member, Dismiss())

    def dismiss_idle(self) -> None:
        for member in list(self._idle):
            self.dismiss(member)

    def send(self, member: Member, order: Order) -> None:
        if not member.gone:
            member.queue(order)
            if member.pid:  # A newborn's orders wait for `flush`, so that it can be set up first.
                self.flush(member)

    def flush(self, member: Member) -> None:
        if not member.gone and not member.flush():
            self._loop.add_writer(member.orders, self._flush_on, member)

    def kill(self, member: Member) -> None:
        member.doomed = True
        if member.cell:
            member.cell.kill()
        if not member.pid:
            member.outbox.clear()
            self.dismiss(member)
        elif not member.reaped:
            os.kill(member.pid, signal.SIGKILL)  # an unreaped child, so the id is still its own
        self._sweep_in(_SWEEP_S)

    def reap(self) -> None:
        """Due on SIGCHLD. A shepherd's user may stop it, but it has limits to keep."""
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if os.WIFSTOPPED(child[1]):
                    os.kill(child[0], signal.SIGCONT)
                    continue
                self._learn_pids()
                for member in self.members:
                    member.reaped |= member.pid == child[0]

    def _plan_retirement(self) -> None:
        if self._idle and not self._retirement:
            due = min(self._idle.values())
            self._retirement = self._loop.call_later(due - processes.now() + 0.01, self._retire)

    def _retire(self) -> None:
        self._retirement = None
        for member in [each for each, due in self._idle.items() if due <= processes.now()]:
            self.dismiss(member)
        self._plan_retirement()

    def _flush_on(self, member: Member) -> None:
        if member.flush():
            self._loop.remove_writer(member.orders)
            self._listener.attend(member)

    def _answer_bell(self, member: Member) -> None:
        try:
            member.gone = not os.read(member.orders, 4096)
        except BlockingIOError:
            return
        except OSError:
            member.gone = True
        if member.gone:
            self._loop.remove_reader(member.orders)
            self._loop.remove_writer(member.orders)
            self._idle.pop(member, None)
            self._sweep_in(_SWEEP_S)
        self._listener.attend(member)

    def _learn_pids(self) -> None:
        for member in [each for each in self.members if not each.pid]:
            self._listener.collect(member)

    def _sweep_in(self, pause: float) -> None:
        if self._next_sweep:
            if self._next_sweep.when() <= self._loop.time() + pause:
                return
            self._next_sweep.cancel()
        self._next_sweep = self._loop.call_later(pause, self._sweep, pause)

    def _sweep(self, pause: float) -> None:
        self._next_sweep = None
        self.reap()
        ending = [each for each in self.members if each.gone or each.doomed]
        strays = any(each.shift for each in ending) and self._kill_strays(ending)
        for member in ending:
            if not member.gone or (member.pid and not member.reaped):
                continue
            if member.cell and member.cell.populated:
                member.cell.kill()
            elif member.cell or not (member.shift and strays):
                self._bury(member)
        if strays or any(each.gone or each.doomed for each in self.members):
            self._sweep_in(min(pause * 1.5, _SWEEP_S_MAX))

    def _kill_strays(self, ending: list[Member]) -> bool:
        """Gives whether there were any. The keeper's own helpers stay in its session."""
        census = processes.Census()
        self._learn_pids()  # after the census: a newborn leaves the session only once it can be known
        shepherds = {each.pid for each in self.members if not each.reaped}
        stuck = {each.pid for each in ending} & shepherds  # in the kernel, perhaps, with their tasks alive
        children = [each for each in census.children(os.getpid()) if each.session != os.getsid(0)]
        strays = [each for each in children if each.pid not in shepherds]
        processes.send(
            census.families(strays + [each for each in children if each.pid in stuck]), signal.SIGKILL
        )
        return bool(strays)

    def _hibernate(self) -> None:
        """An idle node should be small. Its next task waits for an interpreter to start."""
        if not self.members:
            self._nursery.stop_zygote()
            processes.release_free_memory()

    def _bury(self, member: Member) -> None:
        self.members.remove(member)
        self._listener.mourn(member)
        os.close(member.orders)
        os.close(member.news)
        if member.cell:
            member.cell.remove()
        if not self.members:
            if self._hibernation:
                self._hibernation.cancel()
            self._hibernation = self._loop.call_later(
                max(self._used_at + HIBERNATE_AFTER_S - processes.now(), 0), self._hibernate
            )
        if member.pid and not member.dismissed:
            self._loop.run_in_executor(None, self._nursery.remove_scratch, member.pid)
