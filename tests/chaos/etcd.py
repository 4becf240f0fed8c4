"""Members of an etcd cluster, each on a host of its own beside the test cluster's nodes."""

import subprocess

from tests.cluster import wait_until

_CLIENT_PORT, _PEER_PORT = 12379, 12380


class Member:
    def __init__(self, cluster, name):
        self.name = name
        self.host = cluster.new_host()
        self.process = None
        self._cluster = cluster
        self._prefix = cluster.network.attach(self.host)
        self.endpoint, self.peer_url = f"{self.host}:{_CLIENT_PORT}", f"http://{self.host}:{_PEER_PORT}"

    def start(self, members):
        root, url = self._cluster.root, f"http://{self.endpoint}"
        command = [
            *(*self._prefix, "etcd", f"--name={self.name}", f"--data-dir={root / self.name}"),
            *(f"--listen-client-urls={url}", f"--advertise-client-urls={url}"),
            *(f"--listen-peer-urls={self.peer_url}", f"--initial-advertise-peer-urls={self.peer_url}"),
            "--initial-cluster=" + ",".join(f"{member.name}={member.peer_url}" for member in members),
        ]
        with (root / f"{self.name}.log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self._cluster.environment)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def is_healthy(self):
        command = [*self._prefix, "etcdctl", f"--endpoints={self.endpoint}", "endpoint", "health"]
        return subprocess.run(command, capture_output=True).returncode == 0


def start(cluster, count=3):
    members = [Member(cluster, f"etcd{number + 1}") for number in range(count)]
    for member in members:
        member.start(members)
    wait_until(members[0].is_healthy, "etcd to elect a leader")
    return members


def url(members):
    return "etcd://" + ",".join(member.endpoint for member in members)
