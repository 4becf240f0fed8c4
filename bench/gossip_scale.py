"""Simulated gossip at growing sizes: `python -m bench.gossip_scale [SIZE...]`, from the repository root.

The shipped state machines run on a fake network with 1 ms of delay, so the times are simulated and do not
depend on this machine. Each cluster starts out formed, since forming it by exchange takes N squared of work
in one process. 2,000 nodes need about 1 GiB.
"""

import copy
import gc
import statistics
import sys
from collections.abc import Callable

from covey.agent.gossip.messages import Hint
from covey.agent.gossip.settings import Remembered
from tests.sim.gossip_world import Host, World

SIZES = (20, 60, 200, 600, 2000)
TRIALS = 3
COLUMNS = ("hint ms", "join known ms", "join agreed ms", "killed s", "frozen s", "idle datagrams/s")


def formed(world: World, size: int) -> list[Host]:
    hosts = [world.add(disk=Remembered("c" * 32), join=(("nowhere", 1),)).start() for _ in range(size)]
    full = hosts[0].node.table
    for host in hosts[1:]:
        full.put(host.node.table.me, 0.0)
    full.changed.clear()
    for host in hosts:
        table = host.node.table
        vars(table).update({name: copy.copy(value) for name, value in vars(full).items() if name != "me"})
        host.node.identity.settled = True
        host.pause(world.rng.random() / 2)  # so that they do not probe in step
    world.run(0.5)
    world.run_until(lambda: all(host.node.agreement.common for host in hosts), 60, step=0.1)
    return hosts


def trial(world: World, hosts: list[Host], term: int) -> list[float]:
    def until_all(condition: Callable[[Host], bool], step: float = 0.01) -> float:
        return world.run_until(lambda: all(map(condition, hosts)), 60, step)

    def death(powered: bool) -> float:
        victim = hosts.pop(world.rng.randrange(len(hosts)))
        victim.kill(powered)
        seconds = until_all(lambda host: host.state_of(victim) == "dead")
        until_all(lambda host: host.node.agreement.common)
        world.run(world.rng.random() / 2)
        return seconds

    sent = sum(host.sent for host in hosts)
    world.run(1)
    idle = (sum(host.sent for host in hosts) - sent) / len(hosts)

    leader = world.rng.choice(hosts)
    leader.node.set_leader(Hint(term, leader.id))
    leader.wake()
    hint = until_all(lambda host: host.node.leader.term == term, step=0.0005)

    newcomer = world.add(join=(world.rng.choice(hosts).address,)).start()
    hosts.append(newcomer)
    known = until_all(lambda host: host.state_of(newcomer) == "alive", step=0.001)
    agreed = known + until_all(lambda host: host.node.agreement.common and not host.node.table.alone)
    return [1000 * hint, 1000 * known, 1000 * agreed, death(powered=True), death(powered=False), idle]


def main() -> None:
    gc.disable()  # it would walk millions of table entries again and again
    print(f"Median of {TRIALS} trials, until the last node knows")
    print("nodes", *(f"{column:>16}" for column in COLUMNS))
    for size in [int(word) for word in sys.argv[1:]] or SIZES:
        world = World(seed=size)
        hosts = formed(world, size)
        trials = [trial(world, hosts, term) for term in range(1, TRIALS + 1)]
        if {node for _, _, node in world.deaths} & {host.id for host in hosts}:
            raise SystemExit("a live node was called dead")
        medians = map(statistics.median, zip(*trials, strict=True))
        print(f"{size:5}", *(f"{value:16.2f}" for value in medians), flush=True)
        del world, hosts
        gc.collect()


if __name__ == "__main__":
    main()
