"""Input and output through a real keeper."""

import asyncio
import random
import zlib

import pytest

from covey.protocol.channel import Channel
from covey.protocol.grants import Stop
from covey.protocol.job import Ending
from covey.protocol.streams import STDERR, Broken, End, Input, Output, Read, Resize, Taken

from .rig import until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_silent_job_has_no_file_and_reads_as_empty(node):
    await node.complete(run := node.job(["true"]))
    assert not (node.folder / "keeper/output" / run.key).exists()
    assert await node.read(run.key) == (b"", b"", End())
    assert (await node.read(run.key, until=10))[2].kind == "not_found"
    assert (await node.read("../journal"))[2].kind == "not_found"


async def test_filters(node):
    for attempt in (1, 2):
        script = "echo o$COVEY_TASK$COVEY_ATTEMPT; echo e$COVEY_TASK >&2"
        await node.complete(node.job(script, count=2, attempt=attempt, key="filtered"))
    assert (await node.read("filtered", task=2, attempt=1))[:2] == (b"o21\n", b"e2\n")
    assert (await node.read("filtered", streams=STDERR))[:2] == (b"", b"e1\ne2\ne1\ne2\n")


async def test_only_the_owner_and_root_are_served(node):
    run = node.job("echo secret; cat", input="stream")
    early, writer = await node.stream("other"), await node.stream("other")
    early.send(Read(run.key, follow=True, consume=True))
    writer.send(Input(run.key, 0, b"forged", end=True))
    grant = node.grant(run)
    assert ((await early.next()).kind, (await writer.next()).kind) == ("denied", "denied")
    (await node.stream()).send(Input(run.key, 0, end=True))
    await node.ended(grant)
    assert (await node.read(run.key, "other", root=False))[2].kind == "denied"
    assert (await node.read(run.key, "other", root=True))[0] == b"secret\n"
    assert (await node.read(run.key, root=False))[0] == b"secret\n"


async def test_a_window_that_no_terminal_can_have_is_refused(node):
    (stream := await node.stream()).send(Resize("early", -1, 1 << 16))
    assert "65535" in (await stream.next()).message


async def test_input_may_come_early_and_again(node):
    data = random.Random(1).randbytes(3 << 20)
    run = node.job(["cat"], input="stream")
    (first := await node.stream()).send(Input(run.key, 0, data[: 1 << 20]))
    await first.drain()
    grant = node.grant(run)
    assert await first.next() == Taken(1 << 20, False)
    first.abort()
    (second := await node.stream()).send(Input(run.key, 1000, data[1000:], end=True))
    assert await second.next() == Taken(len(data), True)
    await node.ended(grant)
    assert (await node.read(run.key))[0] == data


async def test_a_task_that_wants_no_more_input_says_so(node):
    node.grant(run := node.job(["head", "-c1"], input="stream"))
    (stream := await node.stream()).send(Input(run.key, 0, bytes(2 << 20)))
    assert (await stream.next()).closed


async def test_a_terminal_has_a_size_and_job_control(node):
    grant = node.grant(run := node.job(["sh", "-i"], input="pty", attached=True, window=(30, 100)))
    (stream := await node.stream()).send(Read(run.key, follow=True, consume=True))
    offset = 0

    async def enter(keys, expected):
        nonlocal offset
        stream.send(Input(run.key, offset, keys))
        offset += len(keys)
        await stream.expect(expected)

    await enter(b"stty size\n", b"30 100")
    stream.send(Resize(run.key, 40, 120))
    await enter(b"stty size\n", b"40 120")
    await enter(b"sh -c 'echo $((6 * 7)); exec sleep 100'\n", b"42")
    await enter(b"\x1a", b"Stopped")
    await enter(b"kill -9 %1; wait; echo $((6 * 8)); exec sh -c 'exit 3'\n", b"48")
    assert (await node.ended(grant))[0].exit_code == 3


async def test_an_attached_job_waits_for_its_reader_and_resumes_without_loss(node, tmp_path):
    data = random.Random(2).randbytes(1 << 20) * 40
    (tmp_path / "data").write_bytes(data)
    grant = node.grant(run := node.job(["cat", tmp_path / "data"], attached=True))
    log = node.folder / "keeper/output" / run.key
    await until(lambda: log.exists() and log.stat().st_size > 4 << 20)
    assert (await node.run(node.job("echo unharmed")))[1] == b"unharmed\n"
    assert (log.stat().st_size < 10 << 20, node.outcomes[grant]) == (True, [])
    cursor = size = checksum = 0
    while size < len(data):
        (stream := await node.stream()).send(Read(run.key, cursor, follow=True, consume=True))
        goal = min(size + (15 << 20), len(data))
        while size < goal:
            message = await stream.next()
            assert isinstance(message, Output)
            cursor = message.cursor
            for _, _, piece in message.pieces:
                size, checksum = size + len(piece), zlib.crc32(piece, checksum)
        stream.abort()
    assert checksum == zlib.crc32(data)
    assert (await node.ended(grant))[0].output == (0, cursor)


async def test_a_held_task_can_be_cancelled(node):
    grant = node.grant(run := node.job(["yes"], attached=True))
    log = node.folder / "keeper/output" / run.key
    await until(lambda: log.exists() and log.stat().st_size > 4 << 20)
    node.handle.send(Stop(grant, 0, 1, Ending.CANCELLED, "by the test"))
    assert (await node.ended(grant))[0].ending is Ending.CANCELLED


@pytest.mark.parametrize("junk", [b"\0\0\0\1\1\xc1", b"\xff\xff\xff\xff\1", b"GET / HTTP/1.1\r\n"])
async def test_junk_breaks_only_its_own_stream(node, junk):
    (stream := await node.stream()).write(junk)
    message = await stream.next()
    assert (type(message), message.kind) == (Broken, "protocol")
    assert await asyncio.wait_for(Channel.read(stream), 60) == b""
    assert (await node.run(node.job("echo fine")))[1] == b"fine\n"
