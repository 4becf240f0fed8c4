"""Which of the submitter's variables travel with a job."""

from functools import lru_cache

from . import limits
from .errors import UsageError
from .units import format_size, quote

# These describe the submitter's host, login, service or enclosing job, and would mislead a task.
_LOCAL = frozenset(
    b"""
    HOSTNAME HOST TMPDIR DISPLAY WAYLAND_DISPLAY XAUTHORITY XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS
    TMUX TMUX_PANE STY GPG_TTY
    CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL
    NOTIFY_SOCKET WATCHDOG_PID WATCHDOG_USEC LISTEN_PID LISTEN_FDS LISTEN_FDNAMES INVOCATION_ID JOURNAL_STREAM
    COVEY_JOB COVEY_TASK COVEY_ATTEMPT COVEY_NODE COVEY_CPUS COVEY_CPUSET COVEY_ITEM COVEY_HOSTS PE_HOSTFILE
    """.split()
)
_LOCAL_PREFIXES = (b"SSH_", b"XDG_SESSION_", b"SGE_")
_SITE_WIDE = frozenset((b"SGE_ROOT", b"SGE_CELL", b"SGE_CLUSTER_NAME"))
# Grid Engine's, but so plain that other programs use them too. They are dropped only inside a job.
_LOCAL_IN_A_JOB = frozenset(
    (b"JOB_ID", b"JOB_NAME", b"JOB_SCRIPT", b"NSLOTS", b"NHOSTS", b"NQUEUES", b"QUEUE", b"PE", b"RESTARTED")
)


def entries(environment: bytes) -> list[bytes]:
    return [entry for entry in environment.split(b"\0") if entry]


@lru_cache(maxsize=4)  # the jobs of one request share their environment
def for_job(submitters: bytes, overrides: tuple[bytes, ...], cwd: bytes) -> bytes:
    """The environment of a `JobSpec`: what may travel of the submitter's, with `--env` on top."""
    if len(submitters) + sum(map(len, overrides)) > limits.JOB_BYTES:
        raise UsageError(
            f"the environment is over the limit of {format_size(limits.JOB_BYTES)}; "
            "use --clean-env, and --env for what the job needs"
        )
    variables: dict[bytes, bytes] = {}
    for entry in entries(submitters):
        key, equals, value = entry.partition(b"=")
        if key and equals:
            variables.setdefault(key, value)  # getenv finds the first
    in_a_job = b"COVEY_JOB" in variables or b"SGE_TASK_ID" in variables
    variables = {key: value for key, value in variables.items() if _travels(key, in_a_job)}
    if b"PWD" in variables:
        variables[b"PWD"] = cwd
    for entry in overrides:
        key, equals, value = entry.partition(b"=")
        if not equals:
            raise UsageError(f"--env: {quote(entry)} has no value; write KEY=VALUE")
        check_variable(key, value)
        variables[key] = value
    return b"".join(b"%s=%s\0" % variable for variable in variables.items())


def check_variable(key: bytes, value: bytes) -> None:
    if not key or b"=" in key:
        raise UsageError(f"--env: {quote(key)} cannot be a variable's name; write KEY=VALUE")
    if b"\0" in key or b"\0" in value:
        raise UsageError(f"--env: {quote(key)} holds a NUL byte, which no variable can; use a file")


def _travels(key: bytes, in_a_job: bool) -> bool:
    if key.startswith(_LOCAL_PREFIXES):
        return key in _SITE_WIDE
    return key not in _LOCAL and not (in_a_job and key in _LOCAL_IN_A_JOB)
