"""Keeps the host's vitals and health up to date for the agent."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...protocol.node import Offer, Utilization
from ...protocol.vitals import QUEUE_NAME_CHARS, QUEUES_MAX, Vitals, WorkQueue
from . import probe, script
from .allowance import allowed_cpus, allowed_memory
from .health import ClockOffset, Pressure, clock_problem
from .sample import Sample, Sampler
from .sysfs import REAL_ROOT, all_cpus

log = logging.getLogger(__name__)


class Activity(NamedTuple):
    """The numbers of a heartbeat that only the agent knows."""

    tasks_held: int = 0
    requests_in_flight: int = 0
    open_connections: int = 0
    queues: tuple[WorkQueue, ...] = ()


class Pace(NamedTuple):
    sample_s: float = 2.0
    sample_s_max: float = 15.0
    sample_cpu_share: float = 0.003  # among many processes, samples become rarer to stay within this
    stall_s: float = 30.0
    script_s: float = 10.0
    script_timeout_s: float = script.TIMEOUT_S
    first_check_s: float = 3.0
    probe_idle_s: float = 5.0
    probe_retry_s: float = 900.0
    probe_s: float = 6 * 3600.0


class Host:
    def __init__(
        self,
        offer: Offer,
        folder: Path,
        *,
        health_script: str | Path | None = None,
        sysroot: str | Path | None = None,
        activity: Callable[[], Activity] = Activity,
        on_change: Callable[[], None] | None = None,
        runs_tasks: bool = True,
        pace: Pace | None = None,
    ) -> None:
        """`on_change` is called when `unhealthy` has changed."""
        self.keeper_pid: int | None = None
        self._offer = offer
        self._cpus_offered = len(offer.cpus) if runs_tasks else 0
        self._script = Path(health_script).absolute() if health_script else None
        self._activity = activity
        self._on_change = on_change
        self._pace = pace or Pace()

        online = all_cpus(offer.topology)
        self._cpus_present = len(online)
        self._cpus_allowed = len(allowed_cpus(online, Path(sysroot or REAL_ROOT)))
        self._memory_allowed = allowed_memory()
        self._sampler = Sampler(folder)
        self._measured = self._sampler.sample(None).vitals
        self._pressure = Pressure(folder)
        self._clock = ClockOffset()
        self._checked = asyncio.Event()
        self._reasons: dict[str, str | None] = {
            "script": "the health script has not finished its first run" if self._script else None
        }

        self._speed: tuple[float, float] | tuple[None, None] = (None, None)
        self._probe: asyncio.Task[None] | None = None
        self._probe_due = 0.0 if self._cpus_offered else float("inf")
        self._busy_at = time.monotonic()

    @property
    def unhealthy(self) -> str | None:
        """Why the node should get no new work."""
        return "; ".join(filter(None, self._reasons.values())) or None

    @property
    def warnings(self) -> list[str]:
        """Problems that keep no work from the node."""
        return [problem] if (problem := clock_problem(self._clock.seconds)) else []

    def set_clock_offset(self, seconds: float | None) -> None:
        """This host's wall clock less the leader's, at each of its answers. None when the leader is gone."""
        self._clock.add(seconds)

    def utilization(self) -> Utilization | None:
        return self._measured.utilization

    def vitals(self) -> Vitals:
        activity = self._activity()
        return replace(
            self._measured,
            cpus_present=self._cpus_present,
            cpus_allowed=self._cpus_allowed,
            cpus_offered=self._cpus_offered,
            tasks_held=activity.tasks_held,
            requests_in_flight=activity.requests_in_flight,
            open_connections=activity.open_connections,
            queues=tuple(
                replace(queue, name=queue.name[:QUEUE_NAME_CHARS]) for queue in activity.queues[:QUEUES_MAX]
            ),
            gflops=self._speed[0],
            memory_bandwidth_bytes_per_second=self._speed[1],
            clock_offset_seconds=self._clock.seconds,
        )

    async def checked(self) -> None:
        """Wait a little for the health script's first verdict. Until there is one, the node is unhealthy."""
        if self._script:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._pace.first_check_s):
                    await self._checked.wait()

    async def run(self) -> None:
        """Until cancelled."""
        # A thread of its own, since slow name lookups can fill the loop's default ones.
        thread = ThreadPoolExecutor(1, "sample")
        try:
            async with asyncio.TaskGroup() as group:
                if self._script:
                    group.create_task(self._run_script(self._script))
                while True:
                    pause = await self._refresh(thread)
                    self._steer_probe(group)
                    await asyncio.sleep(pause)
        finally:
            thread.shutdown(wait=False)

    async def _run_script(self, path: Path) -> None:
        while True:
            self._judge(script=await script.check(path, self._pace.script_timeout_s))
            self._checked.set()
            await asyncio.sleep(self._pace.script_s)

    async def _refresh(self, thread: ThreadPoolExecutor) -> float:
        """Take a sample, and give the time until the next."""
        pace = self._pace
        pending = asyncio.get_running_loop().run_in_executor(thread, self._timed_sample, self.keeper_pid)
        try:
            await asyncio.wait([pending], timeout=pace.stall_s)
            if not pending.done():
                self._judge(sampling="reading its disk and processes hangs; check the kernel's log")
            sample, cost = await pending
        except OSError as error:  # out of descriptors, say
            self._judge(sampling=f"it cannot be measured ({error.strerror}); see the agent's limits")
            return pace.sample_s
        finally:
            pending.cancel()
        self._measured, now = sample.vitals, time.monotonic()
        self._judge(
            sampling=None,
            disk=self._pressure.of_disk(sample.disk, now),
            memory=self._pressure.of_memory(sample.vitals.memory_free_bytes or 0, sample.memory_total, now),
        )
        if sample.vitals.utilization is None:  # a keeper's first sample, which looks at every process
            return pace.sample_s / 4
        return min(max(pace.sample_s, cost / pace.sample_cpu_share), pace.sample_s_max)

    def _timed_sample(self, keeper_pid: int | None) -> tuple[Sample, float]:
        start = time.thread_time()
        return self._sampler.sample(keeper_pid), time.thread_time() - start

    def _judge(self, **reasons: str | None) -> None:
        before = self.unhealthy
        self._reasons.update(reasons)
        if self.unhealthy != before and self._on_change:
            self._on_change()

    def _steer_probe(self, group: asyncio.TaskGroup) -> None:
        now, use = time.monotonic(), self._measured.utilization
        if self._activity().tasks_held or (use and use.tasks.cpus > 0.1):  # short tasks fall between samples
            self._busy_at = now
            if self._probe and self._probe.cancel():
                self._probe_due = now
        elif now >= max(self._probe_due, self._busy_at + self._pace.probe_idle_s):
            room = min(self._measured.memory_free_bytes or 0, self._memory_allowed)
            if room >= probe.MEMORY_NEEDED_BYTES:
                self._probe_due = now + self._pace.probe_s
                self._probe = group.create_task(self._measure_speed())

    async def _measure_speed(self) -> None:
        try:
            self._speed = await probe.measure(self._offer.cpus[0])
        except OSError as error:
            log.info("the host's speed could not be measured: %s", error)
            self._probe_due = time.monotonic() + self._pace.probe_retry_s
