"""Real etcd members on loopback, for any test that needs them."""

import base64
import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import time

import pytest

from covey.protocol.launch import EtcdSettings


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Etcd:
    """`with Etcd(folder, 3) as etcd:`. With `tls`, a client's context, the options must name the files."""

    def __init__(self, folder, members=1, options=(), tls=None):
        if not shutil.which("etcd"):
            pytest.skip("etcd is not installed")
        self.folder = folder
        self.options = list(options)
        self.tls = tls
        ports = _free_ports(2 * members)
        self.ports, self._peer_ports = ports[:members], ports[members:]
        self.processes = [None] * members
        self.settings = EtcdSettings(tuple(f"127.0.0.1:{port}" for port in self.ports), tls is not None)
        self.url = ("etcds://" if tls else "etcd://") + ",".join(self.settings.endpoints)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def data(self, member=0):
        return self.folder / f"etcd{member}"

    def start(self, *members):
        peers = [f"http://127.0.0.1:{port}" for port in self._peer_ports]
        members = members or range(len(peers))
        for member in members:
            url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.ports[member]}"
            command = ["etcd", f"--name=m{member}", f"--data-dir={self.data(member)}"]
            command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
            command += [
                f"--listen-peer-urls={peers[member]}",
                f"--initial-advertise-peer-urls={peers[member]}",
            ]
            command += ["--initial-cluster=" + ",".join(f"m{n}={peer}" for n, peer in enumerate(peers))]
            with (self.folder / f"etcd{member}.log").open("ab") as log:
                self.processes[member] = subprocess.Popen(command + self.options, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        for member in members:
            while not self._answers(member):
                assert time.monotonic() < deadline and self.processes[member].poll() is None, "no etcd"
                time.sleep(0.02)

    def kill(self, *members):
        for member in members or range(len(self.processes)):
            if process := self.processes[member]:
                process.kill()
                process.wait()

    def call(self, path, member=0, **request):
        kind = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        extra = {"context": self.tls} if self.tls else {}
        with contextlib.closing(kind("127.0.0.1", self.ports[member], timeout=20, **extra)) as connection:
            body = json.dumps(request, default=lambda data: base64.b64encode(data).decode())
            connection.request("POST", f"/v3/{path}", body)
            return json.load(connection.getresponse())

    def everything(self):
        pairs = self.call("kv/range", key=b"\0", range_end=b"\0").get("kvs", ())
        return {base64.b64decode(pair["key"]): base64.b64decode(pair["value"]) for pair in pairs}

    def _answers(self, member):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return "header" in self.call("kv/range", member, key=b"x")
        return False
