"""Operations under faults, on a scripted network and clock."""

import pytest

from covey.client import UnavailableError, UnknownOutcomeError, calls, output
from covey.client.errors import DisconnectedError, TimedOutError
from covey.client.records import Task
from covey.client.steps import AGENT, Clock, Drop, Send

BROKEN = DisconnectedError("it broke")


class World:
    """`serve(line, message)` gives what arrives in answer."""

    def __init__(self, serve):
        self.now = 0.0
        self.sent = []
        self._serve = serve
        self._arrivals = []

    def run(self, call):
        answer = None
        try:
            while True:
                answer = self._perform(call.send(answer))
        except StopIteration as stop:
            return stop.value

    def _perform(self, step):
        if isinstance(step, Clock):
            return self.now
        if isinstance(step, Send):
            self.sent.append((step.line, dict(step.message)))
            self._arrivals += [(step.line, each) for each in self._serve(step.line, step.message)]
        elif isinstance(step, Drop):
            self._arrivals = [each for each in self._arrivals if each[0] != step.line]
        else:
            for at, arrival in enumerate(self._arrivals):
                if step.line in (None, arrival[0]):
                    return self._arrivals.pop(at)
            self.now += step.timeout
        return None


def test_a_submission_is_repeated_with_one_token_and_then_names_it():
    world = World(lambda *_: [BROKEN])
    with pytest.raises(UnknownOutcomeError) as raised:
        world.run(calls.submit(["true"], {}, b""))
    assert 30 <= world.now < 31
    assert {message["jobs"][0]["token"] for _, message in world.sent} == {raised.value.token}
    assert f"--token {raised.value.token}" in str(raised.value)


def test_a_time_out_holds_without_a_coordinator():
    world = World(lambda *_: [])
    with pytest.raises(TimedOutError):
        world.run(calls.wait(1, timeout=5))
    assert 5 <= world.now < 8


def flaky_log(log):
    """A keeper whose streams break after every byte."""

    def serve(message):
        cursor, until = message.get("cursor", 0), message.get("until", len(log))
        if cursor >= until:
            return [] if message.get("follow") else [{"op": "end"}]
        return [{"op": "output", "pieces": [[0, 1, log[cursor : cursor + 1]]], "cursor": cursor + 1}, BROKEN]

    return serve


def test_replayed_logs_have_no_gap_or_repeat():
    logs = {"a": flaky_log(b"abef"), "b": flaky_log(b"cd")}
    windows = [("a", [0, 2]), ("b", [0, 2]), ("a", None), ("a", [2, 4])]
    tasks = [
        Task(
            {"index": 0, "item": None, "state": "succeeded", "node": node, "node_id": node, "output": window}
        )
        for node, window in windows
    ]
    world = World(lambda line, message: logs[line](message))
    pieces = world.run(calls.collect(output._replay("key", tasks, 1)))
    assert b"".join(piece.data for piece in pieces) == b"abcdef"


def ended_job(output_end):
    sites = [{"id": "a", "name": "alpha", "output_end": output_end}]
    return [{"result": {"state": "succeeded", "key": "key", "sites": sites, "failure": None}}]


def test_a_follower_reads_to_the_end_of_each_log():
    keeper = flaky_log(b"hello")
    world = World(lambda line, message: ended_job(5) if line == AGENT else keeper(message))
    assert b"".join(piece.data for piece in world.run(calls.collect(output.Follower(1).run()))) == b"hello"


def test_a_silent_task_needs_no_stream():
    world = World(lambda *_: ended_job(0))
    assert world.run(calls.collect(output.Follower(1).run())) == []
    assert [line for line, _ in world.sent] == [AGENT]


@pytest.mark.parametrize("answers", [[], [BROKEN]])
def test_output_that_cannot_be_read_is_an_error(answers):
    world = World(lambda line, _: ended_job(5) if line == AGENT else answers)
    with pytest.raises(UnavailableError, match="alpha"):
        world.run(calls.collect(output.Follower(1).run()))
    assert 30 <= world.now < 31
