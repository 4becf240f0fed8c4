"""Test hosts in network namespaces, on a bridge that lies in a namespace of its own. Needs root."""

import secrets
import subprocess


def _ip(namespace, commands):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Network:
    subnet = "10.77.0"

    def __init__(self):
        self._switch = f"covey-{secrets.token_hex(4)}"
        self._namespaces = {}  # by host address
        self._filtered = set()
        subprocess.run(["ip", "netns", "add", self._switch], check=True)
        _ip(self._switch, ["link add name switch type bridge", "link set switch up"])

    def attach(self, host):
        """Make a host with that address. Gives the words that run a command on it."""
        number = host.rpartition(".")[2]
        namespace = f"{self._switch}-{number}"
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        self._namespaces[host] = namespace
        _ip(
            self._switch,
            [
                f"link add name port{number} type veth peer name eth0 netns {namespace}",
                f"link set port{number} master switch up",
            ],
        )
        _ip(namespace, [f"addr add {host}/24 brd + dev eth0", "link set eth0 up", "link set lo up"])
        return self.prefix(host)

    def prefix(self, host):
        # Unlike `ip netns exec`, this keeps /sys, and so the cgroups, as they are.
        return ["nsenter", f"--net=/run/netns/{self._namespaces[host]}"]

    def drop(self, host, sources=None, percent=100, table="faults"):
        """`host` loses that share of what `sources` (default: all other hosts) send it."""
        sources = sources or [other for other in self._namespaces if other != host]
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        self._filtered.add(host)
        self._nft(
            host,
            f"add table ip {table}\n"
            f"add chain ip {table} input {{ type filter hook input priority 0; }}\n"
            f"add rule ip {table} input ip saddr {{ {', '.join(sources)} }} {chance} drop\n",
        )

    def mend(self, host, table):
        """Undo only the drops of that table."""
        self._nft(host, f"delete table ip {table}\n")

    def partition(self, groups):
        for group in groups:
            for host in group:
                self.drop(host, [other for rest in groups if rest is not group for other in rest])

    def heal(self):
        while self._filtered:
            self._nft(self._filtered.pop(), "flush ruleset\n")

    def close(self):
        for namespace in [*self._namespaces.values(), self._switch]:
            subprocess.run(["ip", "netns", "delete", namespace], check=True)

    def _nft(self, host, script):
        subprocess.run([*self.prefix(host), "nft", "-f", "-"], input=script, text=True, check=True)
