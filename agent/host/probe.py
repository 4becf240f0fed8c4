"""Measures one core's speed, in a process of its own that yields to everything else."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable

MATRIX_ROWS = 256  # three such matrices fit in a core's cache
BUFFER_BYTES = 64 << 20  # two of these do not
MEMORY_NEEDED_BYTES = 512 << 20
_BUDGET_S = 0.03  # of CPU time for each figure
_TIMEOUT_S = 120.0
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


async def measure(cpu: int) -> tuple[float, float]:
    """GFLOPS, and bytes a second to and from memory. Raises OSError."""
    # Run as a file, it imports nothing else of covey.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", __file__, str(cpu)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | _ONE_THREAD,
    )
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            output, errors = await process.communicate()
    except TimeoutError:
        raise OSError("the host is too busy") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    try:
        gflops, bandwidth = map(float, output.split())
    except ValueError:
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(reason or f"the probe ended with status {process.returncode}") from None
    return gflops, bandwidth


def _best_seconds(work: Callable[[], object]) -> float:
    """In CPU time, so that being preempted does not count."""
    work()  # touches the pages
    times: list[float] = []
    deadline = time.thread_time() + _BUDGET_S
    while (start := time.thread_time()) < deadline or len(times) < 2:
        work()
        times.append(time.thread_time() - start)
    # A sandbox's CPU clock may be too coarse to see one round.
    return min(times) or sum(times) / len(times)


def _main(cpu: int) -> None:
    os.nice(19)
    with contextlib.suppress(OSError):  # under --sysroot there may be no such CPU
        os.sched_setaffinity(0, {cpu})
    import numpy

    left, right, product = (numpy.full((MATRIX_ROWS, MATRIX_ROWS), 1.5) for _ in range(3))
    flops = 2 * MATRIX_ROWS**3 / _best_seconds(lambda: numpy.matmul(left, right, out=product))
    source, target = numpy.ones(BUFFER_BYTES, numpy.uint8), numpy.empty(BUFFER_BYTES, numpy.uint8)
    bandwidth = 2 * BUFFER_BYTES / _best_seconds(lambda: numpy.copyto(target, source))
    print(f"{flops / 1e9:.3g} {bandwidth:.3g}")


if __name__ == "__main__":
    _main(int(sys.argv[1]))
