"""Finding damage that no request has met."""

import asyncio

import pytest

from covey.coordinator import scrub
from covey.coordinator.jobs import integrity
from covey.coordinator.jobs.checkpoint import DamagedError, pack
from covey.coordinator.jobs.store import connect


@pytest.fixture
def database():
    """Jobs 1 to 1,500, of which the last is unfinished. Job 7 is large, and has its own environment."""
    database = connect(":memory:")
    for job in range(1, 1501):
        data, environment = pack(bytes(20_000 if job == 7 else 20)), b"own" if job == 7 else b"shared"
        database.execute("INSERT INTO jobs VALUES (?, ?, 'u', 'n', ?)", (job, job < 1500 or None, data))
        database.execute("INSERT INTO specs VALUES (?, 'u', ?, ?, ?)", (job, job, environment, data))
        database.execute("INSERT INTO blocks VALUES (?, 0, 0, ?)", (job, data))
        database.execute("INSERT INTO events VALUES (?, ?, ?)", (job, job, data))
        database.execute("REPLACE INTO environments VALUES (?, ?)", (environment, data))
    integrity.verify(database)
    yield database
    database.close()


@pytest.mark.parametrize("wrong", ["zeroblob(length(data))", "x''", "NULL", "'text'"])
@pytest.mark.parametrize(
    ("table", "row", "dropped"),
    [
        ("jobs", "id = 1", {1}),
        ("specs", "id = 7", {7}),
        ("blocks", "id IN (513, 514, 1499)", {513, 514, 1499}),
        ("environments", "digest = CAST('own' AS BLOB)", {7}),
        ("events", "number = 1500", set()),
    ],
)
def test_damaged_history_is_found_and_cut_out(database, table, row, dropped, wrong):
    database.execute(f"UPDATE {table} SET data = {wrong} WHERE {row}")
    with pytest.raises(DamagedError, match=table):
        integrity.verify(database)
    assert integrity.salvage(database) == len(dropped)
    integrity.verify(database)
    assert {job for (job,) in database.execute("SELECT id FROM jobs")} == set(range(1, 1501)) - dropped


def test_an_unfinished_job_is_never_cut_out(database):
    database.execute("UPDATE blocks SET data = x'00' WHERE id = 1500")
    assert integrity.salvage(database) == 0
    with pytest.raises(DamagedError):
        integrity.verify(database)


async def test_a_voter_gives_up_its_table_only_once_it_can_heal(monkeypatch):
    monkeypatch.setattr(scrub, "SOON_S", (0, 0))
    monkeypatch.setattr(scrub, "PERIOD_S", 0)
    verdicts, answers, problems = [DamagedError("b"), DamagedError("a"), None], [True, True, False, False], []

    async def verify():
        if error := verdicts.pop():
            raise error

    def can_heal():
        problems.append(scrubber.problem)
        return answers.pop()

    scrubber = scrub.Scrubber("jobs.sqlite", verify, can_heal)
    with pytest.raises(DamagedError, match="b"):
        await asyncio.wait_for(scrubber.run(), 60)
    assert answers == [] and "jobs.sqlite is damaged (a)" in problems[-1]
