"""What a task finds when it starts, and how it ends."""

import os
import signal
import sys

import pytest

from covey.protocol.grants import GangHost, Recall, Start, Stop
from covey.protocol.job import Allocation, Ending

from .rig import CPUS, ME, alive, pid_in, until

pytestmark = pytest.mark.asyncio(loop_scope="module")
AFFINITY = [sys.executable, "-S", "-c", "import os; print(*sorted(os.sched_getaffinity(0)))"]


async def variables(node, run=None, **grant):
    _, printed = await node.run(run or node.job(["env", "-0"]), **grant)
    entries = [entry.split(b"=", 1) for entry in printed.split(b"\0")[:-1]]
    assert len(entries) == len(dict(entries))
    return dict(entries)


async def test_outcome_and_output(node):
    run = node.job(r"printf 'a\0\377'; printf b >&2; exit 7")
    [outcome] = await node.complete(run)
    assert (outcome.ending, outcome.exit_code, outcome.signal) == (Ending.EXITED, 7, None)
    assert outcome.started <= outcome.ended
    assert outcome.peak_memory_bytes > 0
    start, end = outcome.output
    assert (await node.read(run.key, cursor=start, until=end))[:2] == (b"a\0\xff", b"b")
    outcome, _ = await node.run(node.job("kill -USR1 $$"))
    assert (outcome.exit_code, outcome.signal, outcome.output) == (None, signal.SIGUSR1, None)


async def test_covey_variables_win_and_other_bytes_arrive_unchanged(node):
    stale = b"COVEY_JOB=1\0COVEY_ITEM=x\0COVEY_HOSTS=x\0CUDA_VISIBLE_DEVICES=3\0SGE_BINDING=9\0"
    run = node.job(["env", "-0"], attempt=2, variables=((b"JOB", b"%j.%t%%%n%r"),))
    found = await variables(node, run, environment=stale + b"ODD=\xff\n=\0HOME=/h\0")
    assert {name: value for name, value in found.items() if name.startswith(b"COVEY_")} == {
        b"COVEY_JOB": b"7",
        b"COVEY_TASK": b"1",
        b"COVEY_ATTEMPT": b"2",
        b"COVEY_NODE": b"node1",
        b"COVEY_DIR": bytes(node.folder),
        b"COVEY_CPUS": b"1",
        b"COVEY_CPUSET": b"%d" % CPUS[0],
    }
    assert (found[b"ODD"], found[b"HOME"], found[b"JOB"]) == (b"\xff\n=", b"/h", b"7.1%node11")
    assert (found[b"USER"], found[b"CUDA_VISIBLE_DEVICES"]) == (ME.encode(), b"")
    assert b"/bin" in found[b"PATH"]
    assert b"SGE_BINDING" not in found
    found = await variables(node, allocation=Allocation(CPUS[:1], gpus=("0", "2")))
    assert found[b"CUDA_VISIBLE_DEVICES"] == b"0,2"


async def test_items_replace_braces(node):
    run = node.job(["sh", "-c", 'echo "$COVEY_TASK|$COVEY_ITEM|$1"', "-", "<{}>"], items=[b"a b", b"$x\xfe"])
    await node.complete(run)
    assert (await node.read(run.key))[0] == b"1|a b|<a b>\n2|$x\xfe|<$x\xfe>\n"
    assert (await node.read(run.key, task=2))[0] == b"2|$x\xfe|<$x\xfe>\n"
    assert (await node.run(node.job(["echo", "{}"])))[1] == b"{}\n"


@pytest.mark.parametrize(
    ("binding", "unpinned", "expected"),
    [
        (None, False, CPUS[-1:]),
        ("set", False, CPUS[-1:]),
        (None, True, CPUS),
        ("env", False, CPUS),
        ("pe", False, CPUS),
    ],
)
async def test_pinning(node, binding, unpinned, expected):
    grant = {"allocation": Allocation(CPUS[-1:], cores=((0, 3),)), "binding": binding}
    _, printed = await node.run(node.job(AFFINITY, unpinned=unpinned), **grant)
    assert tuple(map(int, printed.split())) == expected
    _, printed = await node.run(node.job('echo "$SGE_BINDING"; cat ${PE_HOSTFILE:-/dev/null}'), **grant)
    told = {None: "\n", "pe": "\nnode1 1 all.q@node1 0,3\n"}.get(binding, f"{CPUS[-1]}\n")
    assert printed.decode() == told


async def test_a_task_never_starts_on_other_cpus(node):
    outcome, _ = await node.run(node.job(["true"]), allocation=Allocation((60_000,)))
    assert (outcome.ending, outcome.exit_code) == (Ending.NOT_STARTED, 125)


