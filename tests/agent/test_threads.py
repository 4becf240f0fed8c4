import threading

from covey.agent.threads import CountedThreads
from covey.protocol.vitals import WorkQueue


def test_a_pool_counts_what_runs_and_what_waits():
    gate = threading.Event()
    with CountedThreads("calls", 2) as threads:
        for _ in range(5):
            threads.submit(gate.wait)
        busy = threads.queue()
        gate.set()
    assert (busy, threads.queue()) == (WorkQueue("calls", 2, 3), WorkQueue("calls", 0, 0))
