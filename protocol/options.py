"""Checks a job as it was submitted and turns it into a `JobSpec`, and back again for submission rules."""

import re
import signal

from . import arrays, environment, items, limits
from .errors import UsageError
from .job import ALL_CPUS, JobSpec, Program
from .local import Amount, JobOptions
from .needs import HOSTS_MAX, PAIRS_MAX, plain_text, to_needs, without_controls
from .scripts import shell_scripts
from .units import COUNT_MAX, format_duration, format_size, parse_count, parse_duration, quote

PATH_BYTES = 4095
# Linux passes no argument or variable above 128 KiB, and the line becomes COVEY_ITEM.
EACH_LINE_BYTES = 127 << 10
JOB_ID_MAX = 2**63 - 1

_PLACEHOLDER = re.compile(rb"%(.?)", re.DOTALL)
_LOST_AFTER_S = 60.0


def to_spec(options: JobOptions, environment: bytes) -> JobSpec:
    """`environment` is the submitter's. Raises UsageError, which names the option and the way out."""
    o = options
    _check_one_shape(o)
    array, limit = ((), 0) if o.array is None else arrays.parse(o.array)
    blocks = () if o.each is None else _each(o.each, o.argv)
    needs = to_needs(o)
    gang = 0 if o.nodes is None else _gang(o.nodes, needs.hosts)
    several = o.each_node or (arrays.count(array) if array else gang or items.count(blocks)) > 1
    program = _program(o, several)
    return JobSpec(
        token=plain_text(o.token, "--token", limits.TOKEN_CHARS),
        name=_name(o),
        program=program,
        environment=_environment(o, environment),
        needs=needs,
        array=array,
        items=blocks,
        each_node=o.each_node,
        gang=gang,
        limit=limit if o.limit is None else _limit(o.limit, limit, gang),
        priority=0 if o.priority is None else parse_count(o.priority, "--priority", lowest=-COUNT_MAX),
        held=o.hold,
        retries=_attempts(o.retries, "--retries"),
        lost_after=_LOST_AFTER_S if o.lost_after is None else _lost_after(o.lost_after),
        rerun_lost=_attempts(o.rerun_lost, "--rerun-lost"),
        after_ok=_jobs(o.after_ok, "--after-ok") if o.after_ok else (),
        after_any=_jobs(o.after_any, "--after-any") if o.after_any else (),
        queue_anyway=o.queue_anyway,
        tags=_tags(o.tags) if o.tags else (),
    )


def to_options(spec: JobSpec) -> JobOptions:
    """Options from which `to_spec` makes the same job. They hold its whole environment, in `env`."""
    needs, program = spec.needs, spec.program
    whole, share = divmod(needs.millicpus, 1000)
    return JobOptions(
        token=spec.token,
        argv=list(program.argv),
        cwd=program.cwd,
        umask=program.umask,
        name=spec.name,
        array=arrays.to_text(spec.array) or None,
        each=list(spec.items) or None,
        each_node=spec.each_node,
        nodes=spec.gang or None,
        limit=spec.limit or None,
        node=list(needs.hosts),
        prefer=[f"{host}={weight}" for host, weight in needs.prefer],
        prefer_wait=needs.prefer_wait,
        require=[f"{key}={value}" for key, value in needs.labels],
        cpus="all" if needs.millicpus == ALL_CPUS else whole or share / 1000,
        memory=needs.memory or None,
        gpus=needs.gpus,
        resource=[f"{name}={count}" for name, count in needs.resources],
        binding=needs.binding,
        unpinned=program.unpinned,
        cpu_level=needs.cpu_level,
        time_limit=program.time_limit,
        retries=spec.retries,
        lost_after=spec.lost_after,
        rerun_lost=spec.rerun_lost,
        priority=spec.priority,
        hold=spec.held,
        after_ok=list(spec.after_ok),
        after_any=list(spec.after_any),
        env=environment.entries(spec.environment),
        clean_env=True,
        output=program.output,
        error=program.error,
        queue_anyway=spec.queue_anyway,
        append=program.append,
        attached=program.attached,
        input=program.input,
        window=program.window,
        script=program.script,
        script_at=program.script_at,
        variables=list(program.variables),
        warn_signal=program.warn_signal,
        tags=dict(spec.tags),
    )


