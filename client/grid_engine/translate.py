"""From qsub's flags to a command and its job options, less the choice of hosts."""

from __future__ import annotations

import os

from ...protocol import limits
from ...protocol.errors import RefusedError, UsageError
from ..submission import working_directory
from ..text import printable
from . import script
from .console import me, number, task_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..keywords import JobKeywords
    from .flags import Request

_PATH = "/usr/local/bin:/usr/bin:/bin"
_RERUNS = 5
_SIGUSR2 = 12
_FILE_NAME_BYTES = 230  # leaves room for .oJOB.TASK in the 255 that Linux allows
_TAG_CHARS = 4000
_INHERITED = ("SGE_ROOT", "SGE_CELL", "SGE_CLUSTER_NAME")
_ORIGINS = ("HOME", "LOGNAME", "PATH", "SHELL", "MAIL", "TZ")  # become SGE_O_…


def home() -> str:
    return os.environ.get("HOME") or os.path.expanduser("~")


class Job:
    """`command` is the script's or program's name and its arguments; `content` is None with `-b y`."""

    def __init__(self, request: Request, command: list[str], content: bytes | None) -> None:
        self._request, self._content = request, content
        self._origin = os.fsdecode(working_directory())
        self.name = _name(request, command[0], binary=content is None)
        self.tasks = _tasks(request.get("-t")) if request.has("-t") else None
        self._cwd = home()
        if request.has("-wd"):
            folder = self._expanded(request.get("-wd"), {})
            self._cwd = self._origin if folder == "." else os.path.join(self._origin, folder)
        self._output = self._stream("-o")
        self._error = self._output if request.yes("-j") else self._stream("-e")
        self._command = command
        self.argv = self._argv()

    def options(self, slots: int, queue: str, folder: str) -> JobKeywords:
        """`folder` holds the Grid Engine commands."""
        request = self._request
        options: JobKeywords = {
            "name": self.name,
            "token": request.get("-token") or None,
            "cwd": self._cwd,
            "output": self._output,
            "error": self._error,
            "append": True,
            "array": self.tasks,
            "limit": (_integer(request, "-tc", 0, limits.ARRAY_INDEX) if self.tasks else 0) or None,
            "priority": _integer(request, "-p", -1023, 1024),
            "hold": request.has("-h"),
            "rerun_lost": _RERUNS if request.yes("-r") else None,
            "binding": request.get("-binding") if request.has("-binding") else None,
            "unpinned": not request.has("-binding"),
            "queue_anyway": request.get("-w") in ("n", "w"),
            "clean_env": not request.has("-V"),
            "env": self._environment(slots, queue, folder),
            "variables": self._variables(),
            "tags": self._tags(queue),
        }
        if request.has("-notify"):
            options["warn_signal"] = _SIGUSR2
        if self._content is not None:
            options["script"], options["script_at"] = self._content, len(self.argv) - len(self._command)
        return options

    def _argv(self) -> list[str]:
        request, command = self._request, self._command
        chosen = [self._expanded(_local(request, "-S"), {})] if request.has("-S") else []
        shell = chosen or ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"]
        if self._content is not None:
            return [*(chosen or script.interpreter(self._content) or shell), *command]
        return command if request.get("-shell") == "n" else [*shell, "-c", " ".join(command)]

    def _expanded(self, path: str, more: dict[str, str], escape: str = "%") -> str:
        """With Grid Engine's pseudo-variables filled in. `more` is not escaped."""
        known = {"HOME": home(), "JOB_NAME": _file_name(self.name)}
        if "USER" in path:
            known["USER"] = me()
        values = {name: value.replace("%", escape) for name, value in known.items()} | more
        start, *pieces = os.path.expanduser(path).replace("%", escape).split("$")
        done = [start]
        for piece in pieces:
            forms = ((form, value) for name, value in values.items() for form in (name, f"{{{name}}}"))
            form, value = next((pair for pair in forms if piece.startswith(pair[0])), ("", "$"))
            done += value, piece[len(form) :]
        return "".join(done)

    def _stream(self, flag: str) -> str:
        """The file, as a pattern for the node."""
        task = "%t" if self.tasks else "undefined"
        more = {"JOB_ID": "%j", "TASK_ID": task, "SGE_TASK_ID": task, "HOSTNAME": "%n"}
        given = self._expanded(_local(self._request, flag), more, "%%")
        path = os.path.join(self._cwd.replace("%", "%%"), given)
        if path.endswith("/") or os.path.isdir(path.replace("%%", "%")):
            name = _file_name(self.name).replace("%", "%%")
            return os.path.join(path, f"{name}.{flag[1]}%j{'.%t' if self.tasks else ''}")
        return path

    def _environment(self, slots: int, queue: str, folder: str) -> dict[str, str]:
        """What many jobs have in common, since equal environments are stored once."""
        request, outer = self._request, os.environ
        found = {name: outer[name] for name in _INHERITED if name in outer}
        if not request.has("-V"):
            found["PATH"] = _PATH if folder in _PATH.split(":") else f"{folder}:{_PATH}"
        for name, value in request.variables.items():
            if value is None and not name.isidentifier():
                raise UsageError(f'-v: "{name}" is no variable; quote a value with commas, as in A="\'1,2\'"')
            found[name] = outer.get(name, "") if value is None else value
        found |= {f"SGE_O_{name}": outer[name] for name in _ORIGINS if name in outer}
        tasks = self.tasks
        bounds = map(str, (tasks.start, tasks[-1], tasks.step)) if tasks else ["undefined"] * 3
        found.update(zip(("SGE_TASK_FIRST", "SGE_TASK_LAST", "SGE_TASK_STEPSIZE"), bounds, strict=True))
        if request.has("-pe"):
            found["PE"] = request.last["-pe"][0]
        return found | {
            "ENVIRONMENT": "BATCH",
            "NSLOTS": str(slots),
            "NHOSTS": "1",
            "NQUEUES": "1",
            "QUEUE": queue,
            "SGE_ACCOUNT": request.get("-A", "sge"),
            "SGE_BINARY_PATH": folder,
            "SGE_O_HOST": os.uname().nodename,
            "SGE_O_WORKDIR": self._origin,
            "SGE_CWD_PATH": self._cwd,
            "SGE_STDIN_PATH": "/dev/null",
        }

    def _variables(self) -> dict[str, str]:
        """What differs from job to job or from task to task. The node fills these in."""
        name = self.name.replace("%", "%%")
        return {
            "JOB_ID": "%j",
            "JOB_NAME": name,
            "REQUEST": name,
            "JOB_SCRIPT": self._command[0].replace("%", "%%") if self._content is None else "%s",
            "SGE_TASK_ID": "%t" if self.tasks else "undefined",
            "SGE_STDOUT_PATH": self._output,
            "SGE_STDERR_PATH": self._error,
            "HOSTNAME": "%n",
            "RESTARTED": "%r",
            "TMP": "%d",
        } | ({"PE_HOSTFILE": "%f"} if self._request.has("-pe") else {})

    def _tags(self, queue: str) -> dict[str, str]:
        """What qstat and qacct show again. Everybody can read them, so they hold no path or variable."""
        request = self._request
        shell = "direct" if request.get("-shell") == "n" else "binary"
        tags = {
            "grid-engine": shell
            if self._content is None
            else f"script {len(self.argv) - len(self._command)}",
            "queue": queue if request.queues or "qname" in request.hard or "q" in request.hard else "",
            "hard": ",".join(map("=".join, request.hard.items())),
            "soft": ",".join(map("=".join, request.soft.items())),
            "pe": request.get("-pe"),
            "project": request.get("-P"),
            "account": request.get("-A"),
            "flags": " ".join(flag for flag in ("-wd", "-notify") if request.has(flag)),
        }
        return {name: printable(value)[:_TAG_CHARS] for name, value in tags.items() if value}


