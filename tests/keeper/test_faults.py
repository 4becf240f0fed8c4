"""Tasks and their results, while the agent, the keeper or a shepherd dies or freezes."""

import asyncio
import os
import signal
import sys

import psutil

from covey.agent.keeper import handle
from covey.agent.keeper.handle import stop_keeper
from covey.protocol.grants import Recorded
from covey.protocol.job import Allocation, Ending
from covey.protocol.streams import Input, Read, Taken

from .rig import CPUS, Rig, alive, pid_in, until

DETACHED = "setsid env -i sleep 100 & echo $! > pid; wait"
WAITS = "echo before; echo $$ > pid; until [ -e go ]; do sleep 0.01; done; echo after; exit 7"


def endings(outcomes):
    return [outcome.ending for outcome in outcomes]


def helpers(rig, name):
    return [child for child in psutil.Process(rig.handle.pid).children() if child.name() == name]


async def test_a_task_outlives_its_agent(tmp_path):
    (folder := tmp_path / ("long" * 40)).mkdir()
    rig = await Rig(folder).attach()
    try:
        grant = rig.grant(run := rig.job(WAITS))
        pid, keeper = await pid_in(folder / "pid"), rig.handle.pid
        await until(lambda: rig.handle.tasks == 1)
        await rig.detach()
        (folder / "go").touch()
        await until(lambda: not alive(pid))
        await rig.attach()
        assert [outcome.exit_code for outcome in await rig.ended(grant)] == [7]
        assert (rig.handle.pid, (await rig.read(run.key))[0]) == (keeper, b"before\nafter\n")
        rig.handle.send(Recorded(grant, 1, True))
        rig.handle.resync()
        rig.handle.resync()
        await until(lambda: len(rig.inventories) == 3)
        assert (rig.inventories[-1].last_grant, rig.inventories[-1].reports) == (grant, [])
    finally:
        await rig.close()


async def test_an_upgrade_keeps_tasks_input_and_identity(rig):
    grant = rig.grant(run := rig.job("cat; exit 7", input="stream", attached=True))
    (stream := await rig.stream()).send(Input(run.key, 0, b"before "))
    assert await stream.next() == Taken(7, False)
    keeper = psutil.Process(rig.handle.pid)
    await rig.detach()
    await rig.attach(jar_digest="two")
    assert (rig.handle.pid, "--resume" in keeper.cmdline()[-1]) == (keeper.pid, True)
    assert rig.inventories[0].keeper == rig.inventories[1].keeper
    (await rig.stream()).send(Input(run.key, 0, b"before after", end=True))
    [outcome] = await rig.ended(grant)
    assert (outcome.exit_code, outcome.output[0]) == (7, 0)
    assert (await rig.read(run.key))[0] == b"before after"
    assert (await rig.run(rig.job(["ls", "/proc/self/fd"])))[1].split() == [b"0", b"1", b"2", b"3"]


async def test_a_new_keeper_kills_what_was_left_and_keeps_what_was_known(rig):
    done = rig.job("echo kept; exit 7", key="done")
    await rig.complete(done, environment=b"SECRET=hunter2\0")
    grant = rig.grant(rig.job(f"echo $TMPDIR > scratch; {DETACHED}"))
    pid = await pid_in(rig.folder / "pid")
    assert b"hunter2" not in (rig.folder / "keeper/journal").read_bytes()
    keeper = psutil.Process(rig.handle.pid)
    keeper.suspend()
    for process in [*keeper.children(), keeper]:
        process.kill()
    assert endings(await rig.ended(grant)) == [Ending.LOST]
    assert not alive(pid)
    assert not os.path.exists((rig.folder / "scratch").read_text().strip())
    assert rig.inventories[0].keeper != rig.inventories[1].keeper
    assert rig.inventories[1].reports[0].outcomes[0].exit_code == 7
    assert (await rig.read("done"))[0] == b"kept\n"


async def test_tasks_die_with_their_keeper(rig):
    rig.grant(rig.job(DETACHED))
    pid, keeper = await pid_in(rig.folder / "pid"), rig.handle.pid
    await rig.detach()
    os.kill(keeper, signal.SIGKILL)
    await until(lambda: not alive(pid))


async def test_a_killed_or_stopped_shepherd_costs_one_task(rig):
    script = (
        "echo $COVEY_TASK; [ $COVEY_TASK != 3 ] || { setsid sleep 100 & echo $! > pid; kill -9 $PPID; wait; }"
    )
    outcomes = await rig.complete(run := rig.job(script, count=5))
    assert endings(outcomes) == [Ending.EXITED] * 2 + [Ending.LOST] + [Ending.EXITED] * 2
    assert not alive(await pid_in(rig.folder / "pid"))
    assert (await rig.read(run.key))[0].startswith(b"1\n2\n")
    assert (await rig.run(rig.job("kill -STOP $PPID; kill -TERM $PPID")))[0].succeeded
    for process in helpers(rig, "covey-shepherd") + helpers(rig, "covey-zygote"):
        process.kill()
    assert (await rig.run(rig.job(["true"])))[0].succeeded


