"""What only the embedded engine has: its own disk, and snapshots between voters."""

import asyncio
import random
import subprocess

import msgspec
import pytest

from covey.coordinator.ledger.store import Store


def follower_of(rig, leader):
    return next(node for node in rig.nodes if node is not leader)


async def test_a_follower_far_behind_gets_a_snapshot_of_many_chunks(embedded):
    late = follower_of(embedded, await embedded.form(3))
    await late.stop()
    entries = [random.Random(seed).randbytes(3 << 20) for seed in range(3)]
    await embedded.write(*entries)
    await embedded.agree(entries)
    for node in embedded.running:
        node.save()
    await embedded.until(lambda: all(n.ledger._replica.raft.log.base.index > 10 for n in embedded.running))
    await late.start()
    await embedded.agree(entries)
    assert late.machine.imports == 1
    await embedded.until(lambda: not list(embedded.folder.glob("*/ledger/transfers/*")))


@pytest.mark.parametrize("loss", ["garbage", "deleted", "machine"])
async def test_a_founder_never_founds_twice(embedded, loss):
    node = await embedded.form(1)
    await embedded.write(*([bytes(5 << 20), b"x"] if loss == "machine" else [b"x"]))
    if loss == "machine":
        node.save()
        await embedded.write(b"stores the new base")
    await node.stop()
    database = node.folder / "ledger/log.db"
    if loss == "garbage":
        database.write_bytes(b"garbage" * 1000)
    elif loss == "deleted":
        database.unlink()
    node.machine.saved = []
    for _ in range(2):
        await node.start()
        await embedded.until(lambda: "coveyd recover" in (node.machine.standing.problem or ""))
        assert node.machine.term is None
        await node.stop()


async def test_a_damaged_ledger_is_set_aside_and_heals(embedded):
    node = follower_of(embedded, await embedded.form(3))
    await embedded.write(b"one")
    await node.stop()
    (node.folder / "ledger/log.db").write_bytes(b"garbage" * 1000)
    await node.start()
    await embedded.agree([b"one"])
    await embedded.healed(node)
    assert (node.folder / "ledger/damaged.db").exists()


async def test_a_leader_with_a_failing_disk_steps_down_and_returns(embedded, monkeypatch):
    leader = await embedded.form(3)
    write = Store.write

    def fail(store, record):
        if store is leader.ledger._store:
            raise OSError("disk I/O error")
        write(store, record)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", fail)
        await embedded.write(b"one")
        await embedded.until(lambda: leader.machine.standing.disk_failed)
        assert "disk I/O error" in leader.machine.standing.problem
        await embedded.write(b"two")
        assert leader.machine.term is None
    await embedded.agree([b"one", b"two"])
    await embedded.until(lambda: not leader.machine.standing.disk_failed)


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.root
@pytest.mark.parametrize("when", ["from the start", "later"])
async def test_a_full_disk_acknowledges_nothing_until_there_is_space(small_disk, embedded, when):
    def fill():
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(5 << 20))

    if when == "later":
        node = await embedded.form(1)
        fill()
        node.append(bytes(100_000))
    else:
        fill()
        node = await embedded.add()
    await embedded.until(lambda: node.machine.standing.disk_failed)
    assert node.machine.term is None and node.machine.entries == []
    (small_disk / "filler").unlink()
    await embedded.write(b"after")
    assert node.machine.standing.problem is None


async def test_a_node_at_anothers_address_does_not_answer_for_it(embedded):
    leader = await embedded.form(3)
    first, second = (node for node in embedded.nodes if node is not leader)
    await second.stop()
    refused = asyncio.Event()
    serve = first.ledger.serve

    async def watch(node, channel):
        await serve(node, channel)
        refused.set()

    first.ledger.serve = watch
    identity = leader.ledger._replica.raft.log.voters
    leader.ledger.set_peers([msgspec.structs.replace(first.peer, id=second.name)])
    await refused.wait()
    await embedded.write(b"one")
    assert leader.ledger._replica.raft.log.voters == identity
    assert first.machine.imports == 1


async def test_an_error_in_the_machine_comes_out_of_run(embedded):
    node = await embedded.form(1)
    node.machine.commit = lambda index, entry: 1 / 0
    node.append(b"x")
    task, node.task = node.task, None
    node.listener.close()
    with pytest.raises(ZeroDivisionError):
        await task
