"""covey from its wheel, under a real systemd with cgroup v2 on two sockets. One boot runs `guest.py`."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent import guest

ROOT = Path(__file__).parents[2]
TESTVM = ROOT.parent / "shared" / "tools" / "testvm"

pytestmark = [
    pytest.mark.vm,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not TESTVM.exists(), reason="needs ../shared/tools/testvm"),
]


@pytest.fixture(scope="module")
def transcript(tmp_path_factory):
    source, share = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("share")
    for name in ("protocol", "agent", "coordinator", "client", "deploy"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", source, source], check=True)
    subprocess.run(
        [*pip, "install", "--target", share / "site", *source.glob("*.whl")], check=True, umask=0o022
    )
    share.chmod(0o755)
    command = [TESTVM, "--share", share, "--timeout", "1200", guest.__file__]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


@pytest.mark.parametrize("name", [function.__name__ for function in guest.CHECKS])
def test_in_the_guest(transcript, name):
    assert f"passed {name}\n" in transcript, transcript
