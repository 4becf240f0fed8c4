"""A real keeper, with the test in the place of its agent and its leader."""

import asyncio
import contextlib
import os
import pwd
import socket
from collections import defaultdict

import msgspec

from covey.agent.keeper import processes
from covey.agent.keeper.handle import KeeperHandle, Settings, stop_keeper
from covey.protocol.channel import Channel, over_unix
from covey.protocol.grants import Grant, Inventory, Renew, Renewed, Run
from covey.protocol.job import Allocation, Program
from covey.protocol.local import Caller
from covey.protocol.streams import STDERR, STDOUT, FromStream, Output, Read

try:
    ME = pwd.getpwuid(os.getuid()).pw_name
except KeyError:
    ME = str(os.getuid())
CPUS = tuple(sorted(os.sched_getaffinity(0)))
PATIENCE_S = 60
_from_stream = msgspec.msgpack.Decoder(FromStream)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


def alive(pid):
    process = processes.look_up(pid)
    return bool(process) and not process.dead


async def pid_in(path):
    """Waits for a task to write a line with a process id there."""
    await until(lambda: path.exists() and path.read_text().endswith("\n"))
    return int(path.read_text())


class Stream(Channel):
    @classmethod
    async def over(cls, connected):
        return (await asyncio.get_running_loop().create_unix_connection(cls, sock=connected))[1]

    async def next(self):
        return await asyncio.wait_for(self.receive(_from_stream), PATIENCE_S)

    async def read(self, request):
        """Standard output, standard error, and the message that ended them."""
        self.send(request)
        data = {STDOUT: bytearray(), STDERR: bytearray()}
        while isinstance(message := await self.next(), Output):
            for _, stream, piece in message.pieces:
                data[stream] += piece
        return bytes(data[STDOUT]), bytes(data[STDERR]), message

    async def expect(self, text):
        """Follows output until it holds `text`."""
        seen = b""
        while text not in seen:
            if isinstance(message := await self.next(), Output):
                seen += b"".join(piece for _, _, piece in message.pieces)
        return seen


class Rig:
    def __init__(self, folder, spawn=True):
        self.folder = folder
        self.spawn = spawn
        self.last = 0
        self.renewing = True
        self.outcomes = defaultdict(list)
        self.reports = defaultdict(list)
        self.closed = defaultdict(asyncio.Event)
        self.inventories = []
        self.streams = []

    async def attach(self, **settings):
        """Start an agent."""
        settings = Settings(
            **{"node": "node1", "jar_digest": "one", "cpus": CPUS, "memory": 4 << 30} | settings
        )
        self.handle = KeeperHandle(
            self.folder / "keeper", settings, self._hear, lambda: self.handle.resync(), spawn=self.spawn
        )
        self.running = asyncio.create_task(self.handle.run())
        seen = len(self.inventories)
        self.handle.resync()
        await until(lambda: len(self.inventories) > seen)
        return self

    async def detach(self):
        """The agent dies."""
        self.running.cancel()
        for stream, serving in self.streams:
            stream.abort()
            serving.cancel()
        await asyncio.gather(self.running, *(serving for _, serving in self.streams), return_exceptions=True)

    async def close(self):
        await self.detach()
        await asyncio.to_thread(stop_keeper, self.folder / "keeper")

    def _hear(self, message):
        if isinstance(message, Renew):
            if self.renewing:
                self.handle.send(Renewed(message.sent))
            return
        if isinstance(message, Inventory):
            self.inventories.append(message)
        for report in message.reports if isinstance(message, Inventory) else [message]:
            assert report.first <= len(self.outcomes[report.grant])
            self.outcomes[report.grant][report.first :] = report.outcomes
            self.reports[report.grant].append(report)
            if report.closed:
                self.closed[report.grant].set()

    def job(self, command, *, count=1, user=ME, items=(), lease=None, attempt=1, key=None, **program):
        """A run of `count` tasks. Text is a shell script."""
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        program = Program(tuple(map(os.fsencode, argv)), **{"cwd": os.fsencode(self.folder)} | program)
        indexes = list(range(1, (len(items) or count) + 1))
        return Run(7, key or f"key{self.last + 1}", user, program, 0, indexes, attempt, list(items), lease)

    def grant(self, *runs, environment=b"PATH=/usr/bin:/bin\0", allocation=None, **grant):
        self.last += 1
        self.handle.send(
            Grant(self.last, allocation or Allocation(CPUS[:1]), [environment], list(runs), **grant)
        )
        return self.last

    async def ended(self, grant):
        await asyncio.wait_for(self.closed[grant].wait(), PATIENCE_S)
        return self.outcomes[grant]

    async def complete(self, run, **grant):
        """As a leader would, grants again whatever a slow machine has handed back."""
        outcomes = []
        while (done := len(outcomes)) < len(run.indexes):
            rest = msgspec.structs.replace(run, indexes=run.indexes[done:], items=run.items[done:])
            outcomes += await self.ended(self.grant(rest, **grant))
        return outcomes

    async def run(self, run, **grant):
        """One task's outcome and standard output."""
        [outcome] = await self.complete(run, **grant)
        return outcome, (await self.read(run.key))[0]

    async def stream(self, user=ME, root=False):
        ours, theirs = socket.socketpair()
        serving = self.handle.serve_stream(Caller(user, root, root), await over_unix(theirs))
        stream = await Stream.over(ours)
        self.streams.append((stream, asyncio.create_task(serving)))
        return stream

    async def read(self, key, user=ME, root=True, **request):
        with contextlib.closing(await self.stream(user, root)) as stream:
            return await stream.read(Read(key, **request))
