"""covey beside its peers: `make bench`, or `make bench ARGS='queues commands'`. See docs/performance.md."""

import argparse
import os
from importlib import import_module

from .harness import Settings

SECTIONS = {
    "throughput": "throughput:run",
    "liveness": "liveness:run",
    "idle": "liveness:idle",
    "steadiness": "liveness:steadiness",
    "queues": "depth:queues",
    "commands": "depth:commands",
    "history": "depth:history",
    "churn": "depth:churn",
    "many-nodes": "many_nodes:run",
    "grid-engine": "grid_engine:run",
}
DEFAULT = ["throughput", "liveness", "idle"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=DEFAULT, help=f"of {', '.join(SECTIONS)}")
    parser.add_argument("--runs", type=int, default=Settings.runs)
    parser.add_argument("--tasks", type=int, default=Settings.tasks)
    parser.add_argument("--nodes", type=int, default=Settings.nodes)
    parser.add_argument("--no-peers", action="store_true")
    flags = parser.parse_args()
    if unknown := set(flags.sections) - SECTIONS.keys():
        parser.error(f"no section is called {unknown.pop()}")
    # The peers' tasks get an environment this small too.
    for name in set(os.environ) - {"PATH", "HOME", "TMPDIR", "PYTHONPATH"}:
        del os.environ[name]
    for section in flags.sections:
        print(f"== {section}", flush=True)
        module, function = SECTIONS[section].split(":")
        getattr(import_module(f"bench.{module}"), function)(
            Settings(flags.runs, not flags.no_peers, flags.tasks, flags.nodes)
        )


if __name__ == "__main__":
    main()
