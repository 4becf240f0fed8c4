"""A cluster on this machine's loopback: real daemons, started with the `coveyd` command line."""

import fcntl
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..protocol.errors import CoveyError, DeniedError, RefusedError, UnavailableError
from ..protocol.units import format_cpu_list
from . import steps
from .blocking import Cluster
from .discovery import is_private, node_folders, scratch_folder

DEFAULT_NODES = 3
MOST_NODES = 64
_PLAN_VERSION = 1
_PORTS = range(20000, 32000, 4)  # below the ports that Linux gives to outgoing connections
_START_PATIENCE_S = 60.0
_CHECK_S = 0.03
_COVEYD = (sys.executable, "-P", "-m", "covey.agent")


def _coveyd(*words: str | Path, log: Path | None = None) -> subprocess.Popen[bytes]:
    """In a session of its own, and untouched by the settings of any real node on this host."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("COVEYD_")}
    with ExitStack() as stack:
        return subprocess.Popen(
            [*_COVEYD, *words],
            stdin=subprocess.DEVNULL,
            stdout=stack.enter_context(log.open("ab")) if log else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            cwd="/",
            start_new_session=True,
        )


def _finish(process: subprocess.Popen[bytes]) -> str | None:
    """Its complaint, if it failed."""
    said = process.communicate()[0]
    return os.fsdecode(said).strip() if process.returncode else None


def _is_free(port: int) -> bool:
    try:
        for kind, offset in ((socket.SOCK_DGRAM, 0), *((socket.SOCK_STREAM, at) for at in range(3))):
            with socket.socket(socket.AF_INET, kind) as probe:
                probe.bind(("127.0.0.1", port + offset))
    except OSError:
        return False
    return True


def _free_ports(count: int) -> list[int]:
    free = filter(_is_free, random.sample(_PORTS, len(_PORTS)))
    ports = [port for _, port in zip(range(count), free, strict=False)]
    if len(ports) < count:
        raise UnavailableError(
            f"no free ports on 127.0.0.1 from {_PORTS.start} to {_PORTS.stop}; is loopback up?"
        )
    return ports


def divide(cores: list[list[int]], nodes: int) -> list[list[int]]:
    """Each node's CPUs: whole cores if there are enough, else single CPUs, shared if need be."""
    parts = cores if len(cores) >= nodes else [[cpu] for core in cores for cpu in core]
    if len(parts) < nodes:
        return [parts[number % len(parts)] for number in range(nodes)]
    edges = [-(-len(parts) * number // nodes) for number in range(nodes + 1)]
    return [sorted(cpu for part in parts[edges[at] : edges[at + 1]] for cpu in part) for at in range(nodes)]


def _machine() -> tuple[list[list[int]], int]:
    """The cores and the memory that one daemon would offer, within this process's limits."""
    process = _coveyd("inspect", "--config", os.devnull, "--json")
    said = process.communicate()[0]
    if process.returncode:
        raise UnavailableError(f"cannot inspect this machine: {os.fsdecode(said).strip()}")
    found = json.loads(said)
    offered = set(found["cpus"])
    cores = [[cpu for cpu in core if cpu in offered] for package in found["topology"] for core in package]
    return [core for core in cores if core], found["memory_bytes"]


class LocalCluster:
    """Its folder holds `key`, `plan.json`, and for each node a folder and a log."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self._ports: list[int] = []
        self._cpus: list[list[int]] = []
        self._memory = 0

    def names(self) -> list[str]:
        return [f"node{number + 1}" for number in range(len(self._ports))]

    def variables(self) -> dict[str, str]:
        """With these, a program uses this cluster, through another node if node1 is dead."""
        return {"COVEY_DIR": str(self.folder / "node1"), "COVEY_LOCAL": str(self.folder)}

    def sharing(self) -> str | None:
        cpus = len({cpu for share in self._cpus for cpu in share})
        if cpus >= len(self._cpus):
            return None
        return f"the {len(self._cpus)} nodes share this machine's {cpus} CPU{'s' * (cpus > 1)}"

    @contextmanager
    def _locked(self) -> Generator[None]:
        while True:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            if not is_private(str(self.folder)):
                raise DeniedError(
                    f"{self.folder} is not a folder that you alone own and can enter; "
                    "remove it, or set TMPDIR to another place"
                )
            handle = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(handle, fcntl.LOCK_EX)
                if os.fstat(handle).st_nlink:  # else `down` removed it meanwhile
                    yield
                    return
            finally:
                os.close(handle)

    def up(self, nodes: int | None = None) -> bool:
        """Returns once every node can take work. False if all were running already."""
        with self._locked():
            fresh = not self._load_plan()
            if not fresh and nodes not in (None, len(self._ports)):
                raise RefusedError(
                    f"a local cluster of {len(self._ports)} nodes exists; remove it first with `covey down`"
                )
            processes: dict[str, subprocess.Popen[bytes]] = {}
            try:
                if fresh:
                    self._remove_nodes()
                    self._make_plan(nodes or DEFAULT_NODES)
                for number, name in enumerate(self.names()):
                    if not self._is_running(name):
                        processes[name] = self._start(number)
                self._await_readiness(processes)
            except BaseException:
                if fresh:
                    for process in processes.values():  # some may not be far enough for `coveyd stop`
                        process.kill()
                        process.wait()
                    self._remove()
                raise
        return bool(processes)

    def down(self) -> bool:
        """Stops everything and removes the folder. False if there was none."""
        if not os.path.lexists(self.folder):
            return False
        with self._locked():
            self._remove()
        return True

    def _remove_nodes(self) -> None:
        folders = node_folders(str(self.folder))
        stopping = [_coveyd("stop", "--config", os.devnull, "--dir", folder) for folder in folders]
        if complaints := [complaint for complaint in map(_finish, stopping) if complaint]:
            raise UnavailableError(f"the local cluster in {self.folder} did not stop: {complaints[0]}")
        for folder in folders:
            shutil.rmtree(folder)

    def _remove(self) -> None:
        self._remove_nodes()
        shutil.rmtree(self.folder)

    def _load_plan(self) -> bool:
        try:
            plan = json.loads((self.folder / "plan.json").read_bytes())
            if plan["version"] != _PLAN_VERSION:
                raise ValueError(f"it has format {plan['version']}")
            self._ports, self._cpus, self._memory = plan["ports"], plan["cpus"], plan["memory"]
        except FileNotFoundError:
            return False
        except (ValueError, KeyError, TypeError) as error:
            raise RefusedError(f"cannot read {self.folder}/plan.json ({error}); run `covey down`") from None
        return True

    def _make_plan(self, nodes: int) -> None:
        (self.folder / "key").unlink(missing_ok=True)
        keygen = _coveyd("keygen", self.folder / "key")
        try:
            cores, memory = _machine()
        finally:
            complaint = _finish(keygen)
        if complaint:
            raise UnavailableError(f"cannot make a cluster key: {complaint}")
        self._ports, self._cpus, self._memory = _free_ports(nodes), divide(cores, nodes), memory // nodes
        plan = {"version": _PLAN_VERSION, "ports": self._ports, "cpus": self._cpus, "memory": self._memory}
        (self.folder / "plan.json").write_text(json.dumps(plan))

    def _is_running(self, name: str) -> bool:
        try:
            Cluster(self.folder / name).close()
        except UnavailableError:
            return False
        return True

    def _start(self, number: int) -> subprocess.Popen[bytes]:
        name = self.names()[number]
        words = [
            "run",
            "--config",
            os.devnull,
            "--dir",
            self.folder / name,
            "--key-file",
            self.folder / "key",
        ]
        words += ["--cluster", "local", "--name", name, "--listen", f"127.0.0.1:{self._ports[number]}"]
        words += ["--cpuset", format_cpu_list(self._cpus[number]), "--memory", f"{self._memory >> 20}M"]
        founders = self._ports[:5]
        if number < len(founders):
            words += ["--expect", str(len(founders))]
        for port in founders:
            if port != self._ports[number]:
                words += ["--join", f"127.0.0.1:{port}"]
        return _coveyd(*words, log=self.folder / f"{name}.log")

    def _await_readiness(self, processes: dict[str, subprocess.Popen[bytes]]) -> None:
        deadline = time.monotonic() + _START_PATIENCE_S + len(processes)
        while (obstacle := self._obstacle()) is not None:
            for name, process in processes.items():
                if process.poll() is not None:
                    log = (self.folder / f"{name}.log").read_text(errors="backslashreplace")
                    raise UnavailableError("\n".join([f"{name} did not start:", *log.splitlines()[-5:]]))
            if time.monotonic() > deadline:
                raise UnavailableError(f"the local cluster did not get ready: {obstacle}")
            time.sleep(_CHECK_S)

    def _obstacle(self) -> str | None:
        """What still keeps a node from taking work, or the cluster from surviving the loss of one."""
        names = self.names()
        voters = 1 if len(names) < 3 else 3 if len(names) < 7 else 5
        try:
            for name in names:
                with Cluster(self.folder / name) as cluster:
                    status = cluster.status()
                    if (own := cluster.nodes(name)) and all(node.state == "refused" for node in own):
                        raise RefusedError(f"{name} is refused: {own[0].reason}. `covey down` starts afresh")
                    if not status.ready or len(status.voters) < voters or not status.common_knowledge:
                        return "; ".join(status.problems) or f"{name} has not seen all the voters yet"
                    if name == names[-1]:
                        alive = {node.name for node in cluster.nodes() if node.state == "alive"}
                        joined = {node["name"] for node in cluster.drive(steps.ask({"op": "usage"}, 2.0))}
                        if missing := [each for each in names if each not in alive & joined]:
                            return f"{missing[0]} has not joined"
        except UnavailableError as error:
            return str(error)
        return None


@contextmanager
def throwaway(nodes: int | None = None) -> Generator[LocalCluster]:
    """A cluster for the length of a `with` block. It goes even if this process is killed."""
    cluster = LocalCluster(tempfile.mkdtemp(prefix="covey-", dir=scratch_folder()))
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", 'read _; exec "$@"', "-", sys.executable, "-P", "-m", __name__, cluster.folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    try:
        cluster.up(nodes)
        yield cluster
    finally:
        janitor.communicate()


if __name__ == "__main__":
    try:
        LocalCluster(sys.argv[1]).down()
    except (CoveyError, OSError) as error:
        sys.exit(f"covey: {error}")
