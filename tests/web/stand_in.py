"""An agent's socket with an imagined cluster behind it: 1,000 nodes, 100,000 jobs, a million-task array."""

import contextlib
import random
import socketserver
import threading
import time

import msgspec

from covey.protocol import local, sockets, views
from covey.protocol.framing import Frames, frame
from covey.protocol.heartbeat import flatten
from covey.protocol.job import Needs
from covey.protocol.node import Usage, Utilization
from covey.protocol.topology import Topology

NODES, JOBS, ARRAY_TASKS = 1000, 100_000, 1_000_000
DEAD = 417
TOPOLOGY = Topology(tuple(tuple((c, c + 32) for c in range(s * 16, s * 16 + 16)) for s in range(2)), ())
STATES = ("queued", "held", "running", "succeeded", "failed", "cancelled", "lost")


def node_name(number):
    return f"rack{number // 40:02}-{number % 40:02}"


def job_name(id, text):
    return text if id == 1 else f"sweep-{id}"


def _usage(number, text):
    job = 1 + number // 25 if number >= 150 else 1
    tasks = 8 if number < 850 else random.Random(number).randrange(9)
    holdings = [
        views.Holding(job, job_name(job, text), "render", number * 8 + at, cpus, 1000, 16 << 30)
        for at in range(tasks)
        for cpus in [tuple(at * 4 + core + thread for core in range(4) for thread in (0, 32))]
    ]
    used = Utilization(*[Usage(tasks * 9 << 30, 0, tasks * 7.5)] * 2)
    return views.NodeUsage(node_name(number), TOPOLOGY, tuple(range(64)), 256 << 30, 0, used, holdings)


def _node(number, text):
    return {
        "name": node_name(number),
        "address": "",
        "role": "worker",
        "cpu_level": "zen3",
        "jar_digest": "",
        "state": "dead" if number == DEAD else "alive",
        "reason": text if number == DEAD else None,
        "healthy": True,
        "drained": number % 333 == 5,
        "voter": number < 5,
        "coordinator": number == 0,
        "heartbeat": flatten(None),
    }


class StandIn(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, folder, text):
        super().__init__(None, _Conversation, bind_and_activate=False)
        self.socket.close()
        self.socket = sockets.listen(folder / sockets.LOCAL_SOCKET)
        self.asked = []  # each request, when it came, and the rows of its answer
        self.text = text  # job 1's name, and wherever else people's text goes
        self.began = time.time()
        self.usages = [_usage(number, text) for number in range(NODES)]

    def answer(self, request):
        match request:
            case local.Status():
                return {
                    "cluster": "farm",
                    "coordinator": node_name(0),
                    "health": "degraded",
                    "problems": [self.text],
                }
            case local.Nodes():
                return [
                    _node(number, self.text)
                    for number in range(NODES)
                    if request.name in (None, node_name(number))
                ]
            case local.Usage():
                return self.usages
            case local.Totals():
                running = sum(len(usage.holdings) for usage in self.usages)
                counts = dict.fromkeys(STATES, 0) | {"running": running, "queued": JOBS + ARRAY_TASKS}
                return views.TotalsView(JOBS, counts)
            case local.Jobs():
                ids = (
                    range((request.after or JOBS + 1) - 1, 0, -1)
                    if request.newest
                    else range(request.after + 1, JOBS + 1)
                )
                return [self._job(id) for id in ids[: request.limit]]
            case local.Show():
                return self._job(request.job)
            case local.Why():
                reasons = {node_name(number): [f"has {number % 20} CPUs free"] for number in range(NODES)}
                return views.Explanation(self.text, reasons)
            case local.Tasks():
                first = request.cursor + 1 if request.index is None else request.index
                indexes = range(first, ARRAY_TASKS + 1)[: request.limit if request.index is None else 1]
                return views.TaskPage(
                    [views.TaskView(at, self.text.encode(), "queued", self.text) for at in indexes], None
                )
            case local.Events():
                return [views.Event(1, self.began, "failed", f"job 1 ({self.text}) did something", 1)]

    def _job(self, id):
        return views.JobDetail(
            id=id,
            name=job_name(id, self.text),
            user="render",
            state="queued",
            priority=0,
            key="k",
            counts=dict.fromkeys(STATES, 0) | {"queued": ARRAY_TASKS},
            submitted=self.began,
            needs=Needs(),
            array=((1, ARRAY_TASKS, 1),),
            tags={},
            argv=(self.text.encode(),),
            cwd=b"/",
            lost_after=60.0,
            **dict.fromkeys(("started", "ended", "failure", "time_limit", "output", "error")),
            **dict.fromkeys(("limit", "gang", "retries", "rerun_lost"), 0),
            **dict.fromkeys(
                ("sites", "after_ok", "after_any", "waiting_for", "running", "queued", "held"), ()
            ),
        )


class _Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        frames = Frames()
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                frames.feed(data)
                while (body := frames.pop()) is not None:
                    request = msgspec.msgpack.decode(body, type=local.ClientRequest)
                    result = self.server.answer(request)
                    rows = getattr(result, "tasks", result)
                    self.server.asked.append(
                        (request, time.monotonic(), len(rows) if type(rows) is list else 1)
                    )
                    reply = local.Reply(request.id, msgspec.Raw(msgspec.msgpack.encode(result)))
                    self.request.sendall(frame(msgspec.msgpack.encode(reply)))


@contextlib.contextmanager
def stand_in(folder, text):
    with StandIn(folder, text) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()
