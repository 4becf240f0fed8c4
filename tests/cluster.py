"""Real daemons for tests.

    with Cluster(tmp_path) as cluster:
        a, b, c = cluster.start(3)
        assert a.covey("run", "echo", "hi").stdout == "hi\\n"
        cluster.leader().kill("agent")

Each node has a random loopback address, or with `namespaces=True` (root only) a network namespace on a
private bridge. Leaving the block ends every process of the cluster, and prints the logs after a failure.
"""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import psutil

from covey.agent import keyfile
from covey.agent.keeper.nursery import Nursery
from covey.agent.keeper.scratch import remove_tree
from covey.protocol import sockets
from covey.protocol.errors import CoveyError, from_wire
from covey.protocol.framing import Frames, frame
from covey.protocol.local import Nodes, Status
from tests.network import Network

PATIENCE_S = 60
PORT = 17700  # Below the ephemeral range, and apart from a real installation's.
COVEYD = [sys.executable, "-P", "-m", "covey.agent"]
COVEY = [str(Path(sys.executable).with_name("covey"))]
_MARK = "TEST_CLUSTER_MARK"


def wait_until(condition, what="a condition", timeout=PATIENCE_S):
    """The first true value of `condition()`. A daemon that does not answer yet counts as false."""
    deadline, pause, last = time.monotonic() + timeout, 0.005, None
    while time.monotonic() < deadline:
        try:
            if last := condition():
                return last
        except (OSError, CoveyError) as error:
            last = error
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    raise AssertionError(f"gave up waiting for {what}; last saw {last!r}")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def clean_environment():
    return {name: text for name, text in os.environ.items() if not name.startswith(("COVEY_", "COVEYD_"))}


class Connection:
    """A bare connection to a node's local socket."""

    def __init__(self, folder, timeout=PATIENCE_S):
        self.socket = sockets.connect(Path(folder) / sockets.LOCAL_SOCKET)
        self.socket.settimeout(timeout)
        self._frames = Frames()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, message):
        self.socket.sendall(frame(msgspec.msgpack.encode(message)))

    def receive(self):
        while (body := self._frames.pop()) is None:
            if not (data := self.socket.recv(1 << 20)):
                raise ConnectionResetError("the agent closed the connection")
            self._frames.feed(data)
        return msgspec.msgpack.decode(body)

    def ask(self, request):
        self.send(request)
        reply = self.receive()
        if error := reply.get("error"):
            raise from_wire(error["kind"], error["message"])
        return reply.get("result")


