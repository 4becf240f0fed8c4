"""Gossip over real sockets on loopback."""

import asyncio
import logging
import random
import socket

import msgspec
import pytest
import uvloop

from covey.agent.gossip import admission, network
from covey.protocol.errors import UsageError

from .hosts import PORT, Host, Hosts, until


async def test_nodes_found_one_cluster_and_learn_its_leader(hosts):
    await hosts.found(3)
    assert len({host.remembered.cluster_id for host in hosts}) == 1
    assert len({host.gossip.cloud_hash for host in hosts}) == 1
    hosts[1].gossip.set_leader(3, hosts[1].id)
    await until(lambda: all(host.gossip.leader.node == hosts[1].id for host in hosts))

    before = hosts[0].gossip.heartbeat(hosts[2].id)["counter"] or 0
    while (hosts[0].gossip.heartbeat(hosts[2].id)["counter"] or 0) <= before:
        await hosts[0].gossip.refresh(hosts[2].id)
    assert hosts[0].gossip.heartbeat(hosts[2].id)["cpus_present"] == 4
    assert hosts[0].gossip.heartbeat("unknown").keys() == hosts[0].gossip.heartbeat(hosts[0].id).keys()


async def test_the_duty_to_found_outlives_a_crash(hosts):
    await hosts.found(2)
    (founder,) = [host for host in hosts if host.gossip.must_found]
    await founder.kill()
    again = await hosts.add(5, founder.settings.name, id=founder.id, remembered=founder.remembered, expect=2)
    assert again.gossip.must_found
    await again.gossip.founded()
    assert not Host("later", "127.0.0.1", remembered=again.remembered).gossip.must_found


async def test_a_candidate_whose_disk_is_full_promises_nothing(hosts):
    first, second = await hosts.add(1, expect=2), await hosts.add(2, expect=2)
    second.disk_full = True
    await until(lambda: second.says("cannot store") and second.gossip._node.remembered.promised[0])
    assert first.gossip.cluster_id is second.gossip.cluster_id is None
    second.disk_full = False
    await until(lambda: first.gossip.cluster_id and second.gossip.cluster_id and not second.gossip.problems())


def test_a_death_and_a_leave_are_told_apart_on_uvloop():
    async def scenario():
        first, second, third = await Hosts().found(3)
        await second.gossip.leave()
        await second.kill()
        await third.kill()
        await until(lambda: first.states() == {"n1": "alive", "n2": "left", "n3": "dead"})
        assert {member.name: member.state for member in first.history} == first.states()
        await first.kill()

    uvloop.run(scenario())


@pytest.mark.parametrize(
    ("options", "reason", "words"),
    [
        ({"key": b"another"}, "key", "cluster keys differ"),
        ({"cluster": "lab"}, "cluster", "cluster names differ"),
    ],
)
async def test_a_stranger_is_diagnosed_from_either_side(hosts, options, reason, words):
    members = await hosts.found(2)
    stranger = await hosts.add(3, **options)
    await until(lambda: all(host.says(words) for host in hosts))
    assert words in stranger.gossip.refusal
    assert not stranger.says("no cluster has answered")
    assert members[0].gossip.refused[reason] and stranger.gossip.refused[reason]
    assert sorted(members[1].states().values()) == ["alive", "alive", "refused"]
    assert stranger.gossip.cluster_id is members[0].gossip.refusal is None

    await stranger.kill()
    await hosts.add(3)
    await until(lambda: not any(host.gossip.problems() for host in members))


async def test_a_stream_reaches_only_the_node_that_it_is_meant_for(hosts):
    first, second = await hosts.found(2)
    channel = await first.gossip.dial(second.id, "stream")
    channel.write(b"hello")
    assert await channel.read() == b"hello"
    channel.close()
    await second.kill()
    await hosts.add(2, "successor")
    channel = await first.gossip.dial(second.id, "stream")
    assert await channel.read() == b""
    channel.close()
    with pytest.raises(OSError, match="not a member"):
        await first.gossip.dial("unknown", "stream")


