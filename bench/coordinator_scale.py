"""The coordinator with many nodes, on a simulated clock: `python bench/coordinator_scale.py`.

Included: decoding the agents' messages and encoding the answers, a pulse from each node every 2 s, the
leader, placement, the job table, encoding ledger entries, opening the sealed environment, the figures for
`/metrics`, and checkpoints to a real SQLite file with fsync. Not included: Raft (an entry commits one turn
later), the followers, TLS, sockets and the event loop.
The agents are simulated, and their work is not counted.

Every task lasts seconds and so needs a grant of its own. The nodes finish 10,000 a simulated second, or one
for each node. Figures are CPU time. A turn handles all that arrived in 5 simulated ms.
"""

import argparse
import gc
import heapq
import json
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

import msgspec

from covey.coordinator.jobs.history import History
from covey.coordinator.jobs.store import Store, connect
from covey.coordinator.ledger.interface import Standing
from covey.coordinator.replica import Replica
from covey.coordinator.turn import Effect, Session
from covey.coordinator.vault import Vault
from covey.protocol import cluster, grants, local
from covey.protocol.framing import frame
from covey.protocol.job import Ending, JobSpec, Outcome, Program
from covey.protocol.launch import Founding, Peer
from covey.protocol.node import NodeInfo, Offer, Usage, Utilization
from covey.protocol.topology import Topology

TURN_S = 0.005
FIGURES_S = 0.2
JOINS_A_TURN = 25  # 5,000 a second, which is more TLS handshakes than one core does
CPUS = tuple(range(4))
TASK_S = (2.0, 6.0)
MEASURED_S = 3.0
EPOCH = 1.8e9
USERS = [f"user{n}" for n in range(8)]
ENVIRONMENT = b"".join(b"VARIABLE_%d=%s\0" % (n, b"x" * 40) for n in range(40))
PROGRAM = Program((b"/usr/bin/work", b"--input", b"/data/set"), b"/home/user")
OFFER = Offer(
    Topology((tuple((cpu,) for cpu in CPUS),), ((0, CPUS),)),
    *(CPUS, 32 << 30, "haswell", tuple(f"flag{n}" for n in range(40))),
)

_encode = msgspec.msgpack.Encoder().encode
_to_leader = msgspec.msgpack.Decoder(cluster.ToLeader).decode


@dataclass(frozen=True)
class Result:
    nodes: int
    workload: str
    tasks_per_cpu_s: float  # from queued to on record as ended, and for "jobs" from their submission
    store_share: float  # of that CPU time; the real coordinator spends it on a second thread
    longest_turn_s: dict[str, float]  # by phase
    join_cpu_s: float  # for all nodes
    load_cpu_s: float  # reading the table after a restart, on the store's thread
    takeover_cpu_s: float  # from the election until every node has reported


class Agent:
    def __init__(self, number: int) -> None:
        self.info = NodeInfo(f"{number:032x}", f"node{number}", "worker", "a" * 64, OFFER)
        self.session: Session | None = None
        self.held: dict[int, grants.Report] = {}
        self.last_grant = 0


