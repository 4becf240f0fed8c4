"""`make demo`: real work on a throw-away cluster of three nodes, through the death of its coordinator."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from covey.client import Cluster

COVEY = Path(sys.executable).with_name("covey")
TASKS = 300


def step(title: str) -> None:
    print(f"\n# {title}", flush=True)


def covey(*words: str) -> None:
    print(f"$ covey {shlex.join(words)}", flush=True)
    subprocess.run([COVEY, *words], check=True, stdin=subprocess.DEVNULL)


def fail_over(cluster: Cluster, record: Path) -> None:
    leader = cluster.nodes(cluster.status().coordinator)[0]
    script = (
        f'seq "$COVEY_TASK" 20000 | sha256sum; sleep 0.02; echo "$COVEY_TASK" >> {shlex.quote(str(record))}'
    )
    job = cluster.submit(["sh", "-c", script], name="checksums", array=range(1, TASKS + 1))
    for progress in job.progress(0.05):
        if progress.counts["succeeded"] >= TASKS // 5:
            break
    print(
        f"{job.show().counts['succeeded']} of {TASKS} tasks are done. SIGKILL to {leader.name}, which leads."
    )
    os.kill(leader.heartbeat["pid"], signal.SIGKILL)
    covey("run", "sh", "-c", "echo the cluster still takes work, here on $COVEY_NODE")
    covey("status")

    step(f"{leader.name} comes back, and reports the tasks that ended meanwhile")
    covey("up")
    covey("wait", str(job.id))
    if Counter(map(int, record.read_text().split())) != Counter(range(1, TASKS + 1)):
        sys.exit("the tasks' own record does not show each of them once")
    hosts = Counter(task.node for task in job.tasks())
    print(f"Each of the {TASKS} tasks ran exactly once: {dict(sorted(hosts.items()))}")


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="covey-demo") as folder:
        # Apart from any cluster of the user's own.
        os.environ.update(XDG_RUNTIME_DIR=folder, TMPDIR=folder)
        for name in "COVEY_DIR", "COVEY_LOCAL":
            os.environ.pop(name, None)
        try:
            step("Three nodes find each other and elect a coordinator")
            covey("up")
            covey("nodes")
            step("Affinity: a node that a task must run on, and one that it would rather")
            where = "sh", "-c", "echo on $COVEY_NODE, pinned to CPU $COVEY_CPUSET"
            covey("run", "--node", "node2", *where)
            covey("run", "--prefer", "node3=10", "--prefer", "node1=5", *where)
            step("An array, and a coordinator that dies in the middle of it")
            with Cluster() as cluster:
                fail_over(cluster, Path(folder, "record"))
            covey("jobs", "--all")
            covey("nodes")
        finally:
            covey("down")


if __name__ == "__main__":
    main()
