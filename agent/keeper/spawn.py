"""Starts one task's process. It runs in a shepherd, which by then has the rights of the task's user."""

import errno
import functools
import os
import pwd
import re
from collections.abc import Mapping
from typing import NamedTuple

from ...protocol.grants import Run
from ...protocol.job import Allocation, Ending, Outcome
from .orders import Work
from .posix_spawn import Environment, spawn
from .scratch import Scratch

_NO_GROUP = 65534
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_NEVER_INHERITED = (b"COVEY_ITEM", b"COVEY_HOSTS", b"SGE_BINDING", b"PE_HOSTFILE")
_PLACEHOLDER = re.compile(rb"%[a-z%]")


class StartError(Exception):
    def __init__(self, reason: str, exit_code: int | None = 125) -> None:
        """Without an exit code, the node declines the task."""
        ending = Ending.DECLINED if exit_code is None else Ending.NOT_STARTED
        self.outcome = Outcome(ending, exit_code, reason=reason)


class Account(NamedTuple):
    name: bytes
    home: bytes
    shell: bytes


def become(user: str) -> Account:
    """Take on a user's ids and groups, for good."""
    try:
        entry = pwd.getpwnam(user)
    except (KeyError, ValueError):
        if not (user.isascii() and user.isdigit() and int(user) < 2**32 - 1):
            raise StartError(f"it has no user {user}", None) from None
        try:
            other = pwd.getpwuid(int(user)).pw_name
        except KeyError:
            entry = pwd.struct_passwd((user, "", int(user), _NO_GROUP, "", "/", ""))
        else:
            raise StartError(f"user id {user} has no name where it submitted, and is {other} here", None)
    if os.geteuid() == 0:
        try:
            os.initgroups(entry.pw_name, entry.pw_gid)
            os.setresgid(entry.pw_gid, entry.pw_gid, entry.pw_gid)
            os.setresuid(entry.pw_uid, entry.pw_uid, entry.pw_uid)
        except OSError as error:
            if entry.pw_uid != 0:  # A user namespace may forbid even root to set its groups.
                raise StartError(f"it cannot become user {user}: {error.strerror}", None) from None
    elif entry.pw_uid != os.geteuid():
        raise StartError(f"its daemon does not run as root, so it cannot run tasks of {user}", None)
    return Account(*map(os.fsencode, (entry.pw_name, entry.pw_dir, entry.pw_shell or "/bin/sh")))


def _shown(path: bytes) -> str:
    return path[:300].decode(errors="backslashreplace")


def placeholders(run: Run, index: int, node: str) -> dict[bytes, bytes]:
    task = b"%d" % index
    return {b"%j": b"%d" % run.job, b"%t": task, b"%a": task, b"%n": node.encode(), b"%%": b"%"}


def fill(pattern: bytes, values: Mapping[bytes, bytes]) -> bytes:
    if b"%" not in pattern:
        return pattern
    return _PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), pattern)


def open_output(path: bytes, run: Run) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOCTTY | (0 if run.program.append else os.O_TRUNC)
    try:
        return os.open(path, flags, 0o666)
    except OSError as error:
        raise StartError(f"cannot write to {_shown(path)}: {error.strerror}") from None


@functools.lru_cache(4)
def _inherited(environment: bytes, account: Account) -> dict[bytes, bytes]:
    variables = {
        b"HOME": account.home,
        b"USER": account.name,
        b"LOGNAME": account.name,
        b"SHELL": account.shell,
        b"PATH": _DEFAULT_PATH,
    }
    for entry in environment.split(b"\0"):
        name, equals, value = entry.partition(b"=")
        if name and equals and name not in _NEVER_INHERITED:
            variables[name] = value
    return variables


@functools.lru_cache(4)
def _environment(inherited: bytes, account: Account, changing: tuple[bytes, ...]) -> Environment:
    return Environment(_inherited(inherited, account), changing)


def _host_line(name: str, allocation: Allocation, bound: bool) -> str:
    cores = ":".join(f"{socket},{core}" for socket, core in allocation.cores) if bound else ""
    return f"{name} {len(allocation.cpus)} all.q@{name} {cores or 'UNDEFINED'}\n"


def _find(command: bytes, search: bytes) -> bytes:
    """As a shell does: the first that can be run, or else the first that is there."""
    if b"/" in command:
        return command
    fallback = None
    for folder in search.split(b":"):
        path = (folder or b".") + b"/" + command
        if os.access(path, os.F_OK) and os.path.isfile(path):
            if os.access(path, os.X_OK):
                return path
            fallback = fallback or path
    if fallback is None:
        raise StartError(f"{_shown(command)}: command not found", 127)
    return fallback


def _is_text(path: bytes) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" not in file.readline(128)
    except OSError:
        return False