def _check_one_shape(o: JobOptions) -> None:
    given = (o.array is not None, o.each is not None, o.each_node, o.nodes is not None)
    if given.count(True) > 1:
        names = zip(("--array", "--each", "--each-node", "--nodes"), given, strict=True)
        raise UsageError(f"{' and '.join(name for name, on in names if on)} exclude each other; keep one")


def _each(blocks: list[bytes], argv: list[bytes]) -> tuple[bytes, ...]:
    if not any(blocks):
        raise UsageError("--each: the list has no lines, so there is nothing to run")
    if items.count(tuple(blocks)) > limits.EACH_LINES or sum(map(len, blocks)) > limits.EACH_BYTES:
        raise UsageError(
            f"--each: the list is over the limit of {limits.EACH_LINES:,} lines or "
            f"{format_size(limits.EACH_BYTES)}; split it into several jobs"
        )
    for number, block in enumerate(blocks):
        count = block.count(b"\n") + 1
        if count > items.BLOCK_LINES or (count < items.BLOCK_LINES and number < len(blocks) - 1):
            raise UsageError("--each: an item holds a line break; give each item as one line")
        if b"\0" in block or len(block) > EACH_LINE_BYTES or b"\n\n" in b"\n%s\n" % block:
            _check_lines(block.split(b"\n"), number * items.BLOCK_LINES + 1)
    if any(b"{}" in script for script in shell_scripts(argv)):
        raise UsageError(
            "--each: {} inside a shell's -c script would run each line as code; "
            'write "$COVEY_ITEM" there instead, and put the script in single quotes'
        )
    return tuple(blocks)


def _check_lines(lines: list[bytes], first: int) -> None:
    for number, line in enumerate(lines, first):
        if not line:
            raise UsageError(f"--each: item {number} is empty; leave it out")
        if b"\0" in line:
            raise UsageError(f"--each: item {number} holds a NUL byte; give plain text with an item a line")
        if len(line) > EACH_LINE_BYTES:
            raise UsageError(
                f"--each: item {number} is longer than {format_size(EACH_LINE_BYTES)}; "
                "put it in a file and list the file's name"
            )


def _gang(value: Amount, hosts: tuple[str, ...]) -> int:
    gang = parse_count(value, "--nodes", 1, HOSTS_MAX)
    if 0 < len(hosts) < gang:
        raise UsageError(f"--nodes asks for {gang} hosts and --node allows {len(hosts)}; name more of them")
    return gang


def _limit(value: Amount, in_array: int, gang: int) -> int:
    limit = parse_count(value, "--limit", lowest=1)
    if gang:
        raise UsageError("--nodes starts all its tasks together, so it takes no --limit; keep one")
    if in_array not in (0, limit):
        raise UsageError(f"--limit says {limit} and --array says %{in_array}; keep one")
    return limit


def _attempts(value: Amount | None, what: str) -> int:
    return 0 if value is None else parse_count(value, what, highest=limits.JOB_RETRIES)


def _lost_after(value: Amount) -> float:
    if (seconds := parse_duration(value, "--lost-after")) < limits.LOST_AFTER_S_MIN:
        raise UsageError(
            f"--lost-after: give at least {format_duration(limits.LOST_AFTER_S_MIN)}, "
            "or an election could pass for a lost node"
        )
    return seconds


def _time_limit(value: Amount) -> float:
    if seconds := parse_duration(value, "--time-limit"):
        return seconds
    raise UsageError("--time-limit: 0 would end the task at once; for no limit, leave the option out")


def _jobs(ids: list[int], what: str) -> tuple[int, ...]:
    if len(ids) > limits.JOB_DEPENDENCIES:
        raise UsageError(f"{what}: at most {limits.JOB_DEPENDENCIES:,} jobs; make them one array")
    return tuple(sorted({parse_count(job, what, 1, JOB_ID_MAX) for job in ids}))


def _tags(tags: dict[str, str]) -> tuple[tuple[str, str], ...]:
    if len(tags) > PAIRS_MAX:
        raise UsageError(f"tags: at most {PAIRS_MAX} may be given")
    return tuple(
        (plain_text(key, "tags"), value and plain_text(value, f"tag {key}", PATH_BYTES))
        for key, value in sorted(tags.items())
    )


