"""A real leader over a stored history, with no sockets and a clock that the test moves."""

from covey.coordinator.jobs.history import History
from covey.coordinator.jobs.store import Store, connect
from covey.coordinator.ledger.interface import Standing
from covey.coordinator.replica import Replica
from covey.coordinator.turn import Session
from covey.coordinator.vault import Vault
from covey.protocol import cluster, grants, local, options
from covey.protocol.job import Ending, Outcome
from covey.protocol.launch import Founding
from covey.protocol.node import NodeInfo, Offer
from covey.protocol.topology import Topology

ANN, BOB = local.Caller("ann", False, False), local.Caller("bob", False, False)
ROOT = local.Caller("root", True, True)
CPUS = (0, 1)
NODE = NodeInfo(
    "a" * 32,
    "node",
    "worker",
    "a" * 64,
    Offer(Topology((((0,), (1,)),), ((0, CPUS),)), CPUS, 1 << 30, "haswell", ()),
)


def job(token, **changes):
    return local.JobOptions(**{"token": token, "argv": [b"true", b"secret"], "cwd": b"/secret"} | changes)


def enqueue(*jobs):
    return local.Enqueue([options.to_spec(each, b"KEY=secret\0") for each in jobs])


class Lone:
    """A cluster of one node. Job 1 has failed and is in the history, 2 runs, 3 is held and 4 waits for it."""

    def __init__(self):
        self.store = Store(connect(":memory:"), "cluster")
        self.replica = replica = Replica(Vault(bytes(32)), Founding(1, allow_watchdog=False), 0)
        self.now, self.asked, self.heard = 0.0, 0, []
        replica.loaded(*self.store.load(), History(self.store.database))
        replica.lead(1)
        replica.observe(Standing(1, NODE.id, (NODE.id,), (NODE.id,)))
        self.leader, self.session = replica.tick(0.0, 0.0), Session(NODE.id, 0.0)
        self.send(cluster.Hello(NODE, "boot", 0))
        self.send(grants.Inventory("keeper", 0, []))
        self.ask(ANN, enqueue(job("1", each=[b"secret"])))
        (grant,) = (each for each in self.heard if isinstance(each, grants.Grant))
        self.send(grants.Report(grant.id, 0, [Outcome(Ending.EXITED, 1, None, 0.0, 1.0)], closed=True))
        self.ask(
            ANN, enqueue(job("2", each=[b"secret\nsecret\nsecret"]), job("3", array="1-9:2,20", hold=True))
        )
        self.ask(ANN, enqueue(job("4", after_ok=[3])))

    def send(self, message):
        self.leader.receive(self.session, message)
        self.settle()

    def settle(self):
        replica = self.replica
        replica.checkpoint_wanted = True
        for _ in range(3):
            self.now += 0.01
            work = replica.finish(self.now, self.now)
            self.heard += [message for _, message in work.effects]
            if work.entry is not None:
                replica.commit(replica.index + 1, work.entry, self.now)
            if work.checkpoint:
                self.store.save(work.checkpoint)
                replica.saved(work.checkpoint)

    def ask(self, caller, request):
        """The reply, or None while the request waits."""
        request.id = self.asked = self.asked + 1
        self.send(cluster.Ask(caller, request))
        return self.reply(request.id)

    def reply(self, id):
        return next((each for each in self.heard if isinstance(each, local.Reply) and each.id == id), None)