class Spawner:
    """Starts the tasks of one `Work`."""

    def __init__(self, work: Work, account: Account, scratch: Scratch) -> None:
        self.node = work.node
        self._work = work
        self._account = account
        self._scratch = scratch
        self._needs_pinning = bool(work.affinity)
        self._found: dict[tuple[bytes, bytes, bytes], bytes] = {}
        cpus = [b"%d" % cpu for cpu in work.allocation.cpus]
        self._granted = {
            b"COVEY_NODE": work.node.encode(),
            b"COVEY_DIR": work.folder,
            b"COVEY_CPUS": b"%d" % len(cpus),
            b"COVEY_CPUSET": b",".join(cpus),
            b"CUDA_VISIBLE_DEVICES": ",".join(work.allocation.gpus).encode(),
        }
        if work.binding in ("set", "env"):
            self._granted[b"SGE_BINDING"] = b" ".join(cpus)
        if work.gang:
            self._granted[b"COVEY_HOSTS"] = ",".join(name for name, _ in work.gang).encode()

    def enter(self, run: Run) -> None:
        """Go to the task's directory."""
        os.umask(run.program.umask)
        try:
            os.chdir(run.program.cwd)
        except OSError as error:
            reason = f"cannot enter the directory {_shown(run.program.cwd)}: {error.strerror}"
            raise StartError(reason, None) from None

    def spawn(self, run: Run, position: int, streams: Mapping[int, int], terminal: bytes | None) -> int:
        program = run.program
        if self._needs_pinning:
            self._pin()
        submitted = self._work.environments[run.environment]
        inherited = _inherited(submitted, self._account)
        script = b"" if program.script is None else self._scratch.file(b"script", program.script)
        variables = self._variables(run, position, inherited, script)
        environment = _environment(submitted, self._account, tuple(variables))
        environment.update(variables)
        argv = program.argv
        if run.items:
            argv = tuple([argument.replace(b"{}", run.items[position]) for argument in argv])
        if script:
            argv = (*argv[: program.script_at], script, *argv[program.script_at + 1 :])
        lookup = argv[0], variables.get(b"PATH", inherited[b"PATH"]), program.cwd
        path = self._found.get(lookup) or self._found.setdefault(lookup, _find(*lookup[:2]))
        try:
            try:
                return spawn(path, argv, environment, streams, terminal)
            except OSError as error:
                if error.errno != errno.ENOEXEC or not _is_text(path):
                    raise
            return spawn(b"/bin/sh", (b"sh", path, *argv[1:]), environment, streams, terminal)
        except OSError as error:
            self._found.clear()
            raise _refusal(path, error) from None

    def _pin(self) -> None:
        try:
            os.sched_setaffinity(0, self._work.affinity)
        except OSError as error:
            raise StartError(
                f"cannot be pinned to CPUs {list(self._work.affinity)}: {error.strerror}"
            ) from None
        self._needs_pinning = False

    def _variables(
        self, run: Run, position: int, inherited: dict[bytes, bytes], script: bytes
    ) -> dict[bytes, bytes]:
        """Those that covey sets. They win over inherited ones."""
        work, index = self._work, run.indexes[position]
        variables = self._granted.copy()
        variables[b"PWD"] = run.program.cwd
        variables[b"COVEY_JOB"] = b"%d" % run.job
        variables[b"COVEY_TASK"] = b"%d" % index
        variables[b"COVEY_ATTEMPT"] = b"%d" % run.attempt
        if b"TMPDIR" not in inherited:  # The submitter's own never travels, so this one was asked for.
            variables[b"TMPDIR"] = self._scratch.folder()
        if run.items:
            variables[b"COVEY_ITEM"] = run.items[position]
        patterns = run.program.variables
        if work.gang or work.binding == "pe" or (b"PE_HOSTFILE", b"%f") in patterns:
            hosts = work.gang or [(work.node, work.allocation)]
            lines = "".join(_host_line(name, each, work.binding is not None) for name, each in hosts)
            variables[b"PE_HOSTFILE"] = self._scratch.file(b"hostfile", lines.encode())
        if patterns:
            values = placeholders(run, index, work.node) | {
                b"%s": script,
                b"%d": variables.get(b"TMPDIR") or inherited[b"TMPDIR"],
                b"%f": variables.get(b"PE_HOSTFILE", b""),
                b"%r": b"%d" % (run.attempt > 1),
            }
            variables.update((name, fill(pattern, values)) for name, pattern in patterns)
        return variables


def _refusal(path: bytes, error: OSError) -> StartError:
    if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE):
        return StartError(f"cannot start a process: {error.strerror}")
    if error.errno not in (errno.ENOENT, errno.ENOTDIR):
        return StartError(
            f"{_shown(path)}: {'Is a directory' if os.path.isdir(path) else error.strerror}", 126
        )
    if os.path.exists(path):
        return StartError(f"{_shown(path)}: its interpreter is missing (or its #! line ends in CRLF)", 127)
    return StartError(f"{_shown(path)}: {error.strerror}", 127)
