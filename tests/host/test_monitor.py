import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from covey.agent.host import probe
from covey.agent.host.monitor import Activity, Host, Pace
from covey.agent.host.offer import build_offer
from covey.agent.host.sample import ProcessTree, Sampler
from tests.host.test_health import write_script

FAST = Pace(sample_s=0.01, sample_s_max=0.01, script_s=0.01, first_check_s=60, probe_idle_s=0)
HOLD = f"{sys.executable} -Sc 'x = b\"x\" * (64 << 20); print(flush=True); import time; time.sleep(1000)' &"
BURN = f"{sys.executable} -Sc 'import time\nwhile time.process_time() < 0.2: pass'; echo"


@contextlib.contextmanager
def shell():
    """Stands in for a keeper. Gives its id, and a function that runs a command until it prints a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh"], text=True, start_new_session=True, **pipes) as process:

        def run(command):
            print(command, file=process.stdin, flush=True)
            process.stdout.readline()

        try:
            yield process.pid, run
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_tree_counts_its_descendants_alone_and_those_already_reaped():
    with shell() as (pid, run), shell() as (_, run_outside):
        tree = ProcessTree(pid)
        run_outside(HOLD)
        assert tree.measure().physical_bytes == 0
        run(BURN)
        assert tree.measure().cpu_seconds >= 0.15
        run(f"({HOLD} wait) &")
        use = tree.measure()
        assert 64 << 20 < use.physical_bytes < 128 << 20
        assert use.virtual_bytes > use.physical_bytes


def test_a_stranger_is_looked_at_once(monkeypatch):
    seen = []
    spy = SimpleNamespace(Error=psutil.Error, Process=lambda pid: seen.append(pid) or psutil.Process(pid))
    monkeypatch.setattr("covey.agent.host.sample.psutil", spy)
    with shell() as (pid, _), shell() as (stranger, _):
        tree = ProcessTree(pid)
        tree.measure()
        tree.measure()
    assert seen.count(stranger) == 1


def test_samples_keep_tasks_apart_from_the_rest(tmp_path):
    with shell() as (pid, run):
        sampler = Sampler(tmp_path)
        assert sampler.sample(pid).vitals.utilization is None
        run(HOLD)
        run(BURN)
        vitals, total, _ = sampler.sample(pid)
    assert vitals.memory_tasks_bytes > 64 << 20
    assert vitals.memory_tasks_bytes + vitals.memory_other_bytes + vitals.memory_free_bytes == total
    assert 0 < vitals.utilization.tasks.cpus <= vitals.utilization.node.cpus
    assert 0 < vitals.disk_free_bytes <= vitals.disk_total_bytes
    assert 0 <= vitals.cpu_idle_seconds < vitals.cpu_total_seconds


@contextlib.asynccontextmanager
async def running(folder, pace=FAST, runs_tasks=False, **options):
    host = Host(build_offer(), folder, pace=pace, runs_tasks=runs_tasks, **options)
    task = asyncio.create_task(host.run())
    try:
        yield host
    finally:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def samples(host, count):
    for _ in range(count):
        await until(lambda last=host.vitals().sampled: host.vitals().sampled != last)  # noqa: B008


async def test_health_follows_the_script_and_each_change_is_told_once(tmp_path):
    says = tmp_path / "says"
    says.write_text("fine")
    changes = []
    path = write_script(tmp_path, f"#!/bin/sh\ncat {says}")
    async with running(
        tmp_path, health_script=path, on_change=lambda: changes.append(host.unhealthy)
    ) as host:
        assert "first run" in host.unhealthy
        await host.checked()
        assert host.unhealthy is None
        says.write_text("ERROR fan")
        await until(lambda: host.unhealthy)
        await samples(host, 5)
        says.write_text("fine")
        await until(lambda: not host.unhealthy)
    assert changes == [None, "the health script says: ERROR fan", None]


async def test_a_vanished_folder_is_unhealthy(tmp_path):
    async with running(tmp_path / "node") as host:
        assert "cannot be reached" in await reason(host)
        assert host.vitals().disk_free_bytes is None
        (tmp_path / "node").mkdir()
        await until(lambda: not host.unhealthy)


async def reason(host):
    await until(lambda: host.unhealthy)
    return host.unhealthy


async def test_a_hung_disk_is_unhealthy_and_leaves_the_loop_running(tmp_path, monkeypatch):
    back, real = threading.Event(), os.statvfs
    async with running(tmp_path, FAST._replace(stall_s=0.05)) as host:
        monkeypatch.setattr(os, "statvfs", lambda path: back.wait(60) and real(path))
        assert "hangs" in await reason(host)
        back.set()
        await until(lambda: not host.unhealthy)


async def test_speed_is_measured_only_while_idle_and_then_left_alone(tmp_path, monkeypatch):
    probes, tasks = [], 1

    async def measure(_cpu):
        probes.append(asyncio.get_running_loop().create_future())
        return await probes[-1]

    monkeypatch.setattr(probe, "measure", measure)
    monkeypatch.setattr(probe, "MEMORY_NEEDED_BYTES", 0)
    async with running(tmp_path, runs_tasks=True, activity=lambda: Activity(tasks)) as host:
        await samples(host, 3)
        assert not probes
        tasks = 0
        await until(lambda: probes)
        tasks = 1
        await until(probes[0].cancelled)
        assert host.vitals().gflops is None
        tasks = 0
        await until(lambda: probes[1:])
        probes[1].set_result((50.0, 2e10))
        await samples(host, 3)
        assert (host.vitals().gflops, host.vitals().memory_bandwidth_bytes_per_second) == (50.0, 2e10)
        assert len(probes) == 2


@pytest.mark.slow  # It yields to everything else, so on a busy machine it takes long.
async def test_the_probe_gives_figures_that_a_real_core_can_have():
    gflops, bandwidth = await probe.measure(min(os.sched_getaffinity(0)))
    assert 0.01 < gflops < 2000
    assert 1e7 < bandwidth < 2e12
