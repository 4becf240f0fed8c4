"""What only the etcd engine has to cope with, on real etcd members."""

import asyncio
import contextlib
import datetime
import ipaddress
import random
import shutil
import signal
import ssl

import msgspec
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from covey.coordinator.ledger.etcd import gateway, leadership
from covey.coordinator.ledger.etcd.gateway import EtcdError, Gateway
from covey.protocol.errors import UnavailableError
from covey.protocol.launch import EtcdSettings

from .etcd import Etcd
from .rig import Rig

pytestmark = pytest.mark.peer
QUICK = ["--heartbeat-interval=30", "--election-timeout=300"]


@pytest.fixture(autouse=True)
def brief_patience(monkeypatch):
    monkeypatch.setattr(gateway, "PATIENCE_S", 0.3)


@contextlib.asynccontextmanager
async def cluster(tmp_path, members=1, options=(), tls=None):
    with Etcd(tmp_path, members, [*QUICK, *options], tls) as etcd:
        rig = Rig(tmp_path, etcd.settings)
        try:
            yield etcd, rig
        finally:
            await rig.close()


@pytest.fixture
async def plain(tmp_path):
    async with cluster(tmp_path) as both:
        yield both


async def test_one_restarted_voter_brings_everything_back(plain):
    _, rig = plain
    leader = await rig.form(3)
    await rig.write(b"one", b"two")
    await rig.close()
    node = next(node for node in rig.nodes if node is not leader)
    node.wipe()
    await node.start()
    await rig.write(b"three")
    assert node.machine.entries == [b"one", b"two", b"three"]


async def test_writes_go_on_while_members_are_killed_and_frozen(tmp_path):
    async with cluster(tmp_path, 3) as (etcd, rig):
        await rig.form(3)
        etcd.kill(0)
        await rig.write(b"one")
        await asyncio.to_thread(etcd.start, 0)
        etcd.processes[1].send_signal(signal.SIGSTOP)
        await rig.write(b"two")
        await rig.agree([b"one", b"two"])


async def test_a_write_whose_answer_was_lost_commits_once(plain, monkeypatch):
    _, rig = plain
    node = await rig.form(1)
    term, attempt = node.machine.term, Gateway._attempt

    async def twice(self, endpoint, path, body, decoder):
        await attempt(self, endpoint, path, body, decoder)
        return await attempt(self, endpoint, path, body, decoder)

    monkeypatch.setattr(Gateway, "_attempt", twice)
    await rig.write(b"one", b"two")
    assert node.machine.entries == [b"one", b"two"] and node.machine.term == term


async def test_a_leader_without_its_lease_commits_nothing(plain):
    etcd, rig = plain
    node = await rig.form(1)
    term = node.machine.term
    etcd.call("lease/revoke", ID=str(node.ledger._lease))
    node.append(b"too late")
    await rig.until(lambda: node.machine.term not in (None, term))
    assert node.machine.entries == []


async def test_an_outage_is_named_and_passes(plain):
    etcd, rig = plain
    await rig.form(1)
    await rig.write(b"one")
    etcd.kill()
    await rig.problem(f"out of reach or has no majority (127.0.0.1:{etcd.ports[0]}")
    await asyncio.to_thread(etcd.start)
    await rig.write(b"two")
    await rig.agree([b"one", b"two"])
    assert rig.nodes[0].machine.standing.problem is None


async def test_a_full_etcd_is_named_and_passes(tmp_path):
    async with cluster(tmp_path, options=["--quota-backend-bytes=1000000"]) as (etcd, rig):
        node = await rig.form(1)
        await rig.write(b"one")
        node.append(bytes(20 << 20))
        await rig.problem("etcd is full")
        etcd.kill()
        etcd.options.pop()
        await asyncio.to_thread(etcd.start)
        for alarm in etcd.call("maintenance/alarm", action="GET")["alarms"]:
            etcd.call("maintenance/alarm", action="DEACTIVATE", **alarm)
        await rig.write(b"two")
        assert node.machine.entries == [b"one", b"two"]


async def test_an_emptied_etcd_needs_a_recovery(plain):
    etcd, rig = plain
    founder = await rig.form(3)
    await rig.write(b"one")
    etcd.call("kv/deleterange", key=b"\0", range_end=b"\0")
    await rig.problem("it was emptied")
    await founder.stop()
    await founder.start()  # told to found again, and with an empty machine
    await rig.problem("it was emptied")
    assert etcd.everything() == {}

    await founder.stop()
    founder.machine.saved = [(2, b"one")]
    await rig.recover(founder)
    await founder.start()
    await rig.write(b"two")
    await rig.agree([b"one", b"two"])


