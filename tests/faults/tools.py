"""What the tests of faults share."""

import contextlib
import fcntl
import subprocess
from typing import NamedTuple

import psutil

from covey import client
from tests.cluster import is_running, wait_until


def api(node):
    return client.Cluster(node.dir, environment=b"PATH=/usr/bin:/bin\0")


def cut_power(*nodes):
    """End all their processes and tasks. All are stopped first, so none sees another die."""
    stopped = set()
    roots = [node.pid(kind) for node in nodes for kind in ("agent", "keeper")]
    while running := _families(filter(None, roots)) - stopped:
        for process in running:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        stopped |= running
    for process in stopped:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(is_running(process.pid) for process in stopped), "the power to go")
    for node in nodes:
        node.process.wait()


def _families(pids):
    found = set()
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= {process := psutil.Process(pid), *process.children(recursive=True)}
    return found


def recover(node, *options, check=True):
    cluster = node.cluster
    command = [*cluster.coveyd, "recover", "--dir", node.dir, "--key-file", cluster.key_file, *options]
    done = subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=60)
    assert not check or done.returncode == 0, done.stderr
    return done


def forget(cluster, node):
    """As soon as the leader agrees that it is not running."""
    wait_until(lambda: cluster.forget(node.name) is None, f"{node.name} to be forgotten")


def crashes(cluster):
    logs = [path for node in cluster.nodes for path in (node.log_file, *node.dir.glob("*/*.log"))]
    return [f"{path} has a traceback" for path in logs if path.exists() and b"Traceback" in path.read_bytes()]


def has_problem(node, *words):
    def found():
        return [text for text in node.status()["problems"] if all(word in text for word in words)]

    return wait_until(found, f"{node.name} to report {words}")


def wait_for_voters(node, *voters):
    names = sorted(voter.name for voter in voters)
    wait_until(lambda: (status := node.status())["ready"] and status["voters"] == names, f"voters {names}")


def wait_for_health(*nodes):
    for node in nodes:
        try:
            wait_until(lambda node=node: node.status()["health"] == "ok", f"{node.name} to be healthy")
        except AssertionError as error:
            raise AssertionError(f"{error}; {node.status()}") from None


def wait_for_state(job, state):
    wait_until(lambda: job.task().state == state, f"{job} to be {state}")


def everything(node):
    """What the ledger knows of each job and task."""
    with api(node) as cluster:
        return {job.id: (job.name, job.state, list(cluster.tasks(job.id))) for job in cluster.jobs("all")}


class Run(NamedTuple):
    attempt: int
    node: str
    pid: int
    alone: bool  # no process of another attempt was left when it began


class Gate:
    """Tasks that write down their start, and then wait until the gate opens."""

    _SCRIPT = """
        exec 4>"$1.lock"
        flock --nonblock 4
        echo $COVEY_ATTEMPT $COVEY_NODE $$ $? >>"$1.runs"
        flock --shared gate true
        exit $2
    """

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(exist_ok=True)
        self._lock = (folder / "gate").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def open(self):
        self._lock.close()

    def submit(self, cluster, name, exit_code=0, **options):
        command = ["sh", "-c", self._SCRIPT, "task", name, exit_code]
        return cluster.submit(command, name=name, cwd=self._folder, cpus=0.05, **options)

    def start(self, cluster, name, exit_code=0, **options):
        job = self.submit(cluster, name, exit_code, **options)
        self.wait_for_runs(name, 1)
        return job

    def runs(self, name):
        path = self._folder / f"{name}.runs"
        lines = map(str.split, path.read_text().splitlines() if path.exists() else ())
        return [Run(int(attempt), node, int(pid), busy == "0") for attempt, node, pid, busy in lines]

    def wait_for_runs(self, name, count):
        wait_until(lambda: len(self.runs(name)) >= count, f"run {count} of {name}")
        return self.runs(name)
