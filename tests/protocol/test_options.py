import os
import shlex

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from covey.protocol import items, limits
from covey.protocol.errors import UsageError
from covey.protocol.job import ALL_CPUS, JobSpec, Needs, Program
from covey.protocol.local import JobOptions
from covey.protocol.options import to_options, to_spec


def spec(environment=b"", **options):
    return to_spec(
        JobOptions(**{"token": "t", "argv": [b"/bin/true"], "cwd": b"/work"} | options), environment
    )


def variables(names, **options):
    result = spec(b"".join(b"%s\0" % entry for entry in names), **options).environment
    return result.split(b"\0")[:-1]


def test_a_plain_job_has_the_defaults():
    assert spec() == JobSpec("t", "true", Program((b"/bin/true",), b"/work"))


def test_any_bytes_pass_and_the_default_name_is_plain_text():
    job = spec(b"A=\xff\n=\0", argv=[b"/x/\xff\x1b[2J", b"", b"\xfe"])
    assert job.program.argv == (b"/x/\xff\x1b[2J", b"", b"\xfe")
    assert job.environment == b"A=\xff\n=\0"
    assert job.name == "\ufffd?[2J"


def test_needs_have_one_form_however_they_are_written():
    job = spec(
        node=["B", " a", "b"],
        prefer=["a", "C=5", "b = 4", "B=3"],
        prefer_wait="1m",
        require=["rack = 2", "disk=ssd", "rack=2"],
        cpus="4",
        memory="1.5g",
        gpus=2.0,
        resource=["matlab=2", "spare=0"],
        binding="linear:2",
        cpu_level="X86-64-V3",
    )
    assert job.needs == Needs(
        millicpus=4000,
        memory=3 << 29,
        gpus=2,
        resources=(("matlab", 2),),
        binding="set linear:2",
        cpu_level="x86_64_v3",
        labels=(("disk", "ssd"), ("rack", "2")),
        hosts=("a", "b"),
        prefer=(("b", 7), ("c", 5), ("a", 1)),
        prefer_wait=60,
    )
    assert to_spec(to_options(job), b"") == job


def test_cpus():
    wanted = {"ALL": ALL_CPUS, "0.25": 250, ".001": 1, 1 / 3: 334, "2.0": 2000, 0.007: 7}
    assert {cpus: spec(cpus=cpus).needs.millicpus for cpus in wanted} == wanted


def test_what_describes_the_submitters_host_or_job_stays_behind():
    local = b"HOSTNAME DISPLAY SSH_AUTH_SOCK XDG_RUNTIME_DIR TMPDIR CUDA_VISIBLE_DEVICES COVEY_JOB COVEY_ITEM"
    given = [
        name + b"=x" for name in (*local.split(), b"SGE_TASK_ID", b"NSLOTS", b"JOB_NAME", b"PE_HOSTFILE")
    ]
    kept = [b"PATH=/bin", b"COVEY_DIR=/c", b"SGE_ROOT=/s", b"SSHD=1"]
    assert variables([*given, *kept, b"junk", b"PATH=second"]) == kept
    assert variables([b"JOB_NAME=nightly"]) == [b"JOB_NAME=nightly"]


def test_env_wins():
    assert variables([b"A=1", b"B=2"], env=[b"A=3", b"DISPLAY=:1", b"A=4"]) == [b"A=4", b"B=2", b"DISPLAY=:1"]
    assert variables([b"A=1"], env=[b"B="], clean_env=True) == [b"B="]


def test_pwd_follows_the_working_directory():
    assert variables([b"PWD=/elsewhere"]) == [b"PWD=/work"]


def test_jobs_of_one_request_share_their_filtered_environment():
    environment = b"A=1\0DISPLAY=:0\0"
    assert spec(environment).environment is spec(environment, name="other").environment


def test_output_paths():
    program = spec(cwd=b"/100%/", array="1-2", output=b"o.%j.%a", error=b"/dev/null").program
    assert (program.output, program.error) == (b"/100%%/o.%j.%a", b"/dev/null")
    assert spec(output=b"log", error=b"/work/log").program.error is None
    assert spec(array="1-2", output=b"/log", append=True).program.output == b"/log"