async def test_a_rewound_etcd_is_noticed_even_after_a_node_that_never_knew_has_led(plain):
    etcd, rig = plain
    witness = await rig.form(3)
    unaware, third = (node for node in rig.nodes if node is not witness)
    await rig.write(b"one")
    await unaware.stop()
    await third.stop()
    etcd.kill()
    backup = shutil.copytree(etcd.data(), etcd.folder / "backup", ignore=shutil.ignore_patterns("*.tmp"))
    await asyncio.to_thread(etcd.start)
    await rig.write(b"two")
    witness.save()
    await witness.stop()
    etcd.kill()
    shutil.rmtree(etcd.data())
    backup.rename(etcd.data())
    await asyncio.to_thread(etcd.start)

    await unaware.start()
    await rig.write(b"a", b"b", b"c")
    await witness.start()
    await rig.until(lambda: unaware.machine.term is None)
    await rig.problem("gone back to an earlier state")

    await witness.stop()
    await rig.recover(witness)
    await witness.start()
    await rig.agree([b"one", b"two"])


async def test_another_cluster_of_the_same_name_is_refused(plain, tmp_path):
    etcd, rig = plain
    await rig.form(1)
    other = Rig(tmp_path / "other", etcd.settings)
    other.cluster = rig.cluster
    node = await other.add()
    await other.problem("another cluster's ledger")
    await other.close()
    with pytest.raises(UnavailableError, match="another cluster's ledger"):
        await other.recover(node)
    await rig.write(b"undisturbed")


async def test_values_are_sealed_and_cannot_be_moved(plain):
    etcd, rig = plain
    node = await rig.form(1)
    await rig.write(b"first secret", b"second secret")
    await node.stop()
    stored = etcd.everything()
    assert not any(b"secret" in value or b"cluster_id" in value for value in stored.values())
    *_, first, second = sorted(key for key in stored if b"/log/" in key)
    etcd.call("kv/put", key=first, value=stored[second])
    await node.start()
    await rig.problem("is damaged")
    assert node.machine.entries == []


@pytest.mark.parametrize("shared", [False, True])
async def test_old_entries_go_and_a_newcomer_starts_from_the_snapshot(plain, monkeypatch, shared):
    etcd, rig = plain
    monkeypatch.setattr(leadership, "SNAPSHOT_AFTER_BYTES", 50_000)
    if shared:
        etcd.call("kv/put", key=b"/theirs", value=b"1")
    node = await rig.form(1)
    for number in range(100):
        await rig.write(bytes([number]) * 20_000)  # they compress, so snapshots stay small
        node.save()
    await rig.until(lambda: node.save() or sum(map(len, etcd.everything().values())) < 1_000_000)
    history = etcd.call("kv/range", key=b"x", revision=2)
    assert ("compacted" in history.get("message", "")) == (not shared)

    await rig.write(random.Random(0).randbytes(3 << 20))
    await rig.until(lambda: node.save() or sum(b"/snapshot/" in key for key in etcd.everything()) == 5)
    newcomer = await rig.add()
    await rig.agree(node.machine.entries)
    assert newcomer.machine.imports == 1


async def test_a_cluster_moves_to_etcd_and_back(plain):
    etcd, rig = plain
    rig.etcd, entries = None, []
    await rig.form(3)
    for engine in (etcd.settings, None):
        entries.append(b"%d" % len(entries))
        await rig.write(entries[-1])
        await rig.agree(entries)
        for node in rig.nodes:
            node.save()
        await rig.close()
        rig.etcd = engine
        term = await rig.recover(rig.nodes[1])
        for node in rig.nodes:
            await node.start()
        await rig.until(lambda: all(node.machine.standing.term > term for node in rig.nodes))  # noqa: B023
        await rig.voters(*rig.nodes)
    await rig.write(b"last")
    await rig.agree([*entries, b"last"])


def certificate(folder):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    years = (datetime.datetime(2020, 1, 1), datetime.datetime(2099, 1, 1))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), False)
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / "key.pem").write_bytes(private)
    return str(folder / "cert.pem"), str(folder / "key.pem")


async def test_tls_with_a_client_certificate(tmp_path):
    cert, key = certificate(tmp_path)
    context = ssl.create_default_context(cafile=cert)
    context.load_cert_chain(cert, key)
    options = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}", "--client-cert-auth"]
    async with cluster(tmp_path, options=options, tls=context) as (etcd, rig):
        endpoints = etcd.settings.endpoints
        rig.etcd = EtcdSettings(endpoints, True, cert, cert, key)
        await rig.form(1)
        await rig.write(b"one")
        for settings, words in [
            (EtcdSettings(endpoints, True, None, cert, key), "certificate verify failed"),
            (EtcdSettings(endpoints, True, cert), "--etcd-cert"),
            (EtcdSettings(endpoints, True, cert, cert, cert), "cannot load --etcd-cert"),
            (EtcdSettings(endpoints, True, str(tmp_path / "missing")), "cannot load --etcd-ca"),
            (EtcdSettings(endpoints), "etcds://"),
        ]:
            with pytest.raises(EtcdError, match=words):
                await Gateway(settings).call("/v3/kv/range", {"key": b"x"}, msgspec.json.Decoder())
