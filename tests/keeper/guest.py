"""Runs as root in the test machine: a keeper in a delegated cgroup, with a rig as its agent."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from covey.protocol.grants import Stop
from covey.protocol.job import Allocation, Ending

from .rig import Rig, alive, pid_in, until

MIB = 1 << 20
FOLDER = Path("/run/node")
HOG = "import sys, time; data = b'x' * (int(sys.argv[1]) << 20); time.sleep(float(sys.argv[2]))"


def hog(mib, seconds):
    return f'python3 -S -c "{HOG}" {mib} {seconds}'


async def check_cpuset(rig):
    widen = "import os; os.sched_setaffinity(0, range(8)); print(*sorted(os.sched_getaffinity(0)))"
    for cpus, unpinned, expected in [
        ((4, 5), False, b"4 5\n"),
        ((2,), False, b"2\n"),
        ((2,), True, b"2 3 4 5\n"),
    ]:
        run = rig.job(["python3", "-S", "-c", widen], user="alice", unpinned=unpinned)
        assert (await rig.run(run, allocation=Allocation(cpus)))[1] == expected
    assert (await rig.run(rig.job("id -Gn", user="alice")))[1] == b"alice bob\n"


async def check_memory_limit(rig):
    neighbour = rig.grant(
        rig.job("echo $$ > neighbour; exec sleep 300", user="bob"), allocation=Allocation((3,))
    )
    pid = await pid_in(FOLDER / "neighbour")
    run = rig.job(f"echo before; sleep 300 & echo $! > sibling; {hog(200, 300)}; exit 0", user="alice")
    outcome, printed = await rig.run(run, allocation=Allocation((2,), memory=48 * MIB))
    assert (outcome.ending, printed) == (Ending.OUT_OF_MEMORY, b"before\n"), outcome
    assert "48" in outcome.reason
    assert 47 * MIB < outcome.peak_memory_bytes < 50 * MIB, outcome
    assert alive(pid)
    assert not alive(await pid_in(FOLDER / "sibling"))
    await rig.detach()
    await attach(rig, "upgraded")
    rig.handle.send(Stop(neighbour, 0, 1, Ending.CANCELLED, "by the test"))
    assert (await rig.ended(neighbour))[0].ending is Ending.CANCELLED


async def check_accounting(rig):
    both = f"{hog(40, 4)} & {hog(40, 4)}; wait"
    outcome, _ = await rig.run(rig.job(both), allocation=Allocation((2, 3)))
    assert outcome.succeeded and outcome.peak_memory_bytes > 80 * MIB and outcome.cpu_seconds > 0, outcome
    outcome, _ = await rig.run(rig.job("sleep 0.2"), allocation=Allocation((2, 3)))
    assert outcome.peak_memory_bytes < 16 * MIB, outcome
    run = rig.job(["cat", "/proc/self/cgroup"], count=20)
    await rig.complete(run, allocation=Allocation((2,)))
    cells = set((await rig.read(run.key))[0].split())
    assert len(cells) < 3 and all(b"/keeper.service/tasks/" in cell for cell in cells), cells


async def check_leftover_of_another_user(rig):
    """As after `sudo daemon &`: the shepherd may not kill it, so the keeper must."""
    subprocess.run(["install", "-m4755", "/usr/bin/setpriv", "/usr/local/bin/as-root"], check=True)
    script = "/usr/local/bin/as-root --reuid=0 sh -c 'echo $$ > left; exec sleep 300' &"
    outcome, _ = await rig.run(
        rig.job(f"{script} until [ -s left ]; do sleep 0.1; done; exit 7", user="alice"),
        allocation=Allocation((2,)),
    )
    assert (outcome.ending, outcome.exit_code) == (Ending.EXITED, 7), outcome
    assert not alive(await pid_in(FOLDER / "left"))


async def check_node_running_out(rig):
    asked = rig.grant(rig.job(hog(250, 300)), allocation=Allocation((2,), memory=300 * MIB))
    await until(lambda: int(Path(rig.handle.cgroup, "memory.current").read_text()) > 250 * MIB)
    outcome, _ = await rig.run(rig.job(hog(200, 300)), allocation=Allocation((3,)))
    assert outcome.ending is Ending.OUT_OF_MEMORY and "node ran out" in outcome.reason, outcome
    assert rig.outcomes[asked] == []
    await asyncio.to_thread(subprocess.run, ["systemctl", "stop", "keeper"], check=True)
    assert (await rig.ended(asked))[0].ending is Ending.EVICTED
    assert not os.path.exists(rig.handle.cgroup)


async def attach(rig, digest):
    await rig.attach(cpus=(2, 3, 4, 5), memory=400 * MIB, jar_digest=digest)


async def main():
    FOLDER.mkdir()
    FOLDER.chmod(0o777)
    subprocess.run(["usermod", "-aG", "bob", "alice"], check=True)
    properties = ["Type=notify", "Delegate=yes", "KillMode=mixed", "OOMPolicy=continue"]
    unit = ["systemd-run", "--unit=keeper", "-EPYTHONPATH", *(f"-p{each}" for each in properties)]
    subprocess.run([*unit, sys.executable, "-P", "-m", "covey.agent.keeper", FOLDER / "keeper"], check=True)
    await attach(rig := Rig(FOLDER, spawn=False), "first")
    for check in (
        check_cpuset,
        check_memory_limit,
        check_accounting,
        check_leftover_of_another_user,
        check_node_running_out,
    ):
        await check(rig)
        print("passed", check.__name__)


if __name__ == "__main__":
    asyncio.run(main())
