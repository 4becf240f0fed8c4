"""`covey run`: a job that behaves like a local process."""

from __future__ import annotations

import os
import stat
import time

from ...protocol.errors import CoveyError, UnavailableError, UsageError
from ..output import Follower
from .console import connect, say
from .job_options import JOB_OPTIONS, job_keywords, mention_unknown_preferences
from .parsing import Arguments, Option, command
from .printing import LABEL_OPTIONS, label_of, print_output

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as _signal
    from typing import Any

    from ..blocking import Cluster
    from ..records import JobInfo
    from .keyboard import Keyboard
else:
    import _signal  # `signal` is the same with enums, which are slow to build

_COVEY_FAILED = 125
_EXPLAIN_AFTER_S = 2.0
_MANY_TASKS = ("array", "each", "each_node", "nodes")


@command(
    "[COMMAND...]",
    Option("-n --no-input", "do not forward standard input"),
    Option("--pty", "give the task a terminal; without a command, run your shell"),
    *LABEL_OPTIONS,
    *JOB_OPTIONS,
    examples="""
    covey run hostname
    covey run --each-node --label uptime
    covey run --cpus 8 --memory 16G make -j8
    covey run --node gpu1 --gpus 1 --pty
    """,
)
def run(arguments: Arguments) -> int:
    """Input, output, Ctrl-C and the exit code work as for a local command. covey's options end at its first
    word. 125 means that covey itself failed or refused.
    """
    keywords = job_keywords(arguments)
    words = arguments.words
    single = not any(name in keywords for name in _MANY_TASKS)
    forwards = single and not arguments.has("no_input") and not _is_null(0)
    if arguments.has("pty"):
        if not single:
            raise UsageError("--pty needs a single task; leave out --array, --each, --each-node and --nodes")
        from .keyboard import window

        keywords.update(input="pty", window=window())
        words = words or [os.environ.get("SHELL") or "/bin/sh"]
    elif forwards:
        keywords["input"] = "stream"
    if not words:
        raise UsageError("run needs COMMAND\nusage: covey run [OPTIONS] COMMAND...")
    label = label_of(arguments, "each_node" in keywords or "nodes" in keywords)
    return _Attachment(connect(), keywords, forwards).run(words, label)


def _is_null(descriptor: int) -> bool:
    found = os.fstat(descriptor)
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == os.makedev(1, 3)


def exit_code(job: JobInfo) -> int:
    """That of the first task to fail. One that was cut off is no success, even if it exited 0."""
    if job.succeeded:
        return 0
    if job.failure and job.failure.state == "lost":  # Any signal was covey's own, as it cleared up.
        return _COVEY_FAILED
    if job.failure and job.failure.signal:
        return 128 + job.failure.signal
    return (job.failure and job.failure.exit_code) or _COVEY_FAILED


class _Attachment:
    def __init__(self, cluster: Cluster, keywords: dict[str, Any], forwards: bool) -> None:
        self._cluster = cluster
        self._keywords = keywords
        self._forwards = forwards
        self._id: int | None = None
        self._latest: JobInfo | None = None
        self._signal = 0
        self._keyboard: Keyboard | None = None
        self._began = time.monotonic()
        self._explained = ""
        self._input_error: Exception | None = None

    def run(self, words: list[str], label: str | None) -> int:
        for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
            if number != _signal.SIGHUP or _signal.getsignal(number) != _signal.SIG_IGN:  # as under nohup
                _signal.signal(number, self._on_signal)
        self._id = self._cluster.submit(words, attached=True, **self._keywords).id
        if self._signal:
            self._cancel()
        mention_unknown_preferences(self._cluster, self._keywords)
        news_every = _EXPLAIN_AFTER_S if os.isatty(2) else None
        self._follower = Follower(self._id, consume=True, on_news=self._on_news, news_every=news_every)
        try:
            print_output(self._cluster.iterate(self._follower.run()), {"stdout": 1, "stderr": 2}, label)
        except UnavailableError as error:
            if self._latest and self._latest.done:
                raise
            raise UnavailableError(f"{error}\nJob {self._id} may still be running.") from None
        except (OSError, CoveyError):
            self._cancel()  # Nobody is left to read its output.
            raise
        finally:
            self._restore_terminal()
        if self._input_error:
            raise CoveyError(f"job {self._id} was cancelled, as its input failed: {self._input_error}")
        if self._signal or self._latest is None:
            return 128 + self._signal
        self._explain_failure(self._latest)
        return exit_code(self._latest)

    def _restore_terminal(self) -> None:
        if self._keyboard:
            self._keyboard.restore()

    def _cancel(self) -> None:
        try:
            if self._id is not None:
                self._cluster.cancel(self._id)
        except CoveyError as error:
            self._restore_terminal()
            say(f"{error}\nJob {self._id} may still be running; end it with `covey cancel {self._id}`.")
            os._exit(_COVEY_FAILED)

    def _on_signal(self, number: int, _: object) -> None:
        if not self._signal:
            self._signal = number
            self._cancel()
            return
        self._restore_terminal()
        if self._id is None:
            say(f"the job may have been stored; its token is {self._keywords['token']}")
        else:
            say(f"no longer waiting for job {self._id} to end; see `covey show {self._id}`")
        os._exit(128 + number)

    def _on_news(self, job: JobInfo) -> None:
        self._latest = job
        if job.done:
            return
        if job.state == "running":
            self._follower.news_every = None
        elif self._follower.news_every and time.monotonic() - self._began >= _EXPLAIN_AFTER_S:
            summary = self._cluster.why(job.id).summary
            if summary != self._explained:
                self._explained = summary
                say(f"job {job.id}: {summary}")
        if job.sites and self._forwards:
            if self._keyboard is None:
                from .keyboard import Keyboard

                self._keyboard = Keyboard(self._cluster, job, self._on_input_error)
                self._keyboard.start(pty=self._keywords["input"] == "pty")
            self._keyboard.job = job

    def _on_input_error(self, error: Exception) -> None:
        """The task must not take a part of its input for the whole."""
        self._input_error = error
        self._cancel()

    def _explain_failure(self, job: JobInfo) -> None:
        """A task's own exit code speaks for itself, as it would locally. Anything else needs words."""
        task = job.failure
        alone = sum(job.counts.values()) == 1
        if job.succeeded or (alone and task and task.reason == f"exited with {task.exit_code}"):
            return
        from .describe import failure_text

        say(failure_text(job))
