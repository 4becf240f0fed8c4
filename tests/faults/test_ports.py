"""Junk on every port of a node that the test has started."""

import contextlib
import random
import socket
import ssl

import msgspec
import psutil
import pytest

from covey.agent import keyfile
from covey.protocol import limits, sockets
from covey.protocol.cluster import Greeting
from covey.protocol.framing import frame
from covey.protocol.link import Link
from covey.protocol.local import Status
from tests.cluster import PORT, wait_until
from tests.faults.tools import api

_KINDS = ("agent", "keeper", "coordinator")
_IDLE_CONNECTIONS = 200  # on each port, and more than any of them lets into a handshake
_ROUNDS = 2
_GROWTH_BYTES = 12 << 20  # a round sends several times as much
_ODD_BODIES = (b"", b"\xc1", b"\x91" * 50_000, b"\xdd\xff\xff\xff\xff", b"\x81\xa2op\xa1\xff")


class Noise:
    def __init__(self, node, source, datagram):
        self._node, self._source, self._datagram = node, source, datagram
        self._random = random.Random(1)
        self._tls = Link(keyfile.read(node.cluster.key_file))._client
        self._greeting = _framed(Greeting("uplink", node.status()["cluster_id"], "0123456789abcdef"))

    def spoil(self, real):
        """Replayed, cut short, flipped, overlong and random."""
        places = [self._random.randrange(len(real)) for _ in range(12)]
        return [
            *[real] * 5,
            *(real[:at] for at in places),
            *(real[:at] + bytes([real[at] ^ 1]) + real[at + 1 :] for at in places),
            real + bytes(50_000),
            *(self._random.randbytes(self._random.randrange(1, 1500)) for _ in places),
        ]

    def connect(self, port):
        if port is None:
            return sockets.connect(self._node.dir / sockets.LOCAL_SOCKET)
        return socket.create_connection((self._node.host, port), 60, (self._source.getsockname()[0], 0))

    def send(self, port, data, keyed=False):
        """Until the node hangs up. Gives the bytes that went over the wire."""
        with self.connect(port) as connection:
            connection.settimeout(60)
            sent = self._encrypt(connection, data) if keyed else b""
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"" if keyed else data)
                with contextlib.suppress(OSError):  # it has hung up already
                    connection.shutdown(socket.SHUT_WR)
                while connection.recv(1 << 16):
                    pass
        return sent

    def _encrypt(self, connection, data):
        incoming, outgoing, sent = ssl.MemoryBIO(), ssl.MemoryBIO(), b""
        session = self._tls.wrap_bio(incoming, outgoing)
        while True:
            try:
                session.do_handshake()
                break
            except ssl.SSLWantReadError:
                connection.sendall(part := outgoing.read())
                sent += part
                assert incoming.write(connection.recv(1 << 16)), "the node refused its own key"
        session.write(data)
        with contextlib.suppress(ConnectionError):
            connection.sendall(part := outgoing.read())
        return sent + part

    def make(self):
        for _ in range(20):
            for data in self.spoil(self._datagram):
                self._source.sendto(data, (self._node.host, PORT))
            self._node.status()  # so that few are dropped unread
        oversized = (limits.MESSAGE_BYTES + 1).to_bytes(4) + b"\1" + bytes(16 << 20)
        frames = [oversized, *map(frame, _ODD_BODIES)]
        for port in PORT, PORT + 1:
            for data in *self.spoil(self.send(port, self._greeting, keyed=True)), oversized:
                self.send(port, data)
            for data in (
                *self.spoil(self._greeting)[::3],
                *frames,
                *(self._greeting + each for each in frames),
            ):
                self.send(port, data, keyed=True)
        for data in *self.spoil(b"GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n"), oversized:
            self.send(PORT + 2, data)
        for data in *self.spoil(_framed(Status())), *frames:
            self.send(None, data)


def _framed(message):
    return frame(msgspec.msgpack.encode(message))


def _sockets(processes):
    return sum(len(process.net_connections("all")) for process in processes)


@pytest.mark.slow
def test_junk_and_idle_connections_do_no_harm(cluster, gate):
    with socket.socket(type=socket.SOCK_DGRAM) as source:
        [node] = cluster.start(1)
        source.bind((cluster.new_host(), PORT))
        source.settimeout(60)
        peer = cluster.add(options=["--join", f"{source.getsockname()[0]}:{PORT}"])
        noise = Noise(node, source, source.recv(2000))
        processes = [psutil.Process(node.pid(kind)) for kind in _KINDS]
        with api(peer) as client:
            job = gate.start(client, "bystander", node=node.name, lost_after=10, rerun_lost=1)
            log, term = node.log(), node.status()["term"]
            usual = _sockets(processes)
            with contextlib.ExitStack() as idle:
                for port in [None, PORT, PORT + 1, PORT + 2] * _IDLE_CONNECTIONS:
                    idle.enter_context(noise.connect(port))
                noise.make()
                served = client.submit(["echo", "served"], node=node.name, cpus=0.05)
                assert served.wait(60).succeeded and served.output() == b"served\n"
            warm = [process.memory_info().rss for process in processes]
            for _ in range(_ROUNDS):
                noise.make()
            wait_until(lambda: _sockets(processes) < usual + 10, "the connections to be closed")
            for process, before in zip(processes, warm, strict=True):
                assert process.memory_info().rss - before < _GROWTH_BYTES
            assert [node.pid(kind) for kind in _KINDS] == [process.pid for process in processes]
            assert len(node.log().removeprefix(log).splitlines()) < 10
            assert node.status()["term"] == term
            assert [name for name, row in node.members().items() if row["id"]] == ["node1", "node2"]
            gate.open()
            assert (job.wait(60).state, job.task().attempt) == ("succeeded", 1)
