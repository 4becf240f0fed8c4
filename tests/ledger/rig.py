"""Ledgers in one event loop, over real TLS sockets and real files, under a machine that keeps a list."""

import asyncio
import contextlib
import secrets
import shutil
import time

import msgspec

from covey.coordinator.ledger.engines import open_ledger, recover, unapplied
from covey.coordinator.ledger.interface import Standing
from covey.coordinator.ledger.records import Voter
from covey.protocol.cluster import Greeting
from covey.protocol.launch import Founding, Launch, Peer
from covey.protocol.link import Link

KEY = b"k" * 32
State = list[tuple[int, bytes]]


async def until(condition, what="the condition", patience=60):
    deadline = asyncio.get_running_loop().time() + patience
    while not (result := condition()):
        assert asyncio.get_running_loop().time() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.005)
    return result


class ListMachine:
    """Checks the ledger's side of the contract. `saved` is what survives a restart."""

    def __init__(self, node, saved=()):
        self.node = node
        self.saved = list(saved)
        self.applied = list(saved)
        self.standing = Standing()
        self.term = None
        self.pending = []
        self.imports = 0
        self.syncs = 0

    @property
    def entries(self):
        return [entry for _, entry in self.applied]

    @property
    def patience(self):
        return 0.0

    @property
    def checkpoint(self):
        return self.saved[-1][0] if self.saved else 0

    def commit(self, index, entry):
        assert index > (self.applied[-1][0] if self.applied else 0)
        if self.term is not None:
            assert entry == self.pending.pop(0)
        self.applied.append((index, entry))

    def lead(self, term):
        assert self.term is None
        self.term = term

    def depose(self):
        assert self.term is not None
        self.term, self.pending = None, []

    def observe(self, standing):
        assert standing.leader != self.node or self.term == standing.term
        self.standing = standing

    def synced(self, seconds):
        self.syncs += 1

    async def export_snapshot(self, path):
        path.write_bytes(msgspec.msgpack.encode(self.saved))
        return self.checkpoint

    async def import_snapshot(self, path):
        assert self.term is None
        self.saved = msgspec.msgpack.decode(path.read_bytes(), type=State) if path else []
        self.applied = list(self.saved)
        self.imports += 1
        if path:
            path.unlink()


class Node:
    def __init__(self, rig, name):
        self.rig = rig
        self.name = name
        self.folder = rig.folder / name
        self.machine = ListMachine(name)
        self.task = None
        self.founding = None
        self.told = None

    @property
    def launch(self):
        name, cluster_id, etcd = self.rig.cluster, self.rig.cluster_id, self.rig.etcd
        return Launch(str(self.folder), KEY, name, cluster_id, self.name, "127.0.0.1", 0, self.founding, etcd)

    async def start(self):
        self.machine = ListMachine(self.name, self.machine.saved)
        self.ledger = open_ledger(self.launch, self.machine)
        self.listener = await Link(KEY).listen("127.0.0.1", 0, self._serve)  # a new address each time
        self.peer = Peer(self.name, "127.0.0.1", self.listener.port, "alive")
        self.task = asyncio.create_task(self.ledger.run())
        self.rig.announce()

    async def _serve(self, channel):
        greeting = await channel.receive(msgspec.msgpack.Decoder(Greeting))
        await self.ledger.serve(greeting.node, channel)

    async def stop(self):
        task, self.task = self.task, None
        self.listener.close()
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        await self.listener.wait_closed()
        self.machine.term = None
        self.rig.announce([msgspec.structs.replace(self.peer, state="dead")])

    def wipe(self):
        shutil.rmtree(self.folder)
        self.machine = ListMachine(self.name)
        self.founding = None

    def append(self, entry):
        self.machine.pending.append(entry)
        self.ledger.append(entry)

    def save(self):
        self.machine.saved = list(self.machine.applied)
        self.ledger.compact(self.machine.checkpoint)


class Rig:
    def __init__(self, folder, etcd=None):
        self.folder = folder
        self.etcd = etcd
        self.cluster = self.cluster_id = secrets.token_hex(8)
        self.nodes = []

    @property
    def running(self):
        return [node for node in self.nodes if node.task]

    def announce(self, gone=()):
        for node in self.running:
            node.ledger.set_peers([*gone, *(other.peer for other in self.running)])

    async def until(self, condition, what="the condition"):
        def check():
            for node in self.running:
                if node.task.done():
                    node.task.result()
                candidates = [other.name for other in self.running]
                if node.machine.term is not None and node.told != (node.machine.term, candidates):
                    node.told = (node.machine.term, candidates)
                    node.ledger.set_candidates(candidates)
            return condition()

        return await until(check, what)

    async def add(self):
        node = Node(self, f"n{len(self.nodes)}")
        if not self.nodes:
            node.founding = Founding(1, False)
        self.nodes.append(node)
        await node.start()
        return node

    async def form(self, count):
        for _ in range(count):
            await self.add()
        await self.voters(*self.nodes)
        return await self.leader()

    async def voters(self, *nodes):
        names = {node.name for node in nodes}
        await self.until(lambda: all(set(n.machine.standing.voters) == names for n in nodes), f"{names}")

    async def healed(self, node):
        """Wait until all know that the node votes under the identity that it has now."""

        def votes(other):
            raft = other.ledger._replica.raft
            me = Voter(node.name, node.ledger._replica.raft.promise.identity)
            return me in raft.log.voters_at(raft.commit)

        await self.until(lambda: self.etcd or all(n.ledger._replica and votes(n) for n in self.running))

    def forget_cluster(self):
        if self.etcd:
            self.cluster = secrets.token_hex(8)

    async def leader(self):
        return await self.until(lambda: next((n for n in self.running if n.machine.term), None), "a leader")

    async def write(self, *entries):
        """Commit each entry, through any election that a loaded machine may cause."""
        for entry in entries:
            while True:
                leader = await self.leader()
                machine, term = leader.machine, leader.machine.term
                if entry in machine.entries:
                    break
                leader.append(entry)
                await self.until(lambda: not machine.pending or machine.term != term)  # noqa: B023

    async def agree(self, entries):
        await self.until(lambda: all(n.machine.entries == entries for n in self.running), "agreement")

    async def problem(self, words):
        def reported():
            return all(words in (n.machine.standing.problem or "") for n in self.running)

        await self.until(reported, words)
        assert not any(node.machine.term for node in self.running)

    async def recover(self, node):
        """What `coveyd recover` does, on a stopped node."""
        machine, state = node.machine, self.folder / "exported"
        machine.saved += await asyncio.to_thread(unapplied, node.launch, machine.checkpoint)
        await machine.export_snapshot(state)
        return await asyncio.to_thread(recover, node.launch, machine.checkpoint, state, time.time())

    async def close(self):
        for node in self.running:
            await node.stop()
