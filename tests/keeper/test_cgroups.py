"""Containment, on a real systemd machine. `guest.py` holds the checks."""

import compileall
import importlib
import shutil
import subprocess
from pathlib import Path

import pytest

TESTVM = Path(__file__).parents[3] / "shared/tools/testvm"
PACKAGES = ["covey.protocol", "covey.agent", "tests.keeper", "msgspec", "uvloop"]
SCRIPT = "PYTHONPATH=/mnt/share python3 -um tests.keeper.guest || { journalctl -u keeper; exit 1; }"


@pytest.mark.vm
@pytest.mark.timeout(600)
@pytest.mark.skipif(not TESTVM.exists(), reason="needs ../shared/tools/testvm")
def test_tasks_are_contained_and_accounted(tmp_path):
    share = tmp_path / "share"
    for name in PACKAGES:
        source = Path(importlib.import_module(name).__file__).parent
        shutil.copytree(source, share / name.replace(".", "/"), ignore=shutil.ignore_patterns("*.c"))
    compileall.compile_dir(share, quiet=1)
    (tmp_path / "script").write_text(SCRIPT)
    result = subprocess.run([TESTVM, "--share", share, tmp_path / "script"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("passed check_") == 5
