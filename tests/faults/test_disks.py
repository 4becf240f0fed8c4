"""Ledgers that are damaged or gone, and disks that are full."""

import contextlib
import errno
import http.client
import itertools
import re
import shutil
import sqlite3
import subprocess

import pytest

from covey.coordinator.jobs import integrity
from covey.protocol.errors import CoveyError
from covey.protocol.local import JobOptions, Submit
from tests.cluster import PORT, wait_until
from tests.faults.tools import api, cut_power, everything, has_problem, recover, wait_for_health

_SQLITE_PAGE = 4096


def flip(path, offsets):
    data = bytearray(path.read_bytes())
    for offset in offsets:
        data[offset] ^= 0x55
    path.write_bytes(data)


def scatter(path):
    flip(path, range(100, path.stat().st_size, 997))


def tear(path):
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size - _SQLITE_PAGE // 2)


def fold_in_log(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path


def spoil_history(path):
    """One byte of a finished job, which nothing reads until somebody asks about that job."""
    data = fold_in_log(path).read_bytes()
    with contextlib.closing(sqlite3.connect(path)) as database:
        (block,) = database.execute("SELECT data FROM blocks ORDER BY id").fetchone()
    flip(path, [at + 40 for at in range(len(data)) if data.startswith(block[:64], at)])
    assert path.read_bytes() != data


DAMAGE = {
    "a torn tail of the log": lambda folder: tear(folder / "ledger/log.db-wal"),
    "flipped bytes in the log": lambda folder: scatter(folder / "ledger/log.db-wal"),
    "an emptied log": lambda folder: [path.write_bytes(b"") for path in folder.glob("ledger/log.db*")],
    "a torn tail of the table": lambda folder: tear(folder / "jobs.sqlite-wal"),
    "flipped bytes in the table": lambda folder: scatter(fold_in_log(folder / "jobs.sqlite")),
    "no table": lambda folder: [path.unlink() for path in folder.glob("jobs.sqlite*")],
    "no folder": shutil.rmtree,
}


def is_acknowledged(node, token, patience_s):
    job = JobOptions(token, [b"true"], b"/", name=token, hold=True)
    try:
        return bool(node.ask(Submit([job], b""), patience_s))
    except TimeoutError:
        return False


def ledger_index(node):
    with contextlib.closing(http.client.HTTPConnection(node.host, PORT + 2, timeout=60)) as connection:
        connection.request("GET", "/metrics")
        found = re.search(r"^covey_ledger_index (.*)", connection.getresponse().read().decode(), re.MULTILINE)
    return float(found[1]) if found else 0


def wait_until_it_votes(cluster, node, token):
    """Then it makes a majority with one other node."""
    absent, tries = next(other for other in cluster.nodes if other is not node), itertools.count()

    def votes():
        # It can heal only while the other two run.
        wait_until(lambda: is_acknowledged(absent, f"{token} {next(tries)}", 60), "a write")
        index = wait_until(lambda: ledger_index(cluster.leader()), "the leader's figures")
        wait_until(lambda: ledger_index(node) >= index, f"{node.name} to catch up")
        absent.freeze("coordinator")
        try:
            return is_acknowledged(node, token, 3)
        finally:
            absent.thaw("coordinator")

    wait_for_health(node)
    wait_until(votes, f"{node.name} to vote again after {token}")


def write_history(node):
    """Long enough for every voter to have it in its table's file."""
    with api(node) as client:
        job = client.submit(["true"], array=range(20))
        job.wait(60)

    def is_saved(voter):
        with contextlib.suppress(sqlite3.Error), reading(voter) as database:
            return database.execute("SELECT 1 FROM jobs WHERE id = ? AND settled", [job.id]).fetchone()
        return None

    wait_until(lambda: all(map(is_saved, node.cluster.nodes)), "every voter's checkpoint")


def reading(voter):
    return contextlib.closing(sqlite3.connect(f"file:{voter.dir}/coordinator/jobs.sqlite?mode=ro", uri=True))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_each_of_three_voters_heals_in_turn(cluster):
    nodes = cluster.start(3)
    for (what, damage), victim in zip(DAMAGE.items(), itertools.cycle(nodes)):
        write_history(victim)
        before = everything(victim)
        cut_power(victim)
        damage(victim.dir / "coordinator")
        victim.start()
        wait_until_it_votes(cluster, victim, what)
        after = everything(victim)
        assert {job: after[job] for job in before} == before, what
    assert "set aside" in "".join(node.log() for node in nodes)


@pytest.mark.slow
def test_a_sole_voter_drops_a_torn_write_and_never_starts_empty(cluster):
    [node] = cluster.start(1)
    write_history(node)
    before = everything(node)
    cut_power(node)
    for log in node.dir.glob("coordinator/**/*-wal"):
        log.write_bytes((whole := log.read_bytes()) + whole[-_SQLITE_PAGE:])
    assert everything(node.start()) == before

    cut_power(node)
    scatter(node.dir / "coordinator/ledger/log.db-wal")
    has_problem(node.start(), "damaged", "coveyd recover")
    assert not is_acknowledged(node, "refused", 0.5)
    node.kill("agent")
    recover(node)
    assert everything(node.start()) == before


@pytest.mark.slow
def test_unnoticed_damage_is_not_copied_to_other_voters(cluster):
    nodes = cluster.start(3)
    write_history(nodes[0])
    before = everything(nodes[0])
    cut_power(*nodes)
    spoil_history(nodes[0].dir / "coordinator/jobs.sqlite")
    for node in nodes:
        node.start(wait=False)
    wait_for_health(*nodes)

    def leads():
        if (leader := cluster.leader()) is not nodes[0]:
            leader.kill("coordinator")
            wait_for_health(*nodes)
        return leader is nodes[0]

    wait_until(leads, "the damaged voter to lead")
    cut_power(nodes[1])
    has_problem(nodes[0], "node2 is dead")
    with api(nodes[0]) as client, pytest.raises(CoveyError, match="is damaged"):
        client.task(1)  # it must not give up its vote now
    has_problem(nodes[0], "is damaged")

    shutil.rmtree(nodes[1].dir / "coordinator")
    wait_until_it_votes(cluster, nodes[1].start(), "an emptied folder")
    with reading(nodes[1]) as database:
        integrity.verify(database)
    assert everything(nodes[0])[1] == before[1]


class SmallDisk:
    """A tmpfs for one node's folder, in a mount namespace of its own."""

    def __init__(self, node):
        node.dir.mkdir()
        script = 'mount -t tmpfs -o size=24m,mode=711 small "$0" && echo && exec cat'
        self._holder = subprocess.Popen(
            ["unshare", "--mount", "--propagation", "private", "sh", "-c", script, node.dir],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=node.cluster.environment,
        )
        assert self._holder.stdout.readline() == b"\n"
        node.prefix = ["nsenter", f"--mount=/proc/{self._holder.pid}/ns/mnt"]
        inside = node.dir
        node.dir = inside.with_name(f"{inside.name}-link")  # leads to the same place from both namespaces
        node.dir.symlink_to(f"/proc/{self._holder.pid}/root{inside}")
        self._filler = node.dir / "filler"

    def fill(self):
        with self._filler.open("ab", buffering=0) as file, pytest.raises(OSError) as raised:
            for _ in range(100):
                file.write(bytes(1 << 20))
        assert raised.value.errno == errno.ENOSPC

    def make_room(self):
        self._filler.unlink()


def use_up_slack(node):
    """Files that have grown before take a few more writes. Gives the jobs that fitted."""
    names = (f"job{number}" for number in range(2000))
    return list(itertools.takewhile(lambda name: is_acknowledged(node, name, 3), names))


@pytest.mark.root
def test_a_sole_voter_with_a_full_disk_acknowledges_only_what_it_has(cluster, gate):
    node = cluster.define(options=["--expect", 1])
    disk = SmallDisk(node)
    node.start()
    with api(node) as client:
        running = gate.start(client, "running")
        disk.fill()
        stored = use_up_slack(node)
        has_problem(node, "full")
        assert not node.members()["node1"]["healthy"]
        assert not is_acknowledged(node, "refused", 1)

        node.kill("agent")  # whatever was only in memory goes, and it has to start on a full disk
        node.start()
        gate.open()
        disk.make_room()
        wait_for_health(node)
        assert running.wait(60).succeeded
        assert {job.name for job in client.jobs()} >= set(stored)
        assert client.submit(["true"]).wait(60).succeeded
    assert len(gate.runs("running")) == 1


@pytest.mark.root
def test_a_leader_with_a_full_disk_makes_way_and_comes_back(cluster):
    nodes = [cluster.define() for _ in range(3)]
    disks = {node: SmallDisk(node) for node in nodes}
    for node in nodes:
        node.options = ["--expect", 3, "--join", nodes[0].address]
        node.start(wait=False)
    cluster.wait_ready()
    full = cluster.leader()
    other = next(node for node in nodes if node is not full)
    disks[full].fill()
    has_problem(other, f"{full.name} is unhealthy", "full")
    with api(full) as client:
        for _ in range(8):  # more than its files have room for
            client.submit(["true"], each=["x" * 1000] * 500, hold=True)
        cluster.leader(other_than=full)
        job = client.submit(["true"], array=range(50))
        assert job.wait(60).succeeded
        assert full.name not in {task.node for task in job.tasks()}

        disks[full].make_room()
        wait_until_it_votes(cluster, full, "a full disk")
        assert client.submit(["true"], node=full.name).wait(60).succeeded
        assert everything(full)[job.id][1] == "succeeded"