def _name(request: Request, program: str, binary: bool) -> str:
    if not request.has("-N"):
        first = program.replace(";", " ").split()[:1] if binary else [program]
        name = "STDIN" if program == "-" else "".join(first).rpartition("/")[2]
        return printable(name).strip()[: limits.JOB_NAME_CHARS] or "job"
    name = request.get("-N").strip()
    if name[:1].isdigit() or not name:
        cause = "cannot start with a digit" if name else "cannot be empty"
        raise RefusedError(f'denied: "{name}" is not a valid object name ({cause})')
    return printable(name)


def _file_name(name: str) -> str:
    return name.replace("/", "_").encode()[:_FILE_NAME_BYTES].decode(errors="ignore")


def _tasks(text: str) -> range:
    if (tasks := task_range(text)) is None:
        raise UsageError(f'-t: "{text}" is no range of tasks; write it like 1-100 or 1-100:10')
    if not tasks.start:
        raise RefusedError("job rejected: 0 is an invalid task id")
    return tasks


def _integer(request: Request, flag: str, lowest: int, highest: int) -> int:
    text = request.get(flag, "0").strip()
    size = number(text[1:] if text[:1] in ("-", "+") else text)
    if size is None or not lowest <= int(text) <= highest:
        raise UsageError(f'{flag}: "{text}" is not a whole number from {lowest} to {highest}')
    return int(text)


def _local(request: Request, flag: str) -> str:
    """The path of `[[HOST]:]PATH`."""
    text = request.get(flag)
    for part in text.split(","):
        host, colon, _ = part.partition(":")
        if colon and host and "/" not in host and not text.startswith(":"):
            raise RefusedError(
                f'covey cannot choose a path by host, as "{flag} {text}" does; '
                "leave the host out, or put a colon first if it is part of the path"
            )
    return text.removeprefix(":")
