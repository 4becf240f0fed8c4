import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.agent.gossip.admission import Replays
from covey.agent.gossip.jar import jar_digest
from covey.agent.gossip.messages import Record
from covey.agent.gossip.table import Table
from covey.protocol.errors import UsageError


def record(node, state="alive", incarnation=0, name=None):
    return Record(node, "boot", incarnation, state, name or node, "host", 1, 0.0, "worker", "digest")


@given(st.lists(st.integers(1, 3000)))
def test_a_counter_is_fresh_once_and_may_come_late(counters):
    replays, seen = Replays(), set()
    for counter in counters:
        assert replays.fresh(record("a"), counter) == (
            counter not in seen and counter > max(seen, default=0) - 1024
        )
        seen.add(counter)


@given(
    st.lists(
        st.builds(
            record,
            st.sampled_from("abcxyz"),
            st.sampled_from(["alive", "suspect", "dead", "left"]),
            st.integers(0, 2),
            st.sampled_from(["one", "ONE", "two"]),
        )
    )
)
def test_a_table_depends_on_its_live_members_and_not_on_its_history(records):
    table, fresh = Table(record("me")), Table(record("me"))
    for each in records:
        table.put(each, 0)
    for _, each in sorted(table.records.items()):
        if each.live:
            fresh.put(each, 0)
    assert (table.ring, table.cloud, table.digest) == (fresh.ring, fresh.cloud, fresh.digest)
    assert (table.holder("One") is None) == (fresh.holder("one") is None)
    assert (table.cloud == Table(record("me")).cloud) == table.alone


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_the_jar_digest_covers_the_source_and_nothing_around_it(tmp_path):
    source = {"agent/a.py": "a", "protocol/deep/b.py": "b"}
    wheel = write(tmp_path / "site-packages/covey", source | {"agent/__pycache__/a.pyc": "x"})
    checkout = write(tmp_path / "checkout", source | {"tests/t.py": "t", "agent/.#a.py": "an editor's"})
    digest = jar_digest(root=wheel)
    assert jar_digest(root=checkout) == digest
    (checkout / "agent/a.py").rename(checkout / "agent/c.py")
    assert jar_digest(root=checkout) != digest
    assert jar_digest(root=write(wheel, {"protocol/deep/b.py": "changed"})) != digest


def test_jar_files_count_by_name_and_content_wherever_they_lie(tmp_path):
    here = write(tmp_path / "here", {"tool": "1", "lib/x": "2", os.fsdecode(b"lib/\xff"): "3"})
    there = shutil.copytree(here, tmp_path / "there")
    write(there, {"lib/__pycache__/x.pyc": "4"})
    (there / "lib/loop").symlink_to(there / "lib")
    os.mkfifo(there / "lib/pipe")
    digest = jar_digest([here / "tool", here / "lib"])
    assert jar_digest([there / "lib", there / "tool"]) == digest != jar_digest()
    assert jar_digest([write(there, {"lib/x": "5"}) / "lib", there / "tool"]) != digest
    with pytest.raises(UsageError, match="missing is no file or folder"):
        jar_digest([tmp_path / "missing"])