async def test_an_idle_keeper_is_alone_and_wakes_for_work(tmp_path):
    impatient = (
        "import sys; from covey.agent.keeper import __main__, pool; "
        "pool.IDLE_S, pool.HIBERNATE_AFTER_S = 0.1, 0.3; __main__.main(sys.argv[1:])"
    )
    keeper = await asyncio.create_subprocess_exec(sys.executable, "-Pc", impatient, tmp_path / "keeper")
    rig = await Rig(tmp_path, spawn=False).attach()
    try:
        assert (await rig.run(rig.job(["true"])))[0].succeeded
        await until(lambda: not psutil.Process(keeper.pid).children())
        assert (await rig.run(rig.job(["true"])))[0].succeeded
    finally:
        await rig.close()
        await keeper.wait()


async def test_a_lease_ends_even_if_the_keeper_is_frozen(rig):
    grant = rig.grant(rig.job(f"trap '' TERM; {DETACHED}", lease=2.0))
    pid = await pid_in(rig.folder / "pid")
    os.kill(rig.handle.pid, signal.SIGSTOP)
    await until(lambda: not alive(pid))
    os.kill(rig.handle.pid, signal.SIGCONT)
    [outcome] = await rig.ended(grant)
    assert (outcome.ending, outcome.signal) == (Ending.LEASE_EXPIRED, signal.SIGKILL)


async def test_a_frozen_keeper_makes_its_node_unhealthy(rig, monkeypatch):
    monkeypatch.setattr(handle, "_PING_S", 0.01)
    monkeypatch.setattr(handle, "_ANSWER_PATIENCE_S", 0.1)
    os.kill(rig.handle.pid, signal.SIGSTOP)
    grant = rig.grant(rig.job(["true"]))
    await until(lambda: "does not answer" in (rig.handle.trouble or ""))
    os.kill(rig.handle.pid, signal.SIGCONT)
    assert (await rig.ended(grant))[0].succeeded
    await until(lambda: rig.handle.trouble is None)


async def test_stopping_evicts_reports_and_leaves_nothing(rig):
    grant = rig.grant(rig.job(f"trap 'exit 0' TERM; {DETACHED}", count=2))
    await pid_in(rig.folder / "pid")
    keeper = psutil.Process(rig.handle.pid)
    everybody = [keeper, *keeper.children(recursive=True)]
    await rig.handle.stop()
    assert (endings(rig.outcomes[grant]), rig.closed[grant].is_set()) == ([Ending.EVICTED], True)
    assert not any(alive(process.pid) for process in everybody)
    assert not stop_keeper(rig.folder / "keeper")


async def test_a_keeper_without_an_agent_can_be_stopped_and_tells_later(rig):
    grant = rig.grant(rig.job(DETACHED))
    pid = await pid_in(rig.folder / "pid")
    await rig.detach()
    assert await asyncio.to_thread(stop_keeper, rig.folder / "keeper")
    assert not alive(pid)
    await rig.attach()
    assert endings(rig.outcomes[grant]) == [Ending.EVICTED]


async def test_a_journal_that_cannot_be_written_starts_nothing(rig):
    keeper = psutil.Process(rig.handle.pid)
    await rig.run(rig.job(["true"]))
    limit = keeper.rlimit(psutil.RLIMIT_FSIZE)
    keeper.rlimit(psutil.RLIMIT_FSIZE, (1, limit[1]))
    assert await rig.ended(rig.grant(rig.job("touch ran", count=2))) == []
    assert "cannot write" in rig.handle.trouble
    assert not (rig.folder / "ran").exists()
    keeper.rlimit(psutil.RLIMIT_FSIZE, limit)
    await until(lambda: rig.handle.trouble is None)
    assert (await rig.run(rig.job(["true"])))[0].succeeded


async def test_the_task_furthest_above_its_share_goes_first(rig):
    await rig.detach()
    await rig.attach(memory=150 << 20, no_pin=True, cpus=(100, 101))
    hog = (
        "import sys, time; data = b'x' * (int(sys.argv[1]) << 20); print('full', flush=True); time.sleep(100)"
    )
    asked = rig.job([sys.executable, "-S", "-c", hog, "100"])
    within = rig.grant(asked, allocation=Allocation((100,), memory=120 << 20))
    (stream := await rig.stream()).send(Read(asked.key, follow=True))
    await stream.expect(b"full")
    above = rig.grant(rig.job([sys.executable, "-S", "-c", hog, "85"]), allocation=Allocation((101,)))
    assert endings(await rig.ended(above)) == [Ending.OUT_OF_MEMORY]
    assert rig.outcomes[within] == []
    _, printed = await rig.run(rig.job("nproc; cat /proc/self/oom_score_adj"), allocation=Allocation((101,)))
    assert printed.split() == [b"%d" % len(CPUS), b"500"]


async def test_an_untouched_tmpdir_is_replaced_if_cleared_away_and_goes_with_its_shepherd(rig):
    _, first = await rig.run(rig.job("printf $TMPDIR"))
    os.rmdir(first)
    _, second = await rig.run(rig.job("test -d $TMPDIR && printf $TMPDIR"))
    assert os.path.isdir(second)
    await rig.close()
    assert not os.path.exists(second)
