import asyncio
import contextlib
import gc
import socket
import weakref

import msgspec
import pytest
import uvloop

from covey.protocol.channel import over_unix
from covey.protocol.errors import ProtocolError
from covey.protocol.framing import frame

ANY = msgspec.msgpack.Decoder()


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def connected(request):
    async def scenario(test):
        ours, theirs = [await over_unix(end) for end in socket.socketpair()]
        try:
            await asyncio.wait_for(test(ours, theirs), 60)
        finally:
            ours.abort()
            theirs.abort()
            await asyncio.sleep(0)

    return lambda test: request.param(scenario(test))


def test_each_way_of_reading_goes_on_where_the_last_one_stopped(connected):
    @connected
    async def _(ours, theirs):
        for number in range(5):
            theirs.send(number)
        theirs.write(b"raw")
        theirs.close()
        taken = []
        assert await ours.receive(ANY) == 0
        assert await ours.follow(ANY, lambda number: taken.append(number) or number == 3) == 3
        assert (taken, await ours.receive(ANY), await ours.read()) == ([1, 2, 3], 4, b"raw")
        ours.put_back(b"w")
        assert (await ours.read(), await ours.read()) == (b"w", b"")
        with pytest.raises(ConnectionError):
            await ours.follow(ANY, taken.append)


def test_a_follower_that_is_cancelled_takes_nothing_more(connected):
    @connected
    async def _(ours, theirs):
        theirs.send("first")
        theirs.send("second")
        following = asyncio.create_task(ours.follow(ANY, lambda _: following.cancel()))
        await asyncio.wait([following])
        assert following.cancelled() and await ours.receive(ANY) == "second"


def test_errors_reach_the_follower(connected):
    @connected
    async def _(ours, theirs):
        theirs.send(0)
        theirs.send("text")
        with pytest.raises(ZeroDivisionError):
            await ours.follow(ANY, lambda number: 1 / number)
        with pytest.raises(ProtocolError):
            await ours.follow(msgspec.msgpack.Decoder(int), print)


def test_a_follower_that_takes_little_at_a_time_holds_its_sender_back(connected):
    @connected
    async def _(ours, theirs):
        for _ in range(30_000):
            theirs.send(bytes(1000))
        for _ in range(2000):
            await ours.follow(ANY, lambda _: True)
        assert theirs.backlog > 15_000_000


def test_a_message_that_waits_in_the_queue_holds_up_no_later_one(connected):
    @connected
    async def _(ours, theirs):
        theirs.queue(1)
        theirs.send(2)
        assert [await ours.receive(ANY), await ours.receive(ANY)] == [1, 2]


@pytest.mark.parametrize("ending", ["stopped", "closed", "reset"])
def test_a_follower_is_freed_without_the_collector(connected, ending):
    @connected
    async def _(ours, theirs):
        def take(_):
            return ending == "stopped"

        alive = weakref.ref(take)
        asyncio.get_running_loop().call_later(0.01, theirs.write, frame(b"\x00"))
        if ending == "reset":  # Closing with unread bytes resets the connection.
            theirs.transport.pause_reading()
            ours.write(b"unread")
        if ending != "stopped":
            asyncio.get_running_loop().call_later(0.02, theirs.close)
        gc.disable()
        try:
            with contextlib.suppress(OSError):
                await ours.follow(ANY, take)
            del take
            await asyncio.sleep(0)
            assert alive() is None
        finally:
            gc.enable()
