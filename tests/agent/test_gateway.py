"""The local socket's limits, made small, with the test as the leader."""

import asyncio

import msgspec
import pytest

from covey.agent import quota
from covey.agent.gateway import Gateway
from covey.protocol import sockets
from covey.protocol.channel import over_unix
from covey.protocol.local import JobOptions, Ping, Reply, Rules, Show, Submit
from tests.agent.test_uplink import World, until

REPLIES = msgspec.msgpack.Decoder(Reply)


class Door:
    def __init__(self, path):
        self.path = path
        self.asks = []
        self.clients = []
        self.uplink = World().uplink
        self.uplink.relay.open(self.asks.append, True, 0)
        self.gateway = Gateway(self.uplink, owner=None)

    async def connect(self, *requests):
        self.clients.append(await over_unix(sockets.connect(self.path)))
        for request in requests:
            self.clients[-1].send(request)
        return self.clients[-1]


@pytest.fixture
async def door(tmp_path):
    door = Door(tmp_path / "socket")
    async with await door.gateway.listen(door.path):
        yield door
        for client in door.clients:
            client.abort()
        await until(lambda: not door.gateway.connections)


async def refusal(client):
    reply = await client.receive(REPLIES)
    assert reply.error.kind == "refused"
    return reply.id, reply.error.message


async def test_one_connection_too_many_is_told_so(door, monkeypatch):
    monkeypatch.setattr(quota, "CONNECTIONS", 1)
    await door.connect()
    request_id, message = await refusal(await door.connect(Show(1, id=3)))
    assert (request_id, "over 1 connections" in message, door.asks) == (3, True, [])


async def test_requests_in_flight_are_counted_over_connections_and_given_back(door, monkeypatch):
    monkeypatch.setattr(quota, "REQUESTS", 2)
    first = await door.connect(Show(1), Show(2))
    await until(lambda: len(door.asks) == 2)
    second = await door.connect(Show(3, id=3))
    assert "in flight" in (await refusal(second))[1]
    first.close()
    await until(lambda: not len(door.uplink.relay))
    second.send(Show(4))
    await until(lambda: len(door.uplink.relay))


async def test_a_ping_needs_no_leader(door):
    client = await door.connect(Ping(id=5))
    reply = await client.receive(REPLIES)
    assert (reply.id, reply.error, door.asks) == (5, None, [])


async def test_a_request_that_never_ends_is_cut_off(door, monkeypatch):
    monkeypatch.setattr(quota, "REQUEST_BYTES", 1000)
    client = await door.connect()
    client.write((10**6).to_bytes(4) + b"\1" + bytes(2000))
    assert "requests in flight" in (await refusal(client))[1]
    await door.connect(Rules(bytes(900)))
    await until(lambda: door.asks)


async def test_an_environment_is_not_multiplied_without_bound(door):
    jobs = [JobOptions(str(number), [b"true"], b"/") for number in range(1000)]
    client = await door.connect(Submit(jobs, b"A=" + b"x" * 2**20 + b"\0"))
    assert "submit fewer at once" in (await refusal(client))[1]


async def test_a_client_that_never_reads_is_dropped_alone(door, monkeypatch):
    monkeypatch.setattr(quota, "REPLY_BYTES", 2 << 20)
    await door.connect(*[Show(1)] * 20)
    await until(lambda: len(door.asks) == 20)
    reader = await door.connect(Show(2, id=8))
    await until(lambda: len(door.asks) == 21)
    for ask in door.asks[:21]:
        door.uplink.relay.reply(Reply(ask.request.id, msgspec.Raw(msgspec.msgpack.encode(bytes(1 << 20)))))
        await asyncio.sleep(0)
    assert (await reader.receive(REPLIES)).id == 8
    await until(lambda: door.gateway.connections == 1)
