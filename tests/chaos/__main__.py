"""Faults on real processes, checked against what the tasks wrote down. Needs root and nftables."""

import argparse
import os
import secrets
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos import experiment

_SHOWN = 40


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=positive, default=200)
    parser.add_argument("--tasks", type=positive, default=50_000, help="besides those that are cancelled")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1_000_000))
    parser.add_argument("--ledger", choices=["embedded", "etcd"], default="embedded")
    options = parser.parse_args()
    if os.geteuid():
        parser.error("run it as root, since it makes network namespaces")
    programs = ["ip", "nsenter", "nft", "flock", *(["etcd", "etcdctl"] if options.ledger == "etcd" else [])]
    if missing := [program for program in programs if not shutil.which(program)]:
        parser.error(f"install {', '.join(missing)} first")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))

    def say(text):
        print(time.strftime("%T"), text, file=sys.stderr, flush=True)

    folder, began = Path(tempfile.mkdtemp(prefix="covey-chaos-")), time.monotonic()
    say(f"seed {options.seed}; the logs are in {folder}, which stays if the run fails")
    report = experiment.run(folder, options.faults, options.tasks, options.seed, options.ledger, say)
    print(f"seed {options.seed}, {options.ledger} ledger, {time.monotonic() - began:.0f} s")
    print(f"{report.faults.total():>9,} faults")
    for kind, count in sorted(report.faults.items()):
        print(f"{count:>13,} {kind}")
    for name, count in report.counts.items():
        print(f"{count:>9,} {name}")
    print(f"{len(report.violations):>9,} violations", *report.violations[:_SHOWN], sep="\n")
    if report.violations:
        (folder / "violations").write_text("\n".join(report.violations) + "\n")
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
