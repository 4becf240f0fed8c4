"""Brings faults on, several at once, and mends each after its time."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass

import psutil

from covey.protocol.errors import CoveyError
from tests.faults.tools import cut_power

PROCESSES = ("agent", "keeper", "coordinator")
_SHORT_S = (0.2, 4)
_LONG_S = (14, 17)  # beyond a lease, and beyond the leader's patience with a voter
_AT_ONCE = 3
_LULL_EVERY = 15
_TARGETS_TRIED = 20
_KINDS = {
    **{f"{action} {process}": 1 for action in ("kill", "freeze") for process in PROCESSES},
    "isolate": 2,
    "split": 1,
    "cut link": 1,
    "deafen": 1,
    "mute": 1,
    "lose packets": 1,
    "cut power": 1,
}
_MEMBER_KINDS = {"kill etcd": 2, "freeze etcd": 1, "isolate etcd": 2}
_SILENCES = ("isolate", "deafen", "mute", "kill agent", "freeze agent")


@dataclass
class Massacre:
    """A time in which a node's tasks may rightly be lost."""

    node: str
    began: float
    ended: float = math.inf


class _NoTargetError(Exception):
    """That process does not run just now, or another fault has it."""


class Nemesis:
    def __init__(self, cluster, etcd, random, faults, say):
        self.counts = Counter()
        self.massacres = []
        self._cluster, self._etcd, self._random, self._faults, self._say = cluster, etcd, random, faults, say
        self._busy = set()
        self._tables = itertools.count()
        self._kinds = _deal(random, _KINDS | (_MEMBER_KINDS | {"cut off from etcd": 1} if etcd else {}))
        self._silences = _deal(random, _SILENCES)

    @property
    def progress(self):
        return self.counts.total() / self._faults

    async def run(self, allowed):
        """`allowed()` is the share of the faults that may have begun by now."""
        room = asyncio.Semaphore(_AT_ONCE)
        async with asyncio.TaskGroup() as group:
            while self.progress < 1:
                await asyncio.sleep(self._random.uniform(0.2, 1.5))
                if self.progress >= allowed():
                    continue
                # Each election restarts the wait for a silent node, so a lease runs out only in a lull.
                lull = self.counts.total() % _LULL_EVERY == 0
                long = lull or (self.counts.total() > _LULL_EVERY and self._random.random() < 0.1)
                seconds = self._random.uniform(*(_LONG_S if long else _SHORT_S))
                await room.acquire()
                what, undo = await asyncio.to_thread(self._strike, self._silences if lull else self._kinds)
                self._say(f"fault {self.counts.total()}: {what} for {seconds:.1f} s")
                mending = group.create_task(_mend(undo, seconds))
                mending.add_done_callback(lambda _: room.release())
                if lull:
                    await mending

    def _strike(self, kinds):
        for kind in kinds:
            for _ in range(_TARGETS_TRIED):
                target = self._random.choice(self._etcd) if kind in _MEMBER_KINDS else self._pick_node()
                with (
                    contextlib.suppress(_NoTargetError, psutil.NoSuchProcess),
                    contextlib.ExitStack() as undo,
                ):
                    self._inflict(kind, target, undo)
                    self.counts[kind] += 1
                    return f"{kind} ({target.name})", undo.pop_all()
        raise RuntimeError("there is no kind of fault")

    def _pick_node(self):
        """The leader about half of the time."""
        node = self._random.choice(self._cluster.nodes)
        if self._random.random() < 0.4:
            with contextlib.suppress(OSError, CoveyError):
                return self._cluster.node(node.status(timeout=0.5)["coordinator"] or node.name)
        return node

    def _inflict(self, kind, target, undo):
        others = [host for host in [*self._cluster.nodes, *self._etcd] if host is not target]
        match kind.split():
            case ["kill", "etcd"]:
                self._claim(undo, target, "etcd")
                target.kill()
                undo.callback(target.start, self._etcd)
            case ["freeze", "etcd"]:
                self._claim(undo, target, "etcd")
                _freeze(undo, target.process.pid)
            case ["kill", process]:
                self._claim(undo, target, process)
                self._kill(undo, target, process)
            case ["freeze", process]:
                self._claim(undo, target, process)
                _freeze(undo, _pid(target, process))
            case ["cut", "power"]:
                self._claim(undo, target, *PROCESSES)
                self._note_massacre(undo, target)
                cut_power(target)
                undo.callback(target.start)
            case ["isolate", *_]:
                self._cut(undo, [target], others)
            case ["split"]:
                allies = self._random.sample(others, len(others) // 3)
                self._cut(undo, [target, *allies], [host for host in others if host not in allies])
            case ["cut", "link"]:
                self._cut(undo, [target], [self._random.choice(others)])
            case ["cut", "off", "from", "etcd"]:
                self._cut(undo, [target], self._etcd)
            case ["deafen"]:
                self._drop(undo, [target], others)
            case ["mute"]:
                self._drop(undo, others, [target])
            case ["lose", "packets"]:
                self._cut(undo, [target], others, self._random.choice([5, 20, 50]))
            case _:
                raise ValueError(kind)

    def _claim(self, undo, host, *processes):
        claims = {(host.name, process) for process in processes}
        if claims & self._busy:
            raise _NoTargetError
        self._busy |= claims
        undo.callback(self._busy.difference_update, claims)

    def _kill(self, undo, node, process):
        victim = psutil.Process(_pid(node, process))
        if process == "keeper":
            self._note_massacre(undo, node)
        victim.kill()
        if process == "agent":
            node.process.wait()
            undo.callback(node.start)

    def _note_massacre(self, undo, node):
        self.massacres.append(massacre := Massacre(node.name, time.time()))
        undo.callback(lambda: setattr(massacre, "ended", time.time()))

    def _cut(self, undo, one_side, other_side, percent=100):
        self._drop(undo, one_side, other_side, percent)
        self._drop(undo, other_side, one_side, percent)

    def _drop(self, undo, receivers, senders, percent=100):
        table = f"fault{next(self._tables)}"  # one for each, so that faults are mended one by one
        for receiver in receivers:
            self._cluster.network.drop(receiver.host, [sender.host for sender in senders], percent, table)
            undo.callback(self._cluster.network.mend, receiver.host, table)


def _deal(random, weights):
    """From a deck that is shuffled again when it runs out, so that even a short run has most kinds."""
    deck = list(Counter(weights).elements())
    while True:
        yield from random.sample(deck, len(deck))


async def _mend(undo, seconds):
    try:
        await asyncio.sleep(seconds)
    finally:
        await asyncio.to_thread(undo.close)


def _pid(node, process):
    if not (pid := node.pid(process)):
        raise _NoTargetError
    return pid


def _freeze(undo, pid):
    def thaw():
        with contextlib.suppress(psutil.NoSuchProcess):  # its agent may have ended it
            process.resume()

    (process := psutil.Process(pid)).suspend()
    undo.callback(thaw)
