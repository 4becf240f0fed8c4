"""One machine: its three processes, its clocks, and what its disk keeps."""

from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology

from ..world import Process
from .agent import Agent
from .coordinator import Folder
from .gossip import GossipHost
from .keeper import Journal, Keeper

EPOCH = 1.8e9
DIGEST = "a" * 64


class Daemon(Process):
    """A process whose connections close when it dies."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self.ends = {}

    def soon(self, action):
        if self.paused:
            self.after(0, action)
        else:
            action()

    def hang_up(self, noticed):
        for end in list(self.ends):
            end.close(noticed)


def make_offer(random):
    cpus = tuple(range(random.choice((1, 2, 2, 4))))
    return Offer(
        Topology((tuple((cpu,) for cpu in cpus),), ((0, cpus),)),
        cpus,
        memory=4 << 30,
        cpu_level="haswell",
        gpus=("gpu0",) * random.randint(0, 1),
        labels=(("rack", random.choice("ab")),),
        resources=(("licence", 1),),
    )


class Host:
    def __init__(self, cluster, name, offer, expect):
        self.cluster, self.world = cluster, cluster.world
        self.id = f"{self.world.random.getrandbits(128):032x}"
        self.name, self.expect = name, expect
        self.info = NodeInfo(self.id, name, "worker", DIGEST, offer)
        self.powered = False
        self.booted = 0.0
        self.clock_error = 0.0
        self.agent_process, self.keeper_process, self.coordinator_process = (
            Daemon(self.world, self.id) for _ in range(3)
        )
        self.agent = self.keeper = self.coordinator = None
        self.gossip = GossipHost(self)
        self.view = None
        self.folder = Folder(self)
        self.journal = Journal(self)
        self.runners = {}  # they and their tasks outlive a keeper
        self.scrapped = False

    def __repr__(self):
        return self.name

    @property
    def wall(self):
        return EPOCH + self.world.now + self.clock_error

    @property
    def uptime(self):
        return self.world.now - self.booted

    @property
    def processes(self):
        return self.agent_process, self.keeper_process, self.coordinator_process

    def power_on(self):
        if not self.powered and not self.scrapped:
            self.powered, self.booted = True, self.world.now - 1
            self.start_keeper()
            self.start_agent()

    def power_off(self):
        if self.powered:
            self.kill_agent(noticed=False)
            self.kill_keeper(noticed=False)
            self.powered = self.gossip.powered = False
            self.end_tasks()
            self.journal.lose_unsynced()

    def start_agent(self):
        if self.powered and not self.agent:
            self.agent_process.start()
            self.agent = Agent(self)
            self.agent.start()

    def kill_agent(self, noticed=True):
        if agent := self.agent:
            self.kill_coordinator(noticed)
            self.agent = None
            self.agent_process.kill()
            self.agent_process.hang_up(noticed)
            self.gossip.kill()
            agent.drop_clients()

    def start_keeper(self):
        if self.powered and not self.keeper:
            self.end_tasks()
            self.keeper_process.start()
            self.keeper = Keeper(self)

    def kill_keeper(self, noticed=True):
        if self.keeper:
            self.keeper = None
            self.cluster.judge.keeper_died(self)
            self.keeper_process.kill()
            self.keeper_process.hang_up(noticed)

    def end_tasks(self):
        for runner in self.runners.values():
            runner.destroy()
        self.runners = {}

    def kill_coordinator(self, noticed=True):
        if self.coordinator:
            self.coordinator = None
            self.folder.ledger.kill(noticed)
            self.coordinator_process.hang_up(noticed)
            self.agent_process.after(0.05, self.agent.review_coordinator)
