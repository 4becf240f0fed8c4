"""Hosts in network namespaces, which find each other with no --join."""

import subprocess

import pytest

from tests.network import Network

from .hosts import until
from .process import Process

pytestmark = pytest.mark.root


class Lan:
    def __init__(self):
        self.network = Network()
        self.processes = []

    def start(self, number, wildcard=True, **options):
        address = f"{self.network.subnet}.{number}"
        prefix = self.network.attach(address)
        self.processes.append(Process(f"n{number}", "" if wildcard else address, prefix, **options))
        return self.processes[-1]

    async def found(self):
        hosts = [self.start(number, wildcard=number != 3, expect=3) for number in (1, 2, 3)]
        await until(lambda: all(host.view["cluster_id"] and len(host.alive()) == 3 for host in hosts))
        return hosts


@pytest.fixture
def lan():
    made = Lan()
    yield made
    for process in made.processes:
        process.kill()
    made.network.close()


async def test_a_cluster_forms_by_broadcast_and_follows_a_changed_address(lan):
    hosts = await lan.found()
    subnet = lan.network.subnet
    assert len({host.view["cluster_id"] for host in hosts}) == 1
    assert hosts[2].view["addresses"] == {f"n{number}": f"{subnet}.{number}" for number in (1, 2, 3)}
    script = f"addr flush dev eth0\naddr add {subnet}.99/24 dev eth0\n"
    subprocess.run(
        [*lan.network.prefix(f"{subnet}.1"), "ip", "-batch", "-"], input=script, text=True, check=True
    )
    await until(lambda: all(host.view["addresses"]["n1"] == f"{subnet}.99" for host in hosts))
    await until(lambda: all(len(host.alive()) == 3 for host in hosts))


async def test_strangers_learn_why_they_are_out_and_a_neighbouring_cluster_is_no_problem(lan):
    hosts = await lan.found()
    neighbour = lan.start(4, cluster="other", key="theirs", expect=1)
    await until(lambda: neighbour.view["cluster_id"])
    stranger = lan.start(5, key="wrong")
    for host in stranger, *hosts:
        await host.says("cluster keys differ")
    await stranger.says("this node is refused")
    assert [len(host.view["problems"]) for host in hosts] == [1, 1, 1]
    assert neighbour.view["problems"] == []
