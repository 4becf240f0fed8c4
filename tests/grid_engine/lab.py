"""A cluster with the Grid Engine commands, and a user's home folder."""

import os
import subprocess

from covey.client import Cluster as Client
from covey.client.grid_engine.link import link
from tests.cluster import PATIENCE_S
from tests.host.machines import write_root


def machine(root, sockets, cores, threads):
    """Options for a node that has these CPUs, whatever the real host has."""
    folder, per_socket = "sys/devices/system/cpu", cores * threads
    files = {f"{folder}/online": f"0-{sockets * per_socket - 1}\n"}
    for cpu in range(sockets * per_socket):
        for name, size in ("package_cpus_list", per_socket), ("core_cpus_list", threads):
            first = cpu - cpu % size
            files[f"{folder}/cpu{cpu}/topology/{name}"] = f"{first}-{first + size - 1}\n"
    return ["--sysroot", write_root(root, files), "--no-pin", "--memory", "64G"]


class Lab:
    def __init__(self, node, home):
        self.node, self.home = node, home
        self.commands = node.cluster.root / "bin"
        link(self.commands)
        self.environment = node.environment | {
            "HOME": str(home),
            "PATH": f"{self.commands}:{os.environ['PATH']}",
        }

    def client(self):
        return Client(self.node.dir)

    def run(self, name, *words, code=0, env=None, prefix=(), **run):
        run = {"cwd": self.home, **({} if "input" in run else {"stdin": subprocess.DEVNULL}), **run}
        done = subprocess.run(
            [*prefix, self.commands / name, *map(str, words)],
            env=self.environment | (env or {}),
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            **run,
        )
        assert code in (None, done.returncode), f"{name} {words}: {done.returncode}\n{done.stderr}"
        return done

    def spawn(self, name, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [self.commands / name, *map(str, words)], env=self.environment, cwd=self.home, text=True, **pipes
        )

    def submit(self, *words, **run):
        done = self.run("qsub", "-terse", *words, **run)
        assert not done.stderr
        return int(done.stdout.partition(".")[0])

    def output(self, *words, **run):
        """What a job prints."""
        id = self.submit("-o", "out.$JOB_ID", "-j", "y", *words, **run)
        assert self.wait(id).succeeded, self.show(id).failure
        return (self.home / f"out.{id}").read_text()

    def write(self, name, content):
        (self.home / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return name

    def wait(self, id):
        with self.client() as client:
            return client.wait(id, PATIENCE_S)

    def show(self, id):
        with self.client() as client:
            return client.show(id)

    def states(self, *words):
        """qstat's state of each job, read as Parsl does."""
        rows = [line.split() for line in self.run("qstat", *words).stdout.splitlines()[2:]]
        assert all(len(row) >= 6 for row in rows)
        return {int(row[0]): row[4] for row in rows}
