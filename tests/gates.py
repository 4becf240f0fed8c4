"""Lets a test decide when a task ends."""

from tests.cluster import wait_until


class Gate:
    def __init__(self, folder, name="gate"):
        self._path = folder / name
        self.wait = f"until [ -e {self._path} ]; do sleep 0.02; done"  # a shell command
        self.command = ["sh", "-c", f"touch {self._path}.$COVEY_JOB.$COVEY_TASK; {self.wait}"]

    def open(self):
        self._path.touch()

    def reached(self, job, count=1):
        """Wait until this many tasks of a job with `command` are really running."""
        pattern = f"{self._path.name}.{int(job)}.*"
        wait_until(lambda: len(list(self._path.parent.glob(pattern))) >= count, f"job {int(job)} to start")
