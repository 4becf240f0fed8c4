"""Measures and limits the memory of tasks that have no cgroup to do it."""

import asyncio
import time

from ...protocol.job import Ending
from . import memory
from .actions import Halt
from .crew import Crew

_PAUSE_S = 0.2  # while a task has --memory
_UNLIMITED_PAUSE_S = 1.0
_PAUSE_S_MAX = 5.0
_SHARE_OF_TIME = 0.05


async def sample(crew: Crew, busy: asyncio.Event) -> None:
    """Runs for ever, but only while tasks do. A task shorter than a pause costs nothing."""
    pause, sampled_at = _PAUSE_S, 0.0
    while True:
        await busy.wait()
        await asyncio.sleep(pause)
        shifts = [
            (member.pid, shift)
            for member in crew.working.values()
            if (shift := member.shift) and not (member.cell and "memory" in member.cell.controllers)
        ]
        if not shifts:
            busy.clear()
        started = time.monotonic()
        running = [
            (pid, shift, shift.task, shift.begin.grant)
            for pid, shift in shifts
            if pid and abs(time.time() - shift.task.since) > _PAUSE_S / 2
        ]
        limits = [(pid, grant.allocation.memory) for pid, _, _, grant in running]
        if not limits or (
            started - sampled_at < _UNLIMITED_PAUSE_S and not any(limit for _, limit in limits)
        ):
            continue
        sizes = await asyncio.to_thread(memory.measure, limits, crew.settings.memory)
        sampled_at = time.monotonic()
        pause = min(max(_PAUSE_S, (sampled_at - started) / _SHARE_OF_TIME), _PAUSE_S_MAX)
        uses: list[memory.Use] = []
        offsets: dict[int, int] = {}
        for (_, shift, task, grant), size in zip(running, sizes, strict=True):
            if shift.task is task:
                task.peak_bytes, offsets[grant.id] = max(task.peak_bytes, size), shift.offset
                uses.append(memory.Use(grant.id, grant.allocation, size))
        for grant, reason in memory.victims(uses, crew.settings):
            crew.relay(
                Halt(grant, offsets[grant], offsets[grant] + 1, Ending.OUT_OF_MEMORY, reason, at_once=True)
            )
