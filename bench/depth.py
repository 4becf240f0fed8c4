"""Every command, a failover and a restart, with an empty queue, a deep one and a long history."""

import os
import subprocess
from collections.abc import Callable

import psutil

from covey.client import Cluster as Client
from tests.cluster import COVEY, Cluster, wait_until

from .harness import Figures, Settings, median_ms, pss_mib, seconds, two_slots

TRUE = ["/bin/true"]


def _calls(figures: Figures, when: str, client: Client, job: int) -> None:
    calls: dict[str, Callable[[], object]] = {
        "round trip": lambda: client.submit(TRUE).wait(),
        "submit": lambda: client.submit(TRUE, hold=True),
        "show": lambda: client.show(job),
        "why": lambda: client.why(job),
        "status": client.status,
        "jobs, first 100": lambda: list(client.jobs("all", limit=100)),
        "tasks, first page": lambda: next(client.tasks(job)),
        "events, last 100": lambda: list(client.events(last=100)),
    }
    for name, call in calls.items():
        figures.report(f"{when}: {name}", median_ms(call, 1.0), "ms", *[f"empty: {name}"] * (when != "empty"))


def _outages(figures: Figures, when: str, cluster: Cluster) -> None:
    """Each until another job has run."""
    figures.report(f"{when}: largest voter", max(map(pss_mib, cluster.nodes)), "MiB")
    leader = cluster.leader()
    with Client(next(node for node in cluster.nodes if node is not leader).dir) as client:
        leader.send_signal("coordinator", 9)
        figures.report(f"{when}: failover", seconds(lambda: client.submit(TRUE).wait()), "s")
    cluster.wait_ready()
    for node in cluster.nodes:
        node.kill("agent")

    def restart() -> None:
        for node in cluster.nodes:
            node.start(wait=False)
        with Client(cluster.nodes[0].wait_answering().dir) as client:
            client.submit(TRUE).wait()

    figures.report(f"{when}: restart of all three", seconds(restart), "s")


def _waiting(client: Client, kind: str, size: int) -> int:
    """Work that waits for the drained node, so that it stays queued and the slots stay free."""
    if kind == "jobs":
        return client.submit_many([TRUE] * size, node="node3")[-1].id
    lines = [f"/data/frames/{number:07}.exr" for number in range(size)]
    return client.submit([*TRUE, "{}"], each=lines, node="node3").id


def queues(settings: Settings) -> None:
    figures = Figures()
    cases = (
        ("", 1),
        ("--each tasks", 100_000),
        ("--each tasks", 1_000_000),
        ("jobs", 10_000),
        ("jobs", 100_000),
    )
    for kind, size in cases:
        when = f"{size:,} {kind} queued" if kind else "empty"
        with two_slots() as (cluster, client):
            found: list[int] = []
            took = seconds(lambda: found.append(_waiting(client, kind, size)))  # noqa: B023
            figures.report(f"{when}: submitting them", took, "s")
            _rest(cluster)
            _calls(figures, when, client, found[0])
            _outages(figures, when, cluster)


def history(settings: Settings) -> None:
    """It really runs a million tasks, which takes minutes."""
    figures = Figures()
    with two_slots() as (cluster, client):
        done = 0
        for size in 1, 100_000, 1_000_000:
            when = f"{size:,} tasks on record" if size > 1 else "empty"
            job = client.submit(TRUE, array=range(size - done))
            done += job.wait().counts["succeeded"]
            _rest(cluster)
            _calls(figures, when, client, job.id)
            _outages(figures, when, cluster)


def _rest(cluster: Cluster) -> None:
    """Until the voters have stored what they were given."""
    voters = [psutil.Process(node.pid("coordinator")) for node in cluster.nodes]
    wait_until(lambda: all(voter.cpu_percent(0.4) < 20 for voter in voters), "the voters to rest")


def commands(settings: Settings) -> None:
    """Whole processes, on small and large inputs."""
    figures = Figures()
    with two_slots() as (cluster, client):
        options = {
            "env": cluster.nodes[0].environment,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.DEVNULL,
        }

        def covey(*words: object) -> None:
            subprocess.run([*COVEY, *map(str, words)], check=True, **options)

        for size in 10, 100_000:
            array = client.submit(TRUE, array=range(size), hold=True).id
            jobs = client.submit_many([TRUE] * size, node="node3")
            for words in (
                ["jobs"],
                ["jobs", "--json"],
                ["tasks", array],
                ["tasks", "--json", array],
                ["show", array],
                ["why", jobs[-1].id],
                ["status"],
                ["nodes"],
                ["events"],
                ["hold", array],
                ["backup", cluster.root / "backup"],
            ):
                name = " ".join(word for word in words if isinstance(word, str))
                figures.report(
                    f"covey {name}, {size:,} of each", median_ms(lambda w=words: covey(*w), 0.5), "ms"
                )
            figures.report(f"cancel {size:,} jobs", seconds(lambda j=jobs: client.cancel(*j)) * 1000, "ms")
        for size in 10**8, 10**9:
            flood = "--node", "node2", "head", "-c", size, "/dev/zero"
            figures.report(
                f"covey run, {size / 1e9:g} GB from another node",
                seconds(lambda f=flood: covey("run", *f)),
                "s",
            )
            (job := client.submit(["head", "-c", size, "/dev/zero"], node="node2")).wait()
            figures.report(f"covey logs, {size / 1e9:g} GB", seconds(lambda j=job: covey("logs", j.id)), "s")


def churn(settings: Settings) -> None:
    """Whether memory, disk and restart time level off: 300,000 jobs of one or many tasks come and go."""
    figures = Figures()
    with two_slots() as (cluster, client):
        for step in range(1, 7):
            for _ in range(5):
                client.cancel(*client.submit_many([TRUE] * 10_000, hold=True))
            client.submit(TRUE, array=range(5_000)).wait()
            _rest(cluster)
            when = f"after {step * 50_000:,} jobs"
            sizes = (
                sum(map(os.path.getsize, filter(os.path.isfile, node.dir.rglob("*"))))
                for node in cluster.nodes
            )
            figures.report(f"{when}: largest folder", max(sizes) / 2**20, "MiB")
            figures.report(f"{when}: largest voter", max(map(pss_mib, cluster.nodes)), "MiB")
        _outages(figures, "in the end", cluster)
