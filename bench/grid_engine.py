"""qsub, qstat, qdel and the API, with 10 and with 100,000 queued jobs: `python -m bench.grid_engine`.

Commands are timed as whole processes, beside `covey submit` and `covey cancel`. Compile the source first
(`python -m compileall`), or an editable installation does that at every start.
"""

import argparse
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from covey.client import Cluster as Client
from covey.client.grid_engine.link import link
from tests.cluster import COVEY, Cluster

from .harness import Figures, Settings, median_ms, two_slots

SIZES = 10, 100_000
SCRIPT = "#!/bin/sh\n#$ -N bench -cwd -j y\n#$ -l h_rt=0:10:00,hostname=node3\ntrue\n"
_SAMPLES = 51  # the most that `median_ms` takes


def run(settings: Settings, sizes: Sequence[int] = SIZES) -> None:
    figures = Figures()
    for size in sizes:
        with two_slots() as (cluster, client):
            _measure(figures, size, cluster, client)


def _measure(figures: Figures, size: int, cluster: Cluster, client: Client) -> None:
    """The jobs ask for the drained node, so they stay queued."""
    folder = cluster.root / "bin"
    link(folder)
    (cluster.root / "job.sh").write_text(SCRIPT)
    environment = cluster.nodes[0].environment

    def command(program: str | Path, *words: object) -> None:
        subprocess.run(
            [program, *map(str, words)],
            env=environment,
            cwd=cluster.root,
            stdout=subprocess.DEVNULL,
            check=True,
        )

    def queued(count: int) -> list[int]:
        return [job.id for job in client.submit_many([["true"]] * count, node="node3")]

    def report(name: str, action: Callable[[], object], *against: str) -> None:
        ratios = (f"{size:,} queued: {other}" for other in against)
        figures.report(f"{size:,} queued: {name}", median_ms(action), "ms", *ratios)

    ids = queued(size)
    listed = subprocess.check_output([folder / "qstat"], env=environment).count(b" qw ")
    if listed != size:
        raise RuntimeError(f"qstat lists {listed} of {size} queued jobs")
    report("qstat", lambda: command(folder / "qstat"))
    report("qstat -xml", lambda: command(folder / "qstat", "-xml"))
    report("qstat -s r", lambda: command(folder / "qstat", "-s", "r"))
    report("qstat -j", lambda: command(folder / "qstat", "-j", ids[-1]))
    report("snakemake-status", lambda: command(folder / "snakemake-status", ids[-1]))
    report("API: list them", lambda: list(client.jobs()))
    report("API: show", lambda: client.show(ids[-1]))
    report("API: submit", lambda: client.submit(["true"], node="node3"))
    report("covey submit", lambda: command(*COVEY, "submit", "--node", "node3", "true"))
    report("qsub", lambda: command(folder / "qsub", "job.sh"), "covey submit")
    doomed = queued(_SAMPLES * 103)
    report("qdel of 100 jobs", lambda: command(folder / "qdel", *(doomed.pop() for _ in range(100))))
    report("API: cancel", lambda: client.cancel(doomed.pop()))
    report("covey cancel", lambda: command(*COVEY, "cancel", doomed.pop()))
    report("qdel", lambda: command(folder / "qdel", doomed.pop()), "covey submit", "covey cancel")
    client.control("cancel", ids + doomed)
    report("qstat, once they have ended", lambda: command(folder / "qstat"))
    report("qstat -s z -xml, likewise", lambda: command(folder / "qstat", "-s", "z", "-xml"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, help="numbers of queued jobs")
    run(Settings(), parser.parse_args().sizes)
