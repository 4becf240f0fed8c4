import asyncio
import errno
import os
from pathlib import Path

import psutil
import pytest
import uvloop

from covey.agent.host import script
from covey.agent.host.health import ClockOffset, Pressure, clock_problem

M, G = 1 << 20, 1 << 30


def disk(free, total, inodes=(0, 0), flags=0):
    return os.statvfs_result((1, 1, total, free, free, inodes[1], inodes[0], inodes[0], flags, 255))


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (disk(3 * G, 20_000 * G), None),
        (disk(4 * M, 16 * M), None),
        (disk(0, 0), None),
        (disk(100 * M, 20_000 * G), "nearly full; make room until 1G"),
        (disk(0, 16 * M), "nearly full"),
        (disk(G, G, inodes=(5, 100_000)), "inodes"),
        (disk(G, G, flags=os.ST_RDONLY), "read-only"),
        (OSError(errno.EIO, "Input/output error"), "Input/output error"),
    ],
)
def test_disks(state, reason):
    found = Pressure(Path("/d")).of_disk(state, 0)
    assert found is None if reason is None else reason in found


def test_a_disk_near_the_threshold_does_not_flap():
    pressure = Pressure(Path("/d"))
    reasons = [pressure.of_disk(disk(free * M, 100 * G), 0) for free in (600, 500, 600, 1023, 1024, 600)]
    assert [bool(reason) for reason in reasons] == [False, True, True, True, False, False]
    assert len(set(reasons)) == 2


def test_memory_must_stay_short_for_a_while():
    pressure = Pressure(Path("/d"))
    steps = [(0, 10), (4, 300), (8, 10), (12, 10), (13, 10), (14, 300), (15, 512)]
    short = [bool(pressure.of_memory(free * M, 64 * G, now)) for now, free in steps]
    assert short == [False, False, False, False, True, True, False]


def test_a_late_answer_is_no_skew():
    clock, problems = ClockOffset(), []
    for reading in (30, 0.01, -90, -90, -90, None):
        clock.add(reading)
        problems.append(clock_problem(clock.seconds))
    assert problems == [*[None] * 4, "its clock is 1m30s behind the coordinator's; run NTP on both", None]


def write_script(folder, text, mode=0o700):
    path = folder / "check"
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("text", "reason"),
    {
        "#!/bin/sh\necho no ERROR here": None,
        "#!/bin/sh\nprintf 'ok\\r\\nERROR \\033[2Jfan \\377\\r\\n'": "says: ERROR ?[2Jfan \ufffd",
        "#!/bin/sh\nprintf '\\357\\273\\277ERROR: x' >&2; exit 1": "says: ERROR: x",
        "#!/bin/sh\necho first; echo no mount; exit 3": "exited with code 3: no mount",
        "#!/bin/sh\nkill -9 $$": "killed by signal 9",
        "#!/bin/sh\nyes": "printed more than 1M",
        "#!/bin/sh\r\ntrue\r\n": "Windows line ending",
    }.items(),
)
def test_scripts(tmp_path, run, text, reason):
    found = run(script.check(write_script(tmp_path, text)))
    assert found is None if reason is None else reason in found


def test_a_script_that_cannot_run_is_unhealthy(tmp_path):
    assert "no such file" in uvloop.run(script.check(tmp_path / "check"))
    assert "chmod +x" in uvloop.run(script.check(write_script(tmp_path, "#!/bin/sh\n", 0o600)))


def test_a_script_that_hangs_is_unhealthy(tmp_path):
    path = write_script(tmp_path, "#!/bin/sh\nsleep 1000")
    assert "did not finish within 50ms" in uvloop.run(script.check(path, 0.05))


async def test_a_child_that_holds_the_scripts_output_open_is_ended(tmp_path):
    assert (
        await script.check(write_script(tmp_path, f"#!/bin/sh\nsleep 1000 & echo $! > {tmp_path}/pid"))
        is None
    )
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        while child.status() != psutil.STATUS_ZOMBIE:
            await asyncio.sleep(0.01)
    except psutil.NoSuchProcess:
        pass
