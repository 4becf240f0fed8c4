"""`qsub`."""

from __future__ import annotations

import os
import sys

from ...protocol.errors import CoveyError, NotFoundError, RefusedError
from ..blocking import Cluster
from ..cli.console import own_environment
from . import flags, script, translate
from .console import Exit, me, number, show
from .resources import Demand

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..keywords import JobKeywords
    from ..records import NodeUsage

_USAGE = """usage: qsub [options] [script [arguments]]
   [-N name] [-A account] [-P project] [-p priority] [-h] [-r y|n] [-notify]
   [-o path] [-e path] [-j y|n] [-cwd] [-wd directory]
   [-S shell] [-b y|n] [-shell y|n] [-C prefix] [-@ file] [-clear]
   [-V] [-v name[=value],...]
   [-t first[-last[:step]]] [-tc most_at_once]
   [-hold_jid job,...] [-hold_jid_ad job,...]
   [-q queue[@host],...] [-pe name slots] [-binding [set|env|pe] strategy]
   [-hard] [-soft] [-l resource=value,...] [-w e|w|n]
   [-sync y|n] [-terse] [-token text]
accepted without effect: -m -M -R -js -ac -dc -sc"""


def read_request(words: list[str]) -> tuple[flags.Request, list[str], bytes | None]:
    """The flags from all their sources, the command, and the script unless it is a binary."""
    given, command = flags.parse(words)
    defaults = flags.defaults(translate.home())
    request, content = flags.Request([*defaults, given]), None
    if request.has("-help"):
        return request, command, None
    if not request.yes("-b"):
        command = command or ["-"]
        content = script.read(command[0])
        if prefix := request.get("-C", "#$"):
            request = flags.Request([*defaults, flags.from_text(content, prefix, command[0]), given])
    elif not command:
        raise Exit("qsub: command required for a binary job", 2)
    request.check()
    return request, command, content


def qsub(words: list[str]) -> int:
    request, command, content = read_request(words)
    if request.has("-help"):
        show([_USAGE])
        return 0
    try:
        job = translate.Job(request, command, content)
        cluster = Cluster(environment=own_environment() if request.has("-V") else b"")
        submission = _Submission(cluster, request, job)
        if request.yes("-sync"):
            from .sync import Interruption

            interruption = Interruption()  # before there is a job that a signal could leave behind
        else:
            interruption = None
        id = submission.submit()
    except CoveyError as error:
        raise Exit(f"Unable to run job: {_in_own_terms(str(error))}\nExiting.") from None
    tasks = job.tasks
    shown = f"{id}.{tasks.start}-{tasks[-1]}:{tasks.step}" if tasks else str(id)
    sentence = f'Your {"job-array" if tasks else "job"} {shown} ("{job.name}") has been submitted'
    show([shown if request.has("-terse") else sentence])
    return interruption.wait(cluster, id, bool(tasks)) if interruption else 0


def _in_own_terms(message: str) -> str:
    for option, flag in (
        ("--queue-anyway", "-w n"),
        ("--token", "-token"),
        ("--name", "-N"),
        ("--array", "-t"),
    ):
        message = message.replace(option, flag)
    return message


class _Submission:
    """A job that names only what exists takes one request. Names are looked up when it is refused."""

    def __init__(self, cluster: Cluster, request: flags.Request, job: translate.Job) -> None:
        self._cluster, self._request, self._job = cluster, request, job
        self._usage: list[NodeUsage] | None = None
        self._demand = Demand(request, self._hosts)

    def _hosts(self) -> list[NodeUsage]:
        if self._usage is None:
            self._usage = self._cluster.usage()
        return self._usage

    def submit(self) -> int:
        after = self._predecessors()
        try:
            return self._place(after)
        except NotFoundError:
            from .rows import given

            return self._place(list(given(self._cluster, after)))  # Grid Engine takes the others as ended.

    def _predecessors(self) -> list[int]:
        ids: list[int] = []
        for word in self._request.after:
            # `qsub -terse` gives an array as 12.1-4:1, and scripts pass that on.
            if (id := number(word.partition(".")[0])) is not None:
                ids.append(id)
            else:
                from .rows import unfinished

                ids += (row.id for row in unfinished(self._cluster, [me()], word))
        return [id for id in ids if id]

    def _place(self, after: list[int]) -> int:
        # With -w n nothing is refused, so a misspelt name would wait for ever.
        guess = self._demand.placement(checked=self._request.get("-w") in ("n", "w"))
        try:
            return self._send(after, *guess)
        except RefusedError:
            if (known := self._demand.placement(checked=True)) == guess:
                raise
        return self._send(after, *known)

    def _send(self, after: list[int], queue: str, hosts: JobKeywords) -> int:
        folder = os.path.dirname(os.path.abspath(sys.argv[0]))
        options = self._demand.options | self._job.options(self._demand.slots, queue, folder) | hosts
        options["after_any"] = after
        return self._cluster.submit(self._job.argv, **options).id
