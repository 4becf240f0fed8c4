"""A root keeper and other users' tasks."""

import os
import pwd
import tempfile
from pathlib import Path

import pytest

from covey.protocol.job import Ending

pytestmark = [
    pytest.mark.root,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root"),
    pytest.mark.asyncio(loop_scope="module"),
]


@pytest.fixture
def public():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


async def test_a_task_has_its_users_ids_and_no_more(node):
    nobody = pwd.getpwnam("nobody")
    for user, uid, gid in [("nobody", nobody.pw_uid, nobody.pw_gid), ("61234", 61234, 65534)]:
        script = 'grep -E "^(Uid|Gid|Groups|CapPrm):" /proc/self/status > /dev/stdout; stat -c %u $TMPDIR'
        _, printed = await node.run(node.job(script, user=user, cwd=b"/"))
        expected = ["Uid:", *[uid] * 4, "Gid:", *[gid] * 4, "Groups:", gid, "CapPrm:", "0" * 16, uid]
        assert printed.decode().split() == list(map(str, expected))


async def test_a_nameless_user_never_becomes_somebody_with_its_id(node):
    outcome, _ = await node.run(node.job("true", user=str(pwd.getpwnam("nobody").pw_uid), cwd=b"/"))
    assert (outcome.ending, "is nobody here" in outcome.reason) == (Ending.DECLINED, True)


async def test_paths_are_opened_as_the_user(node, public):
    (public / "roots").write_text("untouched")
    (public / "link").symlink_to(public / "roots")
    (public / "closed").mkdir(0o700)
    for output in ("roots", "link", "closed/new"):
        outcome, _ = await node.run(
            node.job("echo x", user="nobody", cwd=b"/", output=bytes(public / output))
        )
        assert (outcome.exit_code, "Permission denied" in outcome.reason) == (125, True)
    assert (public / "roots").read_text() == "untouched"
    outcome, _ = await node.run(node.job("true", user="nobody", cwd=bytes(public / "closed")))
    assert outcome.ending is Ending.DECLINED
    await node.run(node.job("echo x", user="nobody", cwd=b"/", output=bytes(public / "own")))
    assert (public / "own").owner() == "nobody"


async def test_users_never_share_a_shepherd_even_in_one_grant(node):
    runs = [node.job("echo $PPID; id -un", user=user, cwd=b"/", key=user) for user in ("nobody", "root")]
    if len(await node.ended(node.grant(*runs))) == 1:
        await node.complete(runs[1])
    (first, one), (second, other) = [(await node.read(run.key))[0].split() for run in runs]
    assert (one, other, first != second) == (b"nobody", b"root", True)


async def test_a_task_cannot_reach_its_shepherds_descriptors(node):
    outcome, _ = await node.run(node.job("ls /proc/$PPID/fd", user="nobody", cwd=b"/"))
    assert outcome.exit_code == 2