class Node:
    """One host. Its processes are called "agent", "keeper" and "coordinator"."""

    def __init__(self, cluster, name, options):
        self.cluster = cluster
        self.name = name
        self.options = list(options)  # come last, so they beat the defaults
        self.dir = cluster.root / name
        self.log_file = cluster.root / f"{name}.log"
        self.host = cluster.new_host()
        self.prefix = cluster.network.attach(self.host) if cluster.network else []  # runs a command there
        self.process = None

    def __repr__(self):
        return f"<{self.name}>"

    @property
    def address(self):
        return f"{self.host}:{PORT}"

    @property
    def metrics_url(self):
        return f"http://{self.host}:{PORT + 2}"

    def command(self):
        ports = ["--listen", f":{PORT}" if self.cluster.network else self.address]
        identity = ["--dir", self.dir, "--name", self.name, "--key-file", self.cluster.key_file]
        return [*self.prefix, *self.cluster.coveyd, "run", *map(str, [*identity, *ports, *self.options])]

    def start(self, wait=True, **popen):
        """Start the agent, again if it ran before. Waits until its socket answers."""
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.cluster.environment,
                start_new_session=True,
                **popen,
            )
        return self.wait_answering() if wait else self

    def wait_answering(self):
        def answers():
            assert self.process.poll() is None, f"{self.name} exited:\n{self.log()}"
            return self.status()

        wait_until(answers, f"{self.name} to answer")
        return self

    def stop(self):
        """`coveyd stop`: leave the cluster and end everything."""
        command = [*self.cluster.coveyd, "stop", "--dir", str(self.dir)]
        subprocess.run(command, env=self.cluster.environment, check=True, timeout=PATIENCE_S)
        self.process.wait(PATIENCE_S)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def pid(self, kind="agent"):
        """None if that process does not run."""
        if kind == "agent":
            return self.process.pid if self.running else None
        with contextlib.suppress(OSError, psutil.Error):
            if kind == "keeper":
                with sockets.connect(self.dir / "keeper" / "keeper.sock") as probe:
                    return sockets.peer(probe)[0]
            for child in psutil.Process(self.process.pid).children() if self.running else ():
                with contextlib.suppress(psutil.Error):
                    if "covey.coordinator" in child.cmdline():
                        return child.pid
        return None

    def send_signal(self, kind, number):
        pid = wait_until(lambda: self.pid(kind), f"the {kind} of {self.name}")
        os.kill(pid, number)
        return pid

    def kill(self, kind="agent", number=signal.SIGKILL):
        """Signal that process and wait until it has ended. The agent restarts the other two."""
        pid = self.send_signal(kind, number)
        if kind == "agent":
            self.process.wait(PATIENCE_S)
        wait_until(lambda: not is_running(pid), f"the {kind} of {self.name} to end")
        return pid

    def freeze(self, kind="agent"):
        return self.send_signal(kind, signal.SIGSTOP)

    def thaw(self, kind="agent"):
        return self.send_signal(kind, signal.SIGCONT)

    def connect(self, timeout=PATIENCE_S):
        return Connection(self.dir, timeout)

    def ask(self, request, timeout=PATIENCE_S):
        """The result of one request of `protocol/local.py`, without starting a process."""
        with self.connect(timeout) as connection:
            return connection.ask(request)

    def status(self, timeout=5):
        return self.ask(Status(), timeout)

    def members(self):
        """`covey nodes`, by name. Of namesakes, one that is not refused."""
        rows = sorted(self.ask(Nodes(), 5), key=lambda row: row["state"] != "refused")
        return {row["name"]: row for row in rows}

    @property
    def environment(self):
        return self.cluster.environment | {"COVEY_DIR": str(self.dir)}

    def covey(self, *arguments, check=True, text=True, env=None, timeout=PATIENCE_S, **run):
        """Run `covey` against this node and capture its output."""
        run = {"cwd": self.cluster.root, **({} if "input" in run else {"stdin": subprocess.DEVNULL}), **run}
        done = subprocess.run(
            _covey(arguments),
            env=self.environment | (env or {}),
            capture_output=True,
            text=text,
            timeout=timeout,
            **run,
        )
        assert not check or done.returncode == 0, f"covey {arguments}: {done.returncode}\n{done.stderr}"
        return done

    def spawn(self, *arguments, **popen):
        """Start `covey` against this node, and do not wait for it."""
        popen = {"cwd": self.cluster.root, "stdin": subprocess.DEVNULL, "env": self.environment, **popen}
        return subprocess.Popen(_covey(arguments), **popen)

    def json(self, command, *arguments):
        return json.loads(self.covey(command, "--json", *arguments).stdout)

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""


def _covey(arguments):
    return [*COVEY, *(word if isinstance(word, bytes) else str(word) for word in arguments)]