class Rig:
    def __init__(self, nodes: int, path: Path) -> None:
        self.agents = {agent.info.id: agent for agent in map(Agent, range(nodes))}
        self.store, self.history = Store(connect(path), "bench"), History(connect(path))
        self.now = self.cpu_s = self.store_cpu_s = self.longest_s = 0.0
        self.ended = self.synced = self.term = self.index = 0
        self._random = random.Random(1)
        self._inbox: list[tuple[Session, bytes]] = []
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._serial = count()
        self._entry: bytes | None = None
        self._figures_at = 0.0
        for agent in self.agents.values():
            self._after(self._random.uniform(0, cluster.PULSE_S), self._pulse, agent)

    def restart(self) -> float:
        """A new coordinator reads the table and wins an election. Gives the CPU time of the reading."""
        for agent in self.agents.values():
            agent.session = None
        self._inbox, self.synced = [], 0
        began = time.thread_time()
        table, index = self.store.load()
        seconds = time.thread_time() - began
        self.replica = Replica(Vault(bytes(32)), Founding(1, allow_watchdog=False), index)
        self.replica.loaded(table, index, self.history)
        self.replica.set_peers([Peer(id, "host", 7701, "alive") for id in self.agents])
        self.term += 1
        voters = tuple(self.agents)[:5]
        self.replica.lead(self.term)
        self.replica.observe(Standing(self.term, voters[0], voters, voters))
        return seconds

    def connect(self) -> None:
        waiting = list(self.agents.values())[::-1]
        while self.synced < len(self.agents):
            for _ in range(min(JOINS_A_TURN, len(waiting)) if self.replica.leader else 0):
                agent = waiting.pop()
                agent.session = Session(agent.info.id, self.now)
                self.send(agent, cluster.Hello(agent.info, "boot", 0))
            self.turn()
        self.turn()

    def flush(self) -> None:
        """Until all is committed and stored. The agents wait meanwhile."""
        self.replica.checkpoint_wanted = True
        while self._entry or self.replica.saved_index < self.index:
            self._inbox.clear()
            self.turn()

    def submit(self, user: str, specs: list[JobSpec]) -> None:
        ask = cluster.Ask(local.Caller(user, False, False), local.Enqueue(specs))
        self.send(next(iter(self.agents.values())), ask)

    def send(self, agent: Agent, message: cluster.ToLeader) -> None:
        if agent.session:
            self._inbox.append((agent.session, _encode(message)))

    def turn(self) -> None:
        self.now += TURN_S
        inbox, self._inbox = self._inbox, []
        began = time.thread_time()
        effects, work = self._coordinate(inbox)
        stored = time.thread_time()
        self.longest_s = max(self.longest_s, stored - began)
        if work:
            work()
        ended = time.thread_time()
        self.cpu_s += ended - began
        self.store_cpu_s += ended - stored
        for session, message in effects:
            self._hear(self.agents[session.node], message)
        while self._events and self._events[0][0] <= self.now:
            _, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def _coordinate(
        self, inbox: list[tuple[Session, bytes]]
    ) -> tuple[list[Effect], Callable[[], None] | None]:
        replica, now = self.replica, self.now
        if self._entry is not None:
            self.index += 1
            replica.commit(self.index, self._entry, now)
        for session, data in inbox:
            if leader := replica.tick(now, EPOCH + now):
                leader.receive(session, _to_leader(data))
        work = replica.finish(now, EPOCH + now)
        replica.deadline()
        self._entry = work.entry
        for _, message in work.effects:
            frame(_encode(message))
        if now >= self._figures_at:
            self._figures_at = now + FIGURES_S
            _encode(replica.figures(None))
        if (checkpoint := work.checkpoint) is None:
            return work.effects, None

        def save() -> None:
            self.store.save(checkpoint)
            replica.saved(checkpoint)

        return work.effects, save

    # The agents

    def _after(self, delay: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (self.now + delay, next(self._serial), action, arguments))

    def _hear(self, agent: Agent, message: cluster.FromLeader | None) -> None:
        match message:
            case grants.Grant():
                if sum(len(run.indexes) for run in message.runs) != 1 or message.environments != [
                    ENVIRONMENT
                ]:
                    raise RuntimeError("a grant is not of one task with its environment")
                agent.last_grant, agent.held[message.id] = message.id, grants.Report(message.id, 0, [])
                self._after(self._random.uniform(*TASK_S), self._end_task, agent, message.id, self.now)
            case grants.Recorded():
                self.ended += agent.held.pop(message.grant, None) is not None
            case cluster.View() if agent.session and not agent.session.synced:
                self.send(agent, grants.Inventory("keeper", agent.last_grant, list(agent.held.values())))
                self.synced += 1
            case cluster.Echo() | cluster.View() | local.Reply(error=None):
                pass
            case _:
                raise RuntimeError(f"the coordinator sent {message}")

    def _end_task(self, agent: Agent, grant: int, started: float) -> None:
        outcome = Outcome(Ending.EXITED, 0, None, EPOCH + started, EPOCH + self.now, 1.0, 1 << 20)
        agent.held[grant] = grants.Report(grant, 0, [outcome], closed=True)
        self.send(agent, agent.held[grant])

    def _pulse(self, agent: Agent) -> None:
        self._after(cluster.PULSE_S, self._pulse, agent)
        tasks = Usage(1 << 30, 2 << 30, len(agent.held))
        node = Usage(tasks.physical_bytes + (1 << 29), 4 << 30, tasks.cpus + self._random.uniform(0, 0.1))
        self.send(agent, cluster.Pulse(utilization=Utilization(node, tasks)))


def measure(nodes: int, workload: str, folder: Path) -> Result:
    rig, tokens, longest = Rig(nodes, folder / f"{workload}.sqlite"), count(), dict[str, float]()

    def phase(name: str, work: Callable[[], None]) -> float:
        rig.cpu_s = rig.store_cpu_s = rig.longest_s = rig.ended = 0
        work()
        longest[name] = rig.longest_s
        return rig.cpu_s

    def spec(tasks: int) -> JobSpec:
        array = ((1, tasks, 1),) if tasks > 1 else ()
        return JobSpec(f"{next(tokens):032x}", "work", PROGRAM, ENVIRONMENT, array=array)

    def keep_busy(seconds: float) -> None:
        end, slots = rig.now + seconds, nodes * len(CPUS)
        while rig.now < end:
            if workload == "jobs" and len(rig.replica.table.jobs) < 1.25 * slots:
                rig.submit(USERS[next(tokens) % len(USERS)], [spec(1) for _ in range(100)])
            rig.turn()

    rig.restart()
    join_s = phase("joining", rig.connect)
    for user in USERS if workload == "arrays" else ():
        rig.submit(user, [spec(1_000_000)])
    phase("filling", lambda: keep_busy(TASK_S[1]))
    steady_s = phase("steady", lambda: keep_busy(MEASURED_S))
    rate, store_share = rig.ended / steady_s, rig.store_cpu_s / steady_s
    rig.flush()
    load_s = rig.restart()
    takeover_s = phase("new leader", rig.connect)
    return Result(nodes, workload, rate, store_share, longest, join_s, load_s, takeover_s)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--workload", choices=("arrays", "jobs"), help="default: both")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    gc.set_threshold(50_000, 50, 1_000)  # as the coordinator's process does
    for workload in [options.workload] if options.workload else ["arrays", "jobs"]:
        with tempfile.TemporaryDirectory() as folder:
            result = measure(options.nodes, workload, Path(folder))
        turns = ", ".join(
            f"{name} {seconds * 1000:.0f} ms" for name, seconds in result.longest_turn_s.items()
        )
        text = (
            f"{result.nodes:,} nodes, {workload}: {result.tasks_per_cpu_s:,.0f} tasks a CPU second "
            f"({result.store_share:.0%} of it in the store)\n"
            f"  longest turn: {turns}\n"
            f"  CPU time: all join {result.join_cpu_s:.2f} s, reading the table {result.load_cpu_s:.2f} s, "
            f"a new leader hears from all {result.takeover_cpu_s:.2f} s"
        )
        print(json.dumps(asdict(result)) if options.json else text, flush=True)


if __name__ == "__main__":
    main()
