import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.agent.keeper import journal
from covey.agent.keeper.actions import Took
from covey.agent.keeper.held import recover
from covey.protocol.errors import ProtocolError
from covey.protocol.grants import Report
from covey.protocol.job import Ending, Outcome

RECORDS = [Took(1, 3), *(Report(1, at, [Outcome(Ending.EXITED, at)]) for at in range(3)), Took(2, 1)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("journal") / "journal"
    writer = journal.Journal(str(path), list)
    for record in RECORDS:
        assert writer.store([record], sync=False)
    return path, path.read_bytes().rstrip(b"\0")


def test_a_torn_tail_is_dropped(stored):
    path, data = stored
    counts = set()
    for length in range(len(data) + 1):
        path.write_bytes(data[:length] + bytes(64))
        records = journal.read(str(path))
        assert records == RECORDS[: len(records)]
        counts.add(len(records))
    assert counts == set(range(len(RECORDS) + 1))


@settings(deadline=None, derandomize=True)
@given(st.data())
def test_damage_costs_one_record_and_invents_no_result(stored, data):
    path, damaged = stored[0], bytearray(stored[1])
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(damaged)
    records = journal.read(str(path))
    assert len(records) >= len(RECORDS) - 1
    for held in recover(records)[1]:
        assert len(held.outcomes) == held.size
        assert all(
            each.ending is Ending.LOST or each.exit_code == at for at, each in enumerate(held.outcomes)
        )


def test_it_levels_off(tmp_path):
    last = Took(0, 0)
    writer = journal.Journal(path := str(tmp_path / "journal"), lambda: [last])
    size = os.path.getsize(path)
    for id in range(1, 400):
        last = Took(id, 0)
        assert writer.store([last] * 500, sync=False)
    assert os.path.getsize(path) < size + 100
    assert journal.read(path)[-1] == last


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_VERSION", 2)
        journal.Journal(path := str(tmp_path / "journal"), lambda: RECORDS)
    with pytest.raises(ProtocolError, match="format 2"):
        journal.read(path)
