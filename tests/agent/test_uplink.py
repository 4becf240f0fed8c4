"""The session with the leader, over real TLS, against coordinators that the test plays."""

import asyncio
import contextlib

import msgspec
import pytest

from covey.agent import uplink as uplinks
from covey.agent import vigil
from covey.agent.uplink import Uplink
from covey.protocol import limits
from covey.protocol.cluster import Ask, Echo, Greeting, Hello, Pulse, Redirect, Refusal, ToLeader, View
from covey.protocol.grants import Recall, Renew
from covey.protocol.link import Link
from covey.protocol.local import Reply, Show
from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology
from tests.agent.test_relay import Client

LINK = Link(b"k" * 32)
NODE = NodeInfo("me", "me", "worker", "digest", Offer(Topology((((0,),),), ()), (0,), 1, "x86_64"))


def view(term, leader):
    return View(term, leader, ("a", "b"), ("a", "b"), ("digest",))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.001)


async def next_of(kind, channel):
    while not isinstance(message := await channel.receive(msgspec.msgpack.Decoder(ToLeader)), kind):
        pass
    return message


class World:
    """The uplink's owner, and the coordinators "a" and "b"."""

    cluster_id = "cluster"

    def __init__(self):
        self.view = view(5, "a")
        self.events = []
        self.ports = {}
        self.callers = {"a": asyncio.Queue(), "b": asyncio.Queue()}
        self.uplink = Uplink(LINK, NODE, self)

    def possible_voters(self):
        return []

    def coordinator_address(self, node):
        return "127.0.0.1", self.ports[node]

    def pulse(self):
        return Pulse()

    def why_no_leader(self):
        return "they are all away"

    async def accept_view(self, view):
        self.view = view

    def session_opened(self):
        self.events.append("opened")

    def session_closed(self, leader):
        self.events.append("closed")

    def to_keeper(self, message):
        self.events.append(message)

    def clock_offset(self, seconds):
        pass

    async def serve(self, name, channel):
        await channel.receive(msgspec.msgpack.Decoder(Greeting))
        self.hello = await next_of(Hello, channel)
        self.callers[name].put_nowait(channel)
        await asyncio.Event().wait()

    async def answer(self, name, *messages):
        channel = await self.callers[name].get()
        for message in messages:
            channel.send(message)
        return channel


@pytest.fixture
async def world():
    world = World()
    async with contextlib.AsyncExitStack() as stack:
        for name in world.callers:
            listener = await LINK.listen(
                "127.0.0.1", 0, lambda channel, name=name: world.serve(name, channel)
            )
            world.ports[name] = (await stack.enter_async_context(listener)).port
        task = asyncio.create_task(world.uplink.run())
        yield world
        assert not task.done()
        task.cancel()


async def test_a_newer_leader_is_joined_at_once_and_the_frozen_one_is_heard_no_more(world, monkeypatch):
    monkeypatch.setattr(vigil, "_SILENT_PULSES", 10_000)
    old, client = await world.answer("a", view(5, "a")), Client()
    world.uplink.ask(client, Show(1, id=9), 1)
    await next_of(Ask, old)

    world.uplink.hear(6, "b")
    old.send(Recall(1))
    world.uplink.from_keeper(Renew(1.0))
    new = await world.answer("b", view(6, "b"), Recall(2))
    ask = await next_of(Ask | Renew, new)
    new.send(Reply(ask.request.id))
    await until(lambda: client.replies)
    assert (client.replies, world.events) == ([Reply(9)], ["opened", "closed", "opened", Recall(2)])


async def test_a_leader_of_an_older_term_than_is_remembered_gives_no_work(world):
    stale = await world.answer("a", view(4, "a"), Recall(1))
    with pytest.raises(OSError):
        await next_of(Pulse, stale)
    assert (world.hello.term, world.view.term, world.events) == (5, 5, [])


async def test_a_redirect_is_followed_and_a_refusal_shown_until_the_node_is_let_in(world):
    await world.answer("a", Redirect(6, "b"))
    await world.answer("b", Refusal("its name is taken"))
    await until(lambda: world.uplink.refusal == "its name is taken")
    world.uplink.hear(7, "a")
    await world.answer("a", view(7, "a"))
    await until(lambda: world.uplink.connected)
    assert world.uplink.refusal is None


async def test_a_silent_leader_is_left_and_a_request_fails_with_the_reason(world, monkeypatch):
    monkeypatch.setattr(uplinks, "PULSE_S", 0.001)
    monkeypatch.setattr(limits, "COORDINATOR_PATIENCE_S", 0.01)
    client = Client()
    await world.answer("a", view(5, "a"))
    await until(lambda: world.events)
    world.uplink.ask(client, Show(1), 1)
    await until(lambda: client.replies)
    assert world.events == ["opened", "closed"]
    assert client.replies[0].error.kind == "unavailable"
    assert "they are all away" in client.replies[0].error.message


async def test_settling_waits_for_the_echo_of_its_own_pulse(world):
    leader = await world.answer("a", view(5, "a"))
    await next_of(Pulse, leader)
    settled = asyncio.create_task(world.uplink.settle())
    await next_of(Pulse, leader)
    leader.send(Echo(0))
    leader.send(Recall(1))
    await until(lambda: Recall(1) in world.events)
    assert not settled.done()
    leader.send(Echo(0))
    await settled