class Cluster:
    def __init__(self, root, namespaces=False, coveyd=COVEYD):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.coveyd = list(coveyd)
        self.nodes = []
        self.key_file = self.root / "cluster.key"
        keyfile.generate(self.key_file)
        self._mark = secrets.token_hex(8)
        self.environment = clean_environment() | {_MARK: self._mark, "COVEYD_CONFIG": os.devnull}
        self.network = Network() if namespaces else None
        self._subnet = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"
        self._hosts = 0

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if failure:
                self.print_logs()
        finally:
            self.close()

    def new_host(self):
        """An address that no node has had. Assign it to `node.host` to move a stopped loopback node."""
        self._hosts += 1
        return f"{self.network.subnet if self.network else self._subnet}.{self._hosts}"

    def start(self, count=3, options=(), each=None, wait=True, broadcast=False):
        """Found a cluster of node1, node2 and so on. `each` maps a name to more options for that node."""
        nodes = [self.define() for _ in range(count)]
        for node in nodes:
            joins = [] if count == 1 or broadcast else _joins(nodes[:3])
            node.options = ["--expect", count, *joins, *options, *(each or {}).get(node.name, ())]
            node.start(wait=False)
        for node in nodes:
            node.wait_answering()
        if wait:
            self.wait_ready()
        return nodes

    def define(self, name=None, options=()):
        """A node that is not started and joins nobody."""
        self.nodes.append(Node(self, name or f"node{len(self.nodes) + 1}", options))
        return self.nodes[-1]

    def add(self, name=None, options=(), wait=True):
        """Start a node that joins the running ones. Without `wait`, it need not be admitted."""
        node = self.define(name, [*_joins(self.running()[:3]), *options]).start()
        if wait:
            wait_until(lambda: node.status()["coordinator"], f"{node.name} to find the coordinator")
        return node

    def running(self):
        return [node for node in self.nodes if node.running]

    def node(self, name):
        return next(node for node in self.nodes if node.name == name)

    def wait_ready(self, nodes=None):
        """Wait until these nodes agree on a coordinator, have all their voters and see each other alive."""
        nodes = nodes or self.running()
        seen = {}

        def ready():
            seen.update((node.name, node.status()) for node in nodes)
            leaders = {status["coordinator"] for status in seen.values()}
            return (
                len(leaders) == 1
                and leaders <= {node.name for node in self.running()}
                and all(status["ready"] for status in seen.values())
                and all(_sees(node, nodes) for node in nodes)
            )

        try:
            wait_until(ready, "the cluster to be ready")
        except AssertionError as error:
            raise AssertionError(f"{error}; {seen}") from None

    def leader(self, among=None, other_than=None):
        """The node that leads, in the eyes of one of `among`. Leave frozen agents out of that."""

        def find():
            names = (node.status()["coordinator"] for node in among or self.running())
            leaders = (self.node(name) for name in names if name)
            return next((node for node in leaders if node.running and node is not other_than), None)

        return wait_until(find, "a leader")

    def covey(self, *arguments, **run):
        return self.running()[0].covey(*arguments, **run)

    def partition(self, *groups):
        """Cut each group of nodes off from the other groups."""
        self.network.partition([[node.host for node in group] for group in groups])

    def heal(self):
        self.network.heal()

    def processes(self):
        """Whatever was started through this cluster and still runs."""
        found = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(_MARK) == self._mark:
                    found |= {member.pid: member for member in [process, *process.children(recursive=True)]}
        for pid in filter(None, (node.pid("keeper") for node in self.nodes)):
            with contextlib.suppress(psutil.Error):
                keeper = psutil.Process(pid)
                found |= {member.pid: member for member in [keeper, *keeper.children(recursive=True)]}
        return [process for process in found.values() if is_running(process.pid)]

    def print_logs(self):
        for node in self.nodes:
            for path in (node.log_file, *sorted(node.dir.glob("*/*.log"))):
                if path.exists():
                    tail = path.read_text(errors="replace").splitlines()[-80:]
                    print(f"----- {path.relative_to(self.root)}", *tail, sep="\n", file=sys.stderr)

    def close(self):
        def all_gone():
            left = self.processes()
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            return not left

        try:
            wait_until(all_gone, "the cluster's processes to end")
            for node in self.nodes:
                if node.process:
                    node.process.wait(PATIENCE_S)
                with contextlib.suppress(FileNotFoundError):  # as its next keeper would
                    for folder in Nursery(str(node.dir / "keeper"), None).scratch_folders():
                        remove_tree(folder)
        finally:
            if self.network:
                self.network.close()


def _joins(nodes):
    return [word for node in nodes for word in ("--join", node.address)]


def _sees(node, others):
    members = node.members()
    return all(members.get(other.name, {}).get("state") == "alive" for other in others)
