"""The gossip simulator's hosts, on the cluster's clock and network and inside its agents."""

from .. import gossip_world


class GossipWorld(gossip_world.World):
    def __init__(self, world, network):
        self._world = world
        super().__init__(world.random.random(), delay_s=network.delay)
        self.schedule = world.after

    now = property(lambda self: self._world.now, lambda self, _: None)

    def observe(self, host, record):
        host.changed.append(record)


class GossipHost(gossip_world.Host):
    def __init__(self, host):
        super().__init__(host.cluster.gossip, host.name, {"id": host.id, "expect": host.expect})
        self.owner = host
        self.changed = []

    def handle(self, node, action, *arguments):
        if self.owner.agent_process.paused:
            self.owner.agent_process.after(0, self.handle, node, action, *arguments)
        else:
            super().handle(node, action, *arguments)

    def _step(self):
        super()._step()
        changed, self.changed = self.changed, []
        self.owner.agent.gossip_stepped(changed)
