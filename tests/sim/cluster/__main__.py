import argparse
import signal
import sys
import time
import traceback
from collections import Counter

from .run import simulate


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.sim.cluster", description="Simulate whole clusters."
    )
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("--seeds", type=int, metavar="N", help="run N seeds, and list those that fail")
    which.add_argument("--seed", type=int, metavar="S", help="replay one seed")
    parser.add_argument("--first", type=int, default=0, metavar="S", help="where --seeds begins")
    parser.add_argument("--trace", action="store_true", help="print each fault, request, command and task")
    options = parser.parse_args()
    if options.seed is not None:
        print(simulate(options.seed, options.trace))
        return 0
    seen, ran, failed, seconds = Counter(), 0, 0, 0.0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the count is printed
    try:
        for seed in range(options.first, options.first + options.seeds):
            try:
                summary = simulate(seed)
            except Exception as error:
                failed += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                print(f"seed {seed}: {error!r} in {place.name}, line {place.lineno}", flush=True)
            else:
                seen.update(summary.seen)
                seconds += summary.seconds
            ran += 1
    except KeyboardInterrupt:
        print("interrupted")
    for what, count in sorted(seen.items()):
        print(f"{count:>12,} {what}")
    print(
        f"{ran:,} seeds, {failed:,} failed; {seconds:,.0f} simulated s in {time.process_time():.1f} s of CPU"
    )
    return int(failed > 0 or ran < options.seeds)


sys.exit(main())
