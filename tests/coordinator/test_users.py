"""Two real users on a root cluster."""

import os
import pwd
import tempfile
from pathlib import Path

import pytest

from covey.client import Cluster as Client
from covey.protocol.errors import DeniedError
from tests.cluster import Cluster

pytestmark = [pytest.mark.root, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]


def client_of(user, node):
    """The kernel notes who connects, so each call is made under that user's id."""

    def call(action):
        os.seteuid(pwd.getpwnam(user).pw_uid)
        try:
            with Client(node.dir) as client:
                return action(client)
        finally:
            os.seteuid(0)

    return call


def test_one_user_cannot_touch_or_read_anothers_job():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, Cluster(folder) as cluster:
        root = Path(folder)
        root.chmod(0o755)
        home, away, _ = cluster.start(3)
        owner, other = client_of("daemon", home), client_of("nobody", home)
        command = ["sh", "-c", "id -un; echo $COVEY_ITEM"]
        job = owner(lambda c: c.submit(command, each=["secret"], cwd="/", node=away.name, token="t").id)
        assert owner(lambda c: (c.wait(job).user, c.job(job).output())) == ("daemon", b"daemon\nsecret\n")

        seen = other(lambda c: (c.show(job), list(c.tasks(job))))
        assert (seen[0].state, seen[0].argv, seen[0].cwd, seen[1][0].item) == ("succeeded", None, None, None)
        assert other(lambda c: c.submit(["true"], cwd="/", token="t").id) != job
        for action in (
            lambda c: c.job(job).output(),
            lambda c: c.cancel(job),
            lambda c: c.hold(job),
            lambda c: c.retry(job),
            lambda c: c.drain(away.name),
            lambda c: c.forget(away.name),
            lambda c: c.allow_jar("0" * 64),
            lambda c: c.set_rules("#!/bin/sh"),
            lambda c: c.rules(),
            lambda c: c.backup(f"/tmp/{root.name}.backup"),
        ):
            with pytest.raises(DeniedError):
                other(action)

        missing = owner(lambda c: c.submit(["{}"], each=["/secret"], cwd="/").wait().id)

        def reasons(c):
            seen = c.show(missing).failure, c.wait(missing).failure, *c.tasks(missing), *c.results(missing)
            return ["/secret" in text for text in (c.why(missing).summary, *(task.reason for task in seen))]

        assert (owner(reasons), other(reasons)) == ([True] * 5, [False] * 5)

        (root / "roots").write_text("untouched")
        (root / "link").symlink_to(root / "roots")
        (root / "closed").mkdir(0o700)
        for options in ({"output": root / "roots"}, {"output": root / "link"}, {"cwd": root / "closed"}):
            state = other(lambda c, o=options: c.submit(["touch", "new"], **{"cwd": "/", **o}).wait().state)
            assert state == "failed"
        assert ((root / "roots").read_text(), list((root / "closed").iterdir())) == ("untouched", [])
        with Client(home.dir) as client:
            assert client.job(job).output() == b"daemon\nsecret\n"