def test_only_a_single_task_gets_input():
    assert spec(input="stream").program.input == "stream"
    assert spec(input="stream", array="1-2").program.input == "none"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"argv": []}, "no command"),
        ({"argv": [b""]}, "no command"),
        ({"argv": [b"echo", b"a\0b"]}, "NUL"),
        ({"argv": [b"x" * limits.JOB_BYTES]}, "over the limit of 4M"),
        ({"environment": b"A=" + b"x" * limits.JOB_BYTES}, "--clean-env"),
        ({"token": ""}, "--token"),
        ({"name": "a\nb"}, "--name.*control"),
        ({"name": "x" * 513}, "--name.*512"),
        ({"cwd": b"work"}, "--cwd.*starts with /"),
        ({"env": [b"A"]}, "--env.*KEY=VALUE"),
        ({"env": [b"=1"]}, "--env.*KEY=VALUE"),
        ({"env": [b"A=1\0B=2"]}, "--env.*NUL"),
        ({"variables": [(b"A", b"\0")]}, "NUL"),
        ({"array": "1-2", "each_node": True}, "--array and --each-node exclude"),
        ({"array": "1-2%2", "limit": 3}, "--limit says 3"),
        ({"nodes": 2, "limit": 1}, "together"),
        ({"nodes": 3, "node": ["a", "A", "b"]}, "3 hosts and --node allows 2"),
        ({"nodes": 2, "input": "pty"}, "--pty"),
        ({"array": "1-2", "output": b"log.%j"}, "--output.*put %t"),
        ({"each_node": True, "error": b"log.%%t"}, "--error.*put %t"),
        ({"each": [b"a\nb"], "output": b"log"}, "--output.*put %t"),
        ({"output": b"%A.log"}, "'%A' means nothing"),
        ({"output": b"logs/"}, "is a folder"),
        ({"each": []}, "no lines"),
        ({"each": [b"a\n\nb"]}, "item 2 is empty"),
        ({"each": [b"a", b"b"]}, "line break"),
        ({"each": items.pack([b"a"] * 1500 + [b"\0"])}, "item 1501 holds a NUL"),
        ({"each": [b"x" * 200_000]}, "item 1 is longer"),
        ({"each": items.pack([b"a"] * 1000) * 2001}, "2,000,000 lines"),
        ({"cpus": 0}, "--cpus"),
        ({"cpus": "1.5"}, "--cpus"),
        ({"cpus": 0.5, "binding": "linear"}, "whole cores"),
        ({"binding": "linear:1", "unpinned": True}, "--unpinned"),
        ({"memory": "0"}, "--memory"),
        ({"node": ["a,b"]}, "repeat the option"),
        ({"prefer": ["a=0"]}, "--prefer a"),
        ({"require": ["a=1", "a=2"]}, "--require.*both"),
        ({"resource": ["matlab"]}, "NAME=COUNT"),
        ({"time_limit": "0s"}, "--time-limit"),
        ({"lost_after": "9s"}, "at least 10s"),
        ({"retries": -1}, "--retries"),
        ({"priority": 2**63}, "--priority"),
        ({"after_ok": [0]}, "--after-ok"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UsageError, match=message):
        spec(**options)


def each(command):
    return spec(argv=list(map(os.fsencode, shlex.split(command))), each=[b"a"])


@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'cat {}'",
        "/usr/bin/bash -lc 'cat {}'",
        "bash -eo pipefail -c 'cat {}'",
        "bash -ceo pipefail 'cat {}'",
        "bash --norc --rcfile f -c -- 'cat {}'",
        "env -i A=1 nice -n 5 timeout 1h dash -c 'cat {}'",
        "busybox ash -c -x {}",
        "fish --command='cat {}'",
        "su - alice -c 'cat {}'",
        "flock /lock --command 'cat {}'",
        "env -S 'sh -c {}'",
        "env -i -S 'sh -c {}'",
        """sh -c 'exec "$@"' _ zsh -c 'cat {}'""",
    ],
)
def test_a_line_never_becomes_a_shells_code(command):
    with pytest.raises(UsageError, match="COVEY_ITEM"):
        each(command)


@pytest.mark.parametrize(
    "command",
    [
        """sh -c 'cat "$1"' _ {}""",
        "bash convert.sh -c {}",
        "gzip -c {}",
        "flock /lock gzip -c {}",
        "env A=1 sort -S {}",
    ],
)
def test_a_line_may_be_an_argument(command):
    assert each(command).items == (b"a",)


def test_a_command_of_countless_shells_is_still_judged():
    with pytest.raises(UsageError, match="COVEY_ITEM"):
        spec(argv=[b"sh", b"-o"] * 100_000 + [b"{}"], each=[b"a"])


WORDS = st.text(max_size=8) | st.text("aB=1,0 -:%.\0", max_size=8)
AMOUNTS = st.integers() | st.floats() | WORDS | st.sampled_from([2, 0.5, "all", "3", "1h", "2G"])
BYTES = st.binary(max_size=8) | st.sampled_from([b"/a", b"%t", b"A=b", b"sh", b"-c", b"{}", b"a\nb"])
FIELDS = {
    "nodes limit prefer_wait cpus memory gpus time_limit retries lost_after rerun_lost priority": AMOUNTS,
    "token name array binding cpu_level": WORDS | st.sampled_from(["1-9:2%3", "env linear", "Zen"]),
    "node prefer require resource": st.lists(WORDS | st.sampled_from(["a=1", "B=2"]), max_size=3),
    "argv each env": st.lists(BYTES, max_size=4),
    "cwd output error script": BYTES,
    "each_node unpinned hold clean_env append attached queue_anyway": st.booleans(),
    "umask script_at warn_signal": st.integers(),
    "after_ok after_any": st.lists(st.integers(), max_size=3),
    "window": st.tuples(st.integers(), st.integers()),
    "input": st.sampled_from(["stream", "pty"]),
    "variables": st.lists(st.tuples(BYTES, BYTES), max_size=2),
    "tags": st.dictionaries(WORDS, WORDS, max_size=2),
}
OPTION = st.one_of(
    st.tuples(st.just(name), values) for names, values in FIELDS.items() for name in names.split()
)


def test_the_fuzzer_knows_every_option():
    assert {name for names in FIELDS for name in names.split()} == set(JobOptions.__struct_fields__)


@settings(deadline=None, max_examples=400, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(OPTION, max_size=3), st.lists(BYTES, max_size=3))
def test_options_are_refused_or_give_a_job_that_survives_the_wire_and_the_rules(options, environment):
    try:
        job = spec(b"\0".join(environment), **dict(options))
    except UsageError as error:
        str(error).encode()
        return
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(job), type=JobSpec) == job
    assert to_spec(to_options(job), b"OTHER=1\0") == job
