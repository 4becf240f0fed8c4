import asyncio
import gc
import itertools
import socket
import ssl

import msgspec
import pytest
import uvloop
from hypothesis import given
from hypothesis import strategies as st

from covey.protocol import link
from covey.protocol.errors import ProtocolError
from covey.protocol.link import Link, WrongKeyError
from covey.protocol.sealing import Sealer

from .hosts import until

ANY = msgspec.msgpack.Decoder()


async def echo(channel):
    while True:
        channel.send(await channel.receive(ANY))


async def round_trip(port):
    channel = await Link(b"key").connect("127.0.0.1", port, timeout=60)
    channel.send("hello")
    assert await channel.receive(ANY) == "hello"
    assert channel.transport.get_extra_info("ssl_object").version() == "TLSv1.3"
    assert channel.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
    channel.abort()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_only_the_key_opens_a_link(run, caplog):
    served = []

    async def handler(channel):
        served.append(channel)
        await echo(channel)

    async def scenario():
        async with await Link(b"key").listen("127.0.0.1", 0, handler) as listener:
            with pytest.raises(WrongKeyError):
                await Link(b"other").connect("127.0.0.1", listener.port)
            # Clients that do not care who the server is: with another certificate, and with none.
            for context in Link(b"other")._client, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT):
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                with pytest.raises((OSError, asyncio.IncompleteReadError)):
                    reader, _ = await asyncio.open_connection("127.0.0.1", listener.port, ssl=context)
                    await reader.readexactly(1)
            assert not served
            await round_trip(listener.port)

    run(scenario())
    assert not caplog.records


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_idle_connections_are_bounded_and_keep_nobody_out(run, monkeypatch, caplog):
    monkeypatch.setattr(link, "HANDSHAKES", 8)
    monkeypatch.setattr(link, "HANDSHAKE_TIMEOUT_S", 600)
    monkeypatch.setattr(link, "_HANDSHAKE_TURN_S", 0.05)

    def closed(idle):
        try:
            return idle.recv(1, socket.MSG_DONTWAIT) == b""
        except OSError as error:
            return isinstance(error, ConnectionResetError)

    async def scenario():
        async with await Link(b"key").listen("127.0.0.1", 0, echo) as listener:
            idlers = [socket.create_connection(("127.0.0.1", listener.port)) for _ in range(12)]
            await round_trip(listener.port)
            await until(lambda: sum(map(closed, idlers)) == 12 - 7)
        await until(lambda: all(map(closed, idlers)))
        for idle in idlers:
            idle.close()

    run(scenario())
    assert not caplog.records


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_giving_up_at_any_point_of_a_handshake_leaves_no_log(run, caplog):
    async def scenario():
        client = Link(b"key")
        async with await client.listen("127.0.0.1", 0, echo) as listener:
            for turns in itertools.count():
                attempt = asyncio.create_task(client.connect("127.0.0.1", listener.port))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if attempt.done():
                    attempt.result().abort()
                    break
                attempt.cancel()
                await asyncio.wait([attempt])
            await until(lambda: not listener._connections)
        gc.collect()

    run(scenario())
    assert not caplog.records


async def test_a_silent_server_times_out():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        pytest.raises(TimeoutError, match="did not answer"),
    ):
        await Link(b"key").connect(*silent.getsockname(), timeout=0.05)


@given(st.binary(), st.binary(), st.data())
def test_sealed_data_opens_only_as_it_was_sealed(plain, context, data):
    sealer = Sealer(b"key", "test")
    sealed = sealer.seal(plain, context)
    assert sealer.open(sealed, context) == plain
    assert sealer.seal(plain, context) != sealed
    at = data.draw(st.integers(0, len(sealed) - 1))
    for opener, text, given_context in [
        (Sealer(b"other", "test"), sealed, context),
        (Sealer(b"key", "other"), sealed, context),
        (sealer, sealed, context + b"x"),
        (sealer, sealed[:at], context),
        (sealer, sealed[:at] + bytes([sealed[at] ^ 1]) + sealed[at + 1 :], context),
    ]:
        with pytest.raises(ProtocolError):
            opener.open(text, given_context)
