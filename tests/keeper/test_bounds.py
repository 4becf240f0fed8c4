"""The bounds on kept output, scaled down."""

import asyncio
import os
import socket

import pytest

from covey.agent.keeper.output import Logs
from covey.agent.keeper.serve import Stream as Server
from covey.agent.keeper.space import Bounds
from covey.protocol.channel import over_unix
from covey.protocol.grants import Run
from covey.protocol.job import Program
from covey.protocol.local import Caller
from covey.protocol.streams import STDOUT, End, Read

from .rig import Stream, until

CHUNK = b"x" * 10_000
ME = Caller("me", False, False)


class Shelf:
    """Logs, with the test in the place of the running tasks."""

    def __init__(self, folder, **bounds):
        self.folder = folder
        self.logs = Logs(str(folder), self, Bounds(**bounds))
        self.held, self.fed, self.running = False, [], set()

    def hold(self, key, held):
        self.held = held

    def feed(self, key, message):
        self.fed.append(message)

    def running_keys(self):
        return self.running

    def print(self, run, chunks, task=1):
        """Gives the cursor at the end, and why something was not kept."""
        for at in range(chunks):
            _, end, unkept = self.logs.append(run, task, STDOUT, CHUNK, at * len(CHUNK))
            if unkept:
                break
        return end, unkept

    async def read(self, key, **request):
        ours, theirs = socket.socketpair()
        served = await over_unix(theirs)
        serving = asyncio.create_task(Server(self.logs, ME, served).serve())
        stream = await Stream.over(ours)
        printed, _, last = await stream.read(Read(key, **request))
        stream.close()
        await serving
        served.close()
        return len(printed) // len(CHUNK), last


def job(key, **program):
    return Run(1, key, "me", Program((b"x",), b"/", **program), 0, [1])


async def test_a_reader_learns_that_a_task_or_job_went_over_its_cap(tmp_path):
    shelf = Shelf(tmp_path, task_bytes=55_000, job_bytes=100_000)
    assert "of a task" in shelf.print(job("a"), 100)[1]
    assert shelf.print(job("a"), 2, task=2)[1] is None
    assert "of a job" in shelf.print(job("a"), 5, task=3)[1]
    chunks, last = await shelf.read("a", task=1)
    assert (chunks, last.kind, "--output" in last.message) == (6, "not_found", True)
    assert await shelf.read("a", task=2) == (2, End())


async def test_the_oldest_ended_jobs_go_first_and_their_cursors_are_never_reused(tmp_path):
    shelf = Shelf(tmp_path, node_bytes=1_000_000)
    shelf.running = {"running"}
    ends = {}
    for age, key in enumerate(["running", "old", "new"]):
        ends[key], _ = shelf.print(job(key), 30)
        os.utime(tmp_path / key, (age, age))
    sweeping = asyncio.create_task(shelf.logs.sweep())
    await until(lambda: (tmp_path / "old").stat().st_size < 1000)
    sweeping.cancel()
    shelf = Shelf(tmp_path)
    assert [await shelf.read(key) for key in ("running", "new")] == [(30, End())] * 2
    assert (await shelf.read("old"))[1].kind == "not_found"
    shelf.print(job("old"), 1)
    assert await shelf.read("old", cursor=ends["old"]) == (1, End())


async def test_the_number_of_logs_levels_off(tmp_path):
    shelf = Shelf(tmp_path, node_files=100)
    descriptors = len(os.listdir("/proc/self/fd"))
    for key in range(300):
        shelf.print(job(str(key)), 1)
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 128
    sweeping = asyncio.create_task(shelf.logs.sweep())
    await until(lambda: len(os.listdir(tmp_path)) <= 100)
    sweeping.cancel()


async def test_an_attached_job_passes_any_amount_in_bounded_space(tmp_path):
    shelf = Shelf(tmp_path, task_bytes=100_000, lag_bytes=30_000, reread_bytes=50_000)
    shelf.logs.begin(run := job("a", attached=True))
    cursor = received = 0
    for at in range(200):
        assert shelf.logs.append(run, 1, STDOUT, CHUNK, at * len(CHUNK))[2] is None
        if shelf.held:
            chunks, last = await shelf.read("a", cursor=cursor, consume=True)
            cursor, received = cursor + chunks * (len(CHUNK) + 21), received + chunks
            assert (last, shelf.held) == (End(), False)
    assert received + (await shelf.read("a", cursor=cursor))[0] == 200
    assert (tmp_path / "a").stat().st_blocks * 512 < 300_000
    assert (await shelf.read("a"))[1].kind == "not_found"


async def test_a_job_whose_reader_is_gone_runs_on_and_its_input_ends(tmp_path):
    shelf = Shelf(tmp_path, lag_bytes=30_000, absence_s=0.01)
    shelf.logs.begin(run := job("a", attached=True, input="stream"))
    with shelf.logs.attending("a", Caller("other", False, False)):
        with shelf.logs.attending("a", ME):
            shelf.logs.begun(run)
            shelf.print(run, 5)
            await asyncio.sleep(0.03)
            assert (shelf.held, shelf.fed) == (True, [])
        await until(lambda: not shelf.held)
    assert shelf.fed == [None]


@pytest.mark.parametrize("at", [300, 10_400, 29_000])
async def test_damage_is_reported_after_all_that_is_whole(tmp_path, at):
    Shelf(tmp_path).print(job("a"), 3)
    with open(tmp_path / "a", "r+b") as file:
        file.seek(at)
        file.write(b"?")
    chunks, last = await Shelf(tmp_path).read("a")
    assert (chunks, "damaged" in last.message) == (2, True)


async def test_output_that_cannot_be_stored_is_not_taken_for_silence(tmp_path):
    shelf = Shelf(tmp_path / "output")
    (tmp_path / "output").rmdir()
    assert "could not store" in shelf.print(job("a"), 1)[1]
    assert "not kept" in (await shelf.read("a"))[1].message
