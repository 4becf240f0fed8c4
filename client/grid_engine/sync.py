"""`qsub -sync y`."""

import signal
from collections.abc import Iterator

from ...protocol.errors import UnavailableError
from ..blocking import Cluster
from ..records import Task
from .console import complain, show

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Interruption:
    """From its making on, a signal cancels the job, however early it comes."""

    def __init__(self) -> None:
        self._heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
        signal.pthread_sigmask(signal.SIG_BLOCK, self._heeded)

    def wait(self, cluster: Cluster, job: int, array: bool) -> int:
        for number in self._heeded:
            signal.signal(number, signal.default_int_handler)
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, self._heeded)
            return _report(cluster, job, array)
        except KeyboardInterrupt:
            cluster.cancel(job)
            complain(f"Interrupted! Job {job} was deleted.")
            return 1


def _report(cluster: Cluster, job: int, array: bool) -> int:
    code, aborted = 0, False
    for task in _results(cluster, job):
        name = f"Job {job}.{task.index}" if array else f"Job {job}"
        if task.state == "succeeded":
            show([f"{name} exited with exit code 0."])
        elif task.state == "failed" and task.started and task.exit_code:
            complain(f"{name} exited with exit code {task.exit_code}.")
            code = code or task.exit_code
        else:
            cause = f"exited because of signal {signal_name(task.signal)}" if task.signal else "was aborted"
            plain = not task.reason or task.reason.startswith("killed by ")
            complain(f"{name} {cause}" + ("" if plain else f": {task.reason}"))
            aborted = True
    return 1 if aborted else code


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), str(number))


def _results(cluster: Cluster, job: int) -> Iterator[Task]:
    """The job outlives any outage, and so does the wait for it."""
    seen: set[int] = set()
    while True:
        try:
            for task in cluster.results(job):
                if task.index not in seen:
                    seen.add(task.index)
                    yield task
        except UnavailableError as error:
            complain(f"qsub: still waiting for job {job}: {error}")
        else:
            return