def _name(o: JobOptions) -> str:
    if o.name is not None:
        return plain_text(o.name.strip(), "--name", limits.JOB_NAME_CHARS)
    name = o.argv[0].rpartition(b"/")[2][: limits.JOB_NAME_CHARS].decode(errors="replace")
    return without_controls(name).strip() or "job"


def _environment(o: JobOptions, submitters: bytes) -> bytes:
    result = environment.for_job(b"" if o.clean_env else submitters, tuple(o.env), o.cwd)
    size = len(result) + len(o.argv) + sum(map(len, o.argv)) + len(o.script or b"")
    for key, value in o.variables:
        environment.check_variable(key, value)
        size += len(key) + len(value) + 2
    if size > limits.JOB_BYTES:
        raise UsageError(
            f"the command and its environment are over the limit of {format_size(limits.JOB_BYTES)}; "
            "pass long lists in a file or with --each"
        )
    return result


def _program(o: JobOptions, several: bool) -> Program:
    if not o.argv or not (o.argv[0] or (o.script is not None and o.script_at == 0)):
        raise UsageError("no command was given; put it after the options, as in: covey run -- hostname")
    if b"\0" in b"".join(o.argv):
        raise UsageError(
            "an argument holds a NUL byte, which no program can be given; pass the data in a file"
        )
    if not _path(o.cwd, "--cwd").startswith(b"/"):
        raise UsageError(
            f"--cwd: {quote(o.cwd)} means nothing on another node; give a path that starts with /"
        )
    if not 0 <= o.umask <= 0o777:
        raise UsageError("umask: give a number from 0 to 0o777")
    if not 0 <= o.script_at < len(o.argv):
        raise UsageError("script_at: give the position of one of the command's words")
    if not 0 <= o.warn_signal < signal.NSIG:
        raise UsageError(f"warn_signal: give a signal's number, below {signal.NSIG}")
    if not (0 <= o.window[0] <= 0xFFFF and 0 <= o.window[1] <= 0xFFFF):
        raise UsageError("--pty: a terminal has at most 65535 rows and columns")
    if several and o.input == "pty":
        raise UsageError("--pty connects one task to the terminal, and this job has several; drop it")
    shared = several and not o.append
    output = None if o.output is None else _output(o.output, "--output", o.cwd, shared)
    error = None if o.error is None else _output(o.error, "--error", o.cwd, shared)
    return Program(
        argv=tuple(o.argv),
        cwd=o.cwd,
        umask=o.umask,
        output=output,
        error=None if error == output else error,  # opened twice, each would write over the other
        append=o.append,
        time_limit=None if o.time_limit is None else _time_limit(o.time_limit),
        unpinned=o.unpinned,
        attached=o.attached,
        input="none" if several else o.input,
        window=o.window,
        script=o.script,
        script_at=o.script_at,
        variables=tuple(o.variables),
        warn_signal=o.warn_signal,
    )


def _path(path: bytes, what: str) -> bytes:
    if not 0 < len(path) <= PATH_BYTES or b"\0" in path:
        raise UsageError(f"{what}: {quote(path)} is no path; give 1 to {PATH_BYTES} bytes, none of them NUL")
    return path


def _output(path: bytes, what: str, cwd: bytes, shared: bool) -> bytes:
    """An absolute pattern. `shared`: tasks that were given one file would write over each other."""
    if _path(path, what).rpartition(b"/")[2] in (b"", b".", b".."):
        raise UsageError(f"{what}: {quote(path)} is a folder; name a file in it, such as %j.%t.log")
    used: list[bytes] = _PLACEHOLDER.findall(path)
    for letter in used:
        if letter not in (b"j", b"t", b"a", b"n", b"%"):
            raise UsageError(
                f"{what}: {quote(b'%' + letter)} means nothing; "
                "use %j for the job, %t or %a for the task, %n for the node, and %% for a percent sign"
            )
    if shared and b"t" not in used and b"a" not in used and path != b"/dev/null":
        raise UsageError(
            f"{what}: the tasks would all write over {quote(path)}; put %t in it, as in out.%j.%t.log"
        )
    if path.startswith(b"/"):
        return path
    return _path(cwd.rstrip(b"/").replace(b"%", b"%%") + b"/" + path, what)
