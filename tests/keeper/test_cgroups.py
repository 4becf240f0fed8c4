"""Containment: on a real systemd machine, for which `guest.py` holds the checks, and on this one."""

import compileall
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cgroups import available, delegated_keepers
from tests.cluster import Cluster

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


@pytest.mark.root
@pytest.mark.skipif(not available(), reason="needs to make cgroups beneath its own")
def test_a_keeper_uses_whatever_tree_of_version_2_it_is_given(tmp_path):
    with Cluster(tmp_path) as cluster, delegated_keepers(cluster, ["node1"]):
        cluster.start(1)
        assert "/node1/tasks/" in cluster.covey("run", "grep", "^0::", "/proc/self/cgroup").stdout
        hog = sys.executable, "-c", "import time; data = b'x' * (200 << 20); time.sleep(100)"
        assert "memory" in cluster.covey("run", "--memory", "50M", *hog, check=False).stderr