async def test_a_clean_start(node):
    _, printed = await node.run(node.job(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]))
    assert [int(word, 16) for word in printed.split()[1::2]] == [0, 0]
    assert (await node.run(node.job(["ls", "/proc/self/fd"])))[1].split() == [b"0", b"1", b"2", b"3"]
    _, printed = await node.run(node.job("umask; pwd; cat; ulimit -n", umask=0o027))
    assert printed.decode().split() == ["0027", str(node.folder), "1024"]
    _, printed = await node.run(node.job(["cut", "-d", " ", "-f", "41", "/proc/self/stat"]))
    assert int(printed) == os.sched_getscheduler(0)


async def test_commands_are_found_as_a_shell_finds_them(node, tmp_path):
    for name, text, mode in [
        ("plain", "echo plain $1", 0o755),
        ("locked", "true", 0o644),
        ("orphan", "#!/no/such\n", 0o755),
        ("binary", "\x7fELF\0\0", 0o755),
    ]:
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)
    path = b"PATH=/nowhere:%s\0" % bytes(tmp_path)
    assert (await node.run(node.job(["plain", "x"]), environment=path))[1] == b"plain x\n"
    for command, code, reason in [
        ("ls", 127, "ls: command not found"),
        ("", 127, "command not found"),
        ("./nothing", 127, "No such file"),
        ("orphan", 127, "interpreter"),
        ("locked", 126, "Permission denied"),
        ("binary", 126, "Exec format error"),
        ("/", 126, "Is a directory"),
    ]:
        outcome, _ = await node.run(node.job([command]), environment=path)
        assert (outcome.ending, outcome.exit_code) == (Ending.NOT_STARTED, code)
        assert reason in outcome.reason
    outcome, _ = await node.run(node.job(["echo", "a\0b"]))
    assert (outcome.exit_code, "NUL" in outcome.reason) == (125, True)


async def test_a_script_is_saved_for_the_task_and_removed(node):
    run = node.job(["sh", "SCRIPT", "x"], script=b'echo "$0" $1', script_at=1, count=2)
    await node.complete(run)
    for line in (lines := (await node.read(run.key))[0].splitlines()):
        path, argument = line.split()
        assert (os.path.exists(path), argument) == (False, b"x")
    assert len(lines) == 2


async def test_tmpdir_is_private_empty_and_removed(node):
    script = 'cd $TMPDIR; ls -A; stat -c "%a $TMPDIR" .; mkdir -p a/b; touch a/b/c; chmod 0 a/b a'
    run = node.job(script, count=3)
    await node.complete(run)
    lines = [line.split() for line in (await node.read(run.key))[0].splitlines()]
    assert [(mode, os.path.exists(path)) for mode, path in lines] == [(b"700", False)] * 3


async def test_a_tmpdir_with_its_times_reset_is_not_taken_for_untouched(node):
    outcome, _ = await node.run(node.job("echo stale > $TMPDIR/out.o; find $TMPDIR -exec touch -d @0 {} +"))
    assert outcome.succeeded
    assert (await node.run(node.job("ls -A $TMPDIR; echo end")))[1] == b"end\n"


async def test_the_jobs_of_one_grant_keep_their_output_apart(node):
    options = [{}, {}, {"output": b"/dev/null"}, {}, {}, {}]
    scripts = "true", "echo 1", "echo 2", "true", "echo 4", "echo 5"
    runs = [node.job(script, key=f"apart{at}", **options[at]) for at, script in enumerate(scripts)]
    assert all(outcome.succeeded for outcome in await node.ended(node.grant(*runs)))
    assert [(await node.read(run.key))[0] for run in runs] == [b"", b"1\n", b"", b"", b"4\n", b"5\n"]


async def test_output_files(node, tmp_path):
    pattern, script = bytes(tmp_path / "%j.%t.%a%%"), "echo out; echo err >&2"
    for append, expected in [(False, 1), (True, 2), (False, 1)]:
        await node.complete(node.job(script, count=2, output=pattern, append=append))
        assert (tmp_path / "7.2.2%").read_text() == "out\nerr\n" * expected
    assert (await node.run(node.job(script, error=bytes(tmp_path / "e"))))[1] == b"out\n"
    assert (tmp_path / "e").read_text() == "err\n"
    outcome, _ = await node.run(node.job(script, output=b"/no/such/file"))
    assert (outcome.exit_code, outcome.reason) == (
        125,
        "cannot write to /no/such/file: No such file or directory",
    )


@pytest.mark.parametrize(
    ("lack", "named"), [({"cwd": b"/no/such"}, "/no/such"), ({"user": "no-one"}, "no-one")]
)
async def test_declining_hands_back_the_rest(node, lack, named):
    [outcome] = await node.ended(node.grant(node.job(["true"], count=5, **lack)))
    assert (outcome.ending, named in outcome.reason) == (Ending.DECLINED, True)


