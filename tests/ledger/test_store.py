import random
import shutil
import sqlite3
from contextlib import closing

import pytest

from covey.coordinator.ledger import files
from covey.coordinator.ledger.records import Base, Entry, Kind, Promise, Record, Voter
from covey.coordinator.ledger.store import Store
from covey.protocol.errors import RefusedError

VOTERS = (Voter("a", 1),)


def record(first, *data, base=0):
    return Record(Promise(1, 1), Base(base, 1, VOTERS), first, [Entry(1, Kind.WHOLE, d) for d in data])


def load(folder):
    with closing(Store(folder)) as store:
        return store.load()


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "ledger")) as store:
        assert store.load() is None
        yield store


def filled(store, count=12):
    data = [b"%d" % index * 500 for index in range(count)]
    for index, entry in enumerate(data, 1):
        store.write(record(index, entry))
    return record(1, *data)


@pytest.mark.parametrize("seed", range(10))
def test_any_series_of_writes_reads_back(store, seed):
    rng, base, model = random.Random(seed), 0, {}
    for serial in range(60):
        if rng.random() < 0.1:  # a snapshot, or a discarded ledger
            base, model = rng.choice((0, base + 50)), {}
        base = rng.choice((base, base, rng.randint(base, max([base, *model]))))
        last = max([base, *model])
        first = rng.choice((last + 1, last + 1, rng.randint(base + 1, last + 1)))
        data = [b"%d.%d" % (serial, n) for n in range(rng.randint(0, 4))]
        store.write(record(first, *data, base=base))
        model = {i: d for i, d in model.items() if base < i < first} | dict(enumerate(data, first))
        if rng.random() < 0.3:
            assert store.load() == record(base + 1, *model.values(), base=base)


def test_the_files_level_off(store, tmp_path):
    for index in range(1, 600):
        store.write(record(index, bytes(20_000), base=max(index // 20 * 20 - 20, 0)))
    assert sum(path.stat().st_size for path in (tmp_path / "ledger").iterdir()) < 3 << 20


def test_a_torn_tail_is_dropped(store, tmp_path):
    whole = filled(store)
    mark = (tmp_path / "ledger/mark").read_bytes()
    store.write(record(whole.last + 1, b"torn"))
    crashed = shutil.copytree(tmp_path / "ledger", tmp_path / "crashed")
    (crashed / "mark").write_bytes(mark)
    (crashed / "log.db-wal").write_bytes((crashed / "log.db-wal").read_bytes()[:-100])
    assert load(crashed) == whole


@pytest.mark.parametrize("stop", ["crashed", "closed"])
def test_damage_anywhere_is_harmless_or_sets_the_ledger_aside(store, tmp_path, stop):
    whole, rng, set_aside = filled(store), random.Random(0), 0
    if stop == "closed":
        store.close()
    for attempt in range(40):
        copy = shutil.copytree(tmp_path / "ledger", tmp_path / str(attempt))
        path = copy / ("log.db" if stop == "closed" else "log.db-wal")
        data = bytearray(path.read_bytes())
        if attempt % 5:
            data[rng.randrange(rng.choice((100, len(data))))] ^= 1 << rng.randrange(8)
        else:
            del data[rng.randrange(len(data)) :]
        path.write_bytes(data)
        with closing(Store(copy)) as damaged:
            saved = damaged.load()
            assert (copy / "mark").exists() and saved in (whole, None)
            damaged.write(record(1, b"it works again"))
        assert (saved is None) == (copy / "damaged.db").exists()
        set_aside += saved is None
    assert set_aside > 12


@pytest.mark.parametrize("number", [1, 5, 12])
def test_a_missing_record_is_damage(store, tmp_path, number):
    filled(store)
    store.close()
    with closing(sqlite3.connect(tmp_path / "ledger/log.db")) as database, database:
        database.execute("DELETE FROM records WHERE number = ?", (number,))
    assert store.load() is None


def test_a_later_format_is_refused_and_left_alone(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "VERSION", 2)
        filled(store)
    with pytest.raises(RefusedError, match="format 2"):
        store.load()
    assert not (tmp_path / "ledger/damaged.db").exists()


def test_a_ledger_in_use_is_not_opened_twice(store, tmp_path):
    filled(store)
    with pytest.raises(OSError, match="another process"):
        load(tmp_path / "ledger")
