"""What both engines promise."""

import asyncio
import random
import time

from covey.coordinator.ledger.engines import recover, unapplied
from covey.coordinator.ledger.records import epoch_of


async def test_a_founder_leads_alone_and_resumes_after_its_checkpoint(rig):
    node = await rig.form(1)
    await rig.write(b"one", b"")
    node.save()
    await rig.write(b"three")
    term, before = node.machine.term, node.machine.applied
    assert node.machine.syncs

    await node.stop()
    await node.start()
    await rig.leader()
    assert node.machine.applied == before
    assert node.machine.entries == [b"one", b"", b"three"]
    assert node.machine.term > term


async def test_a_burst_commits_in_order_everywhere(rig):
    leader = await rig.form(3)
    entries = [b"%d" % number for number in range(3000)]
    for entry in entries:
        leader.append(entry)
    await rig.agree(entries)
    assert len({tuple(node.machine.applied) for node in rig.nodes}) == 1


async def test_a_large_entry_arrives_whole(rig):
    await rig.form(3)
    entries = [b"before", random.Random(0).randbytes(6 << 20), b"after"]
    await rig.write(*entries)
    await rig.agree(entries)


async def test_a_new_leader_has_everything_and_the_old_one_follows_from_a_new_address(rig):
    await rig.form(3)
    await rig.write(b"one")
    old = await rig.leader()
    term = old.machine.term
    await old.stop()
    new = await rig.leader()
    assert new.machine.term > term
    assert new.machine.entries == [b"one"]
    await rig.write(b"two")
    await old.start()
    await rig.agree([b"one", b"two"])


async def test_everything_returns_after_a_power_cut(rig):
    await rig.form(3)
    await rig.write(b"one", b"two")
    await rig.close()
    for node in reversed(rig.nodes):
        await node.start()
    await rig.write(b"three")
    await rig.agree([b"one", b"two", b"three"])


async def test_a_cluster_outlives_its_founders(rig, impatient):
    await rig.form(3)
    entries = []
    for founder in list(rig.nodes):
        entries.append(founder.name.encode())
        await rig.write(entries[-1])
        (await rig.leader()).save()
        await founder.stop()
        await rig.add()
        await rig.voters(*rig.running)
    await rig.agree(entries)


async def test_a_dead_voter_keeps_its_seat_until_it_is_retired(rig, impatient):
    leader = await rig.form(3)
    gone = next(node for node in rig.nodes if node is not leader)
    await gone.stop()
    await rig.until(lambda: "no other node can take over" in (leader.machine.standing.problem or ""))
    assert gone.name in leader.machine.standing.voters
    leader.ledger.retire(gone.name)
    await rig.voters(*rig.running)


async def test_a_voter_with_a_wiped_disk_heals_and_counts_again(rig):
    leader = await rig.form(3)
    await rig.write(b"one")
    wiped = next(node for node in rig.nodes if node is not leader)
    await wiped.stop()
    wiped.wipe()
    await wiped.start()
    await rig.agree([b"one"])
    await rig.healed(wiped)
    await (await rig.leader()).stop()
    await rig.write(b"two")
    await rig.agree([b"one", b"two"])


async def test_a_node_that_is_not_told_to_found_waits(rig):
    node = await rig.form(1)
    await node.stop()
    node.wipe()
    rig.forget_cluster()
    await node.start()
    await rig.until(lambda: "coveyd recover" in (node.machine.standing.problem or ""))
    assert node.machine.term is None


async def test_recovery_outranks_the_old_voters(rig, tmp_path):
    await rig.form(3)
    await rig.write(b"saved")
    await rig.agree([b"saved"])
    survivor, *others = rig.nodes
    survivor.save()
    await rig.write(b"in the log")
    await rig.agree([b"saved", b"in the log"])
    await survivor.stop()
    await rig.write(b"given up")
    old_term = (await rig.leader()).machine.term
    for node in others:
        node.save()
    await rig.close()

    machine = survivor.machine
    tail = await asyncio.to_thread(unapplied, survivor.launch, machine.checkpoint)
    assert tail[0][1] == b"in the log"
    machine.saved.append(tail[0])
    await machine.export_snapshot(state := tmp_path / "state")
    term = await asyncio.to_thread(recover, survivor.launch, machine.checkpoint, state, time.time())
    assert epoch_of(old_term) < epoch_of(term) and term < 2**63

    await survivor.start()
    await rig.write(b"new")
    for node in others:
        await node.start()
    await rig.voters(*rig.nodes)
    await rig.agree([b"saved", b"in the log", b"new"])
    assert all(epoch_of(node.machine.standing.term) == epoch_of(term) for node in rig.nodes)