async def test_every_task_of_a_long_run_runs_once(node, tmp_path):
    outcomes = await node.complete(node.job(f"echo $COVEY_TASK >> {tmp_path}/ran", count=300))
    assert all(outcome.succeeded for outcome in outcomes)
    assert (tmp_path / "ran").read_text().split() == [str(index) for index in range(1, 301)]


async def test_a_long_task_hands_back_the_rest_and_is_no_success_when_cut_off(node, tmp_path):
    grant = node.grant(node.job(f"trap 'exit 0' TERM; echo $$ >> {tmp_path}/pid; sleep 100 & wait", count=4))
    await until(lambda: any(report.keep == 1 for report in node.reports[grant]))
    await pid_in(tmp_path / "pid")
    node.handle.send(Stop(grant, 0, 1, Ending.CANCELLED, "by the test"))
    [outcome] = await node.ended(grant)
    assert (outcome.ending, outcome.reason, outcome.succeeded) == (Ending.CANCELLED, "by the test", False)


async def test_a_blocked_start_holds_up_nobody(node, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")  # Opening it blocks, as a hung mount would.
    grant = node.grant(node.job(["true"], count=3, output=bytes(fifo)))
    assert (await node.run(node.job(["true"])))[0].succeeded
    await until(lambda: any(report.keep == 1 for report in node.reports[grant]))
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)):
        assert [outcome.succeeded for outcome in await node.ended(grant)] == [True]


async def test_time_limit_and_warning_signal(node):
    outcome, _ = await node.run(node.job(["sleep", "100"], time_limit=0.05))
    assert (outcome.ending, outcome.signal) == (Ending.TIME_LIMIT, signal.SIGTERM)
    outcome, _ = await node.run(node.job(["sleep", "100"], time_limit=0.05, warn_signal=signal.SIGUSR2.value))
    assert (outcome.ending, outcome.signal) == (Ending.TIME_LIMIT, signal.SIGUSR2)


async def test_what_a_task_leaves_behind_is_gone_before_its_outcome(node, tmp_path):
    daemon = f"setsid env -i sh -c 'echo $$ > {tmp_path}/pid; exec sleep 100'"
    outcome, _ = await node.run(node.job(f"({daemon} &); until [ -s {tmp_path}/pid ]; do sleep 0.01; done"))
    assert outcome.succeeded
    assert not alive(await pid_in(tmp_path / "pid"))


@pytest.mark.slow
async def test_sigkill_follows_the_grace(node, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    blocked = node.grant(node.job(["true"], output=bytes(tmp_path / "fifo"), time_limit=0.1))
    deaf = node.grant(node.job(f"trap '' TERM; setsid sleep 100 & echo $! > {tmp_path}/pid; wait"))
    pid = await pid_in(tmp_path / "pid")
    node.handle.send(Stop(deaf, 0, 1, Ending.CANCELLED, "by the test"))
    [outcome] = await node.ended(deaf)
    assert (outcome.ending, outcome.signal, alive(pid)) == (Ending.CANCELLED, signal.SIGKILL, False)
    assert outcome.ended - outcome.started >= 10
    assert [each.ending for each in await node.ended(blocked)] == [Ending.TIME_LIMIT]


async def test_memory_is_enforced_by_sampling(node):
    hog = [sys.executable, "-S", "-c", "import time; data = b'x' * (100 << 20); time.sleep(100)"]
    outcome, _ = await node.run(node.job(hog), allocation=Allocation(CPUS[:1], memory=50 << 20))
    assert (outcome.ending, outcome.signal) == (Ending.OUT_OF_MEMORY, signal.SIGKILL)
    assert outcome.peak_memory_bytes > 50 << 20
    assert outcome.cpu_seconds > 0


async def test_a_gang_starts_only_when_told(node, tmp_path):
    gang = [GangHost("b", Allocation((0, 1))), GangHost("node1", Allocation((0,)))]
    run = node.job(f"touch {tmp_path}/ran; echo $COVEY_HOSTS; cat $PE_HOSTFILE")
    started, recalled = node.grant(run, gang=gang), node.grant(run, gang=gang)
    declined = node.grant(node.job(["true"], cwd=b"/no/such"), gang=gang)
    await until(lambda: node.reports[started] and node.reports[recalled])
    assert node.reports[started][0].ready
    node.handle.send(Recall(recalled))
    assert await node.ended(recalled) == []
    assert (await node.ended(declined))[0].ending is Ending.DECLINED
    assert not any(report.ready for report in node.reports[declined])
    assert not (tmp_path / "ran").exists()
    node.handle.send(Start(started))
    await node.ended(started)
    expected = b"b,node1\nb 2 all.q@b UNDEFINED\nnode1 1 all.q@node1 UNDEFINED\n"
    assert (await node.read(run.key))[0] == expected
