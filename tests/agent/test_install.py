"""The parts of `coveyd install` that need no systemd. `test_vm.py` has the rest."""

import os
import subprocess
from pathlib import Path

import pytest

from covey.agent import systemd, trust
from covey.protocol.errors import CoveyError

EXAMPLES = Path(__file__).parents[2] / "deploy" / "examples"


def test_paths_stay_text_in_units():
    units = systemd.render("/opt/a b%/python", Path("/etc/@DIR@"), Path('/v/%h $X "q" \\'), user=False)
    assert '--config "/etc/@DIR@" --dir "/v/%%h $$X \\"q\\" \\\\"\n' in units["covey.service"]
    assert 'ExecStart="/opt/a b%%/python" -P' in units["covey-keeper.service"]


@pytest.mark.parametrize(
    ("python", "folder"), [("/bin/python", "/v\nExecStartPre=/bin/x"), ("/$a/python", "/v")]
)
def test_what_a_unit_cannot_hold_is_refused(python, folder):
    with pytest.raises(CoveyError):
        systemd.render(python, Path("/etc/c"), Path(folder), user=False)


def test_units_in_a_shared_home_follow_the_host():
    units = systemd.render("/bin/python", Path("/c"), Path("/home/a/state/n1"), user=True, host="n1")
    assert '"/home/a/state/%H/keeper"' in units["covey-keeper.service"]
    assert "WantedBy=default.target" in units["covey.service"]


@pytest.mark.root
@pytest.mark.parametrize("weak", ["above", "above/code", "above/code/deep/module.py", "elsewhere/linked.py"])
@pytest.mark.parametrize("weaken", [lambda path: path.chmod(0o757), lambda path: os.chown(path, 1234, 0)])
def test_code_that_another_user_can_change_is_found(tmp_path, weak, weaken):
    code = tmp_path / "above" / "code"
    for file in (code / "deep" / "module.py", tmp_path / "elsewhere" / "linked.py"):
        file.parent.mkdir(parents=True)
        file.touch(0o644)
    (code / "link.py").symlink_to("../../elsewhere/linked.py")
    (code / "loop").symlink_to(".")
    assert trust.weak_spot([code, code / "absent.zip"]) is None
    weaken(tmp_path / weak)
    assert Path(weak).name in trust.weak_spot([code])


def test_the_ssh_example_makes_three_founders_and_reports_failures(tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text('#!/bin/sh\ntar -xOf - ./setup >"$3.setup"; echo "$4" >"$3.command"; [ "$3" != d ]\n')
    ssh.chmod(0o755)
    for name in ("covey.whl", "key"):
        (tmp_path / name).touch()
    done = subprocess.run(
        [EXAMPLES / "install-hosts.sh", "covey.whl", "key", "root@a", "b", "c", "d"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (1, "failed on d\n")
    assert (tmp_path / "root@a.command").read_text().endswith(" --join a --join b --join c --expect 3\n")
    assert (tmp_path / "d.command").read_text().endswith(" --join a --join b --join c\n")
    assert "coveyd install --key-file cluster.key" in (tmp_path / "d.setup").read_text()
