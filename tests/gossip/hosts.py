"""Real `Gossip` shells on loopback, all in the test's own event loop."""

import asyncio
import contextlib
import random
import secrets

from covey.agent.gossip.settings import Remembered, Settings
from covey.agent.gossip.shell import Gossip
from covey.protocol.vitals import Vitals

KEY = b"k" * 32
PORT = 7700


async def until(condition, what="the condition"):
    for _ in range(6000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError(f"waited in vain for {what}")


class Host:
    def __init__(self, name, host, key=KEY, remembered=None, **options):
        defaults = {"cluster": "covey", "id": secrets.token_hex(16), "jar_digest": "a" * 64, "port": PORT}
        self.settings = Settings(name=name, host=host, boot=secrets.token_hex(8), **defaults | options)
        self.id = self.settings.id
        self.address = (host, self.settings.port)
        self.remembered = remembered or Remembered()
        self.disk_full = False
        self.history = []
        self.on_change = lambda: None
        self.gossip = Gossip(
            key,
            self.settings,
            self.remembered,
            self.store,
            lambda: Vitals(cpus_present=4),
            self.echo,
            lambda members: (self.history.extend(members), self.on_change()),
            lambda: self.on_change(),
        )

    async def store(self, remembered):
        if self.disk_full:
            raise OSError("No space left on device")
        self.remembered = remembered

    async def echo(self, channel):
        channel.write(await channel.read())

    async def start(self):
        await self.gossip.start()
        self.task = asyncio.create_task(self.gossip.run())
        await asyncio.sleep(0)
        return self

    async def kill(self):
        self.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self.task

    def states(self):
        return {member.name: member.state for member in self.gossip.members()}

    def says(self, words):
        return any(words in problem for problem in self.gossip.problems())


class Hosts(list):
    """Each test gets a corner of 127.0.0.0/8 to itself."""

    def __init__(self):
        self.subnet = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"

    def address(self, number):
        return f"{self.subnet}.{number}", PORT

    async def add(self, number, name=None, **options):
        options.setdefault("join", (self.address(1),))
        self.append(await Host(name or f"n{number}", self.address(number)[0], **options).start())
        return self[-1]

    async def found(self, count):
        hosts = [await self.add(number, expect=count) for number in range(1, count + 1)]
        await until(lambda: all(host.gossip.cluster_id and host.gossip.common_knowledge for host in hosts))
        return hosts