async def test_a_join_name_is_looked_up_again(hosts, monkeypatch):
    names, asked = {}, []

    async def look_up(host, port, **_):
        asked.append(host)
        if host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return [(socket.AF_INET, 0, 0, "", (names[host], port))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    joiner = await hosts.add(2, join=(("seed.test", PORT),))
    await until(lambda: asked and joiner.says("no cluster has answered at seed.test:7700"))
    with pytest.raises(UsageError, match="--advertise"):
        await hosts.add(3, advertise="seed.test")
    names["seed.test"] = (await hosts.add(1, expect=1, join=())).address[0]
    await until(lambda: joiner.gossip.cluster_id)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
async def test_ipv6(hosts):
    with socket.socket(socket.AF_INET6) as one, socket.socket(socket.AF_INET6) as other:
        try:
            one.bind(("::1", 0))
        except OSError:
            pytest.skip("needs ::1")
        other.bind(("::1", 0))
        ports = [one.getsockname()[1], other.getsockname()[1]]
    for port in ports:
        hosts.append(await Host(f"n{port}", "::1", port=port, join=(("::1", ports[0]),), expect=2).start())
    await until(lambda: all(host.gossip.cluster_id for host in hosts))
    assert {member.address for member in hosts[0].gossip.members()} == {f"[::1]:{port}" for port in ports}


async def test_a_port_in_use_is_an_error(hosts):
    await hosts.add(1)
    with pytest.raises(OSError, match="in use"):
        await hosts.add(1)


def test_loopback_never_broadcasts():
    assert network.broadcast_hosts("127.0.0.1") == []


async def overhear(sender, receiver, count):
    """Copies of what one node sends to another."""
    sockets, copies = sender.gossip._datagrams, []
    send = sockets.send
    sockets.send = lambda data, to: (send(data, to), to == receiver.address and copies.append(data))
    await until(lambda: len(copies) >= count)
    sockets.send = send
    return copies


async def inject(datagrams, host):
    """From a new port each, and slowly enough that the kernel drops none."""
    before = sum(host.gossip.refused.values())
    for number, data in enumerate(datagrams, 1):
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as source:
            source.sendto(data, host.address)
        if number % 20 == 0 or number == len(datagrams):
            await until(lambda: sum(host.gossip.refused.values()) >= before + number)  # noqa: B023


async def test_replays_are_refused_also_after_a_restart(hosts):
    first, second = await hosts.found(2)
    copies = [
        data
        for data in await overhear(second, first, 6)
        if first.gossip._envelope.unpack(data)[0].to  # an announcement is for anybody, and has no effect
    ]
    await inject(copies, first)
    assert first.gossip.refused["replay"] >= len(copies) > 0

    await first.kill()
    again = await hosts.add(1, id=first.id, remembered=first.remembered)
    await until(lambda: again.gossip.common_knowledge and len(again.states()) == 2)
    await inject(copies, again)
    assert again.gossip.refused["replay"] >= len(copies)


async def test_junk_harms_nothing(hosts, caplog):
    caplog.set_level(logging.INFO)
    first, second = await hosts.found(2)
    real, rng = (await overhear(second, first, 1))[0], random.Random(1)
    junk = [rng.randbytes(rng.randrange(1, 1400)) for _ in range(200)]
    junk += [real[:length] for length in range(1, len(real), 3)]
    junk += [real[:at] + bytes([real[at] ^ 1]) + real[at + 1 :] for at in range(0, len(real), 2)]
    junk += [real + bytes(60_000)]
    for plain in b"\xc1", b"\x91" * 1100, b"\x81\x90\x00", b"\xdd\xff\xff\xff\xff", b"\xa1\xff":
        junk.append(real[:14] + first.gossip._envelope._sealer.seal(plain, real[:14]))
    await inject(junk, first)

    for length in 0, 5, 5000:
        _, writer = await asyncio.open_connection(*first.address)
        writer.write(rng.randbytes(length))
        writer.close()
    for message in {"purpose": "mischief"}, {"purpose": "gossip"}, "x" * 100_000:
        channel = await second.gossip.link.connect(*first.address)
        channel.send(message)
        channel.send([1, 2, 3])
        with pytest.raises(OSError):
            await channel.receive(msgspec.msgpack.Decoder())
        channel.abort()

    assert first.gossip.refused["malformed"] > 200 and first.gossip.refused["key"] > 0
    assert first.states()["n2"] != "dead" and first.gossip.refusal is None
    assert len(first.gossip.members()) <= 2 + admission.OUTSIDERS_MAX
    assert len(first.gossip.problems()) < 10
    assert not caplog.records
