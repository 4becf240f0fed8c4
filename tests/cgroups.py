"""Keepers in cgroups of their own, as systemd gives them. They are made beneath this process's cgroup."""

import os
import subprocess
import sys
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from covey.agent.keeper.contain import own_cgroup
from tests.cluster import Cluster, wait_until

_ENTER = 'echo $$ > "$0/cgroup.procs" && exec "$@"'


def available() -> bool:
    return (own := own_cgroup()) is not None and os.access(own, os.W_OK)


@contextmanager
def delegated_keepers(cluster: Cluster, names: list[str]) -> Generator[None]:
    """Nodes of these names that start meanwhile take the keepers over. Ends the cluster."""
    top, keepers = Path(f"{own_cgroup()}/covey-test-{os.getpid()}"), list[subprocess.Popen[bytes]]()
    try:
        for name in names:
            (top / name).mkdir(parents=True)
            (cluster.root / name).mkdir()
            folder = cluster.root / name / "keeper"
            keeper = sys.executable, "-P", "-m", "covey.agent.keeper", folder, "--delegated"
            keepers.append(
                subprocess.Popen(["sh", "-c", _ENTER, top / name, *keeper], env=cluster.environment)
            )
            wait_until((folder / "keeper.sock").exists, f"the keeper of {name}")
        yield
        if not all(any((top / name).glob("tasks/*/cgroup.procs")) for name in names):
            raise RuntimeError("a keeper ran its tasks without cgroups")
    finally:
        cluster.close()
        for keeper in keepers:
            keeper.wait()
        for folder, _, _ in os.walk(top, topdown=False):
            wait_until(
                lambda empty=folder: not Path(empty, "cgroup.threads").read_text(), "a cgroup to empty"
            )
            os.rmdir(folder)
