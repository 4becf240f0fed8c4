"""From a script and a command line to job options, without a cluster."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.client import CoveyError
from covey.client.grid_engine import flags, script, translate
from covey.client.grid_engine.console import Exit
from covey.client.grid_engine.control import _common
from covey.client.grid_engine.qsub import read_request
from covey.client.grid_engine.resources import Demand
from covey.client.records import NodeUsage

CLEAN = b'#!/bin/bash -e\n#$ -N job\n\n# words\n#$ -l h_rt=0:10:00 -v A=1\necho hi\n#$ -o "my out"\n'
HOSTS = [NodeUsage({"name": name, "labels": [], "resources": []}) for name in ("a1", "a2", "B1")]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SGE_ROOT", raising=False)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def converted(request, command, content):
    job, demand = translate.Job(request, command, content), Demand(request, lambda: HOSTS)
    queue, hosts = demand.placement(checked=False)
    return demand.options | job.options(demand.slots, queue, "/ge") | hosts | {"argv": job.argv}


def options(line="", content=b"true\n", command="job.sh"):
    with open("job.sh", "wb") as file:
        file.write(content)
    return converted(*read_request(shlex.split(f"{line} {command}")))


def test_directives_are_read_to_the_end_of_the_script(home):
    found = options(content=CLEAN)
    assert (found["argv"], found["script_at"], found["script"]) == (["/bin/bash", "-e", "job.sh"], 2, CLEAN)
    assert (found["name"], found["time_limit"], found["env"]["A"]) == ("job", 600, "1")
    assert (found["output"], found["error"]) == (f"{home}/my out", f"{home}/job.e%j")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"\n", b"\r\n", 2),
        b"\xef\xbb\xbf" + CLEAN,
        b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    ],
)
def test_line_ends_and_a_byte_order_mark_change_nothing(saved):
    assert options(content=saved) == options(content=CLEAN)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"#!/bin/bash -e", b"\n #! /bin/bash\t-e "),
        (b"#$ -N job", b'#$\t-N  "job"  # it\'s the name'),
        (b"#$ -N job", b"#$-N 'job'\n#$\n#$HOME/bin/old -x\n##$ -N other"),
        (b"#$ -N job", "#$\u00a0-N\u00a0job".encode()),
        (b"h_rt=0:10:00", b'h_rt="0:10:00"'),
        (b"-v A=1", b'-v "A=1"'),
        (b"-v A=1", b"-v A=2, A='1'"),
        (b'"my out"', b"my' 'out"),
    ],
)
def test_quotes_blanks_and_comments_change_nothing(old, new):
    assert options(content=CLEAN.replace(old, new)) | {"script": CLEAN} == options(content=CLEAN)


def test_binary_data_in_a_script_stays_as_it_is():
    content = b"#!/bin/sh\ntail -n +3 $0 | gunzip; exit\n\x1f\x8b\0\r\n"
    assert options(content=content)["script"] == content


@pytest.mark.parametrize(
    ("line", "content", "argv"),
    [
        ("-S /bin/zsh", b"#!/bin/sh\ntrue", ["/bin/zsh", "job.sh"]),
        ("", b"#!/usr/bin/env -S python -u\n", ["/usr/bin/env", "-S python -u", "job.sh"]),
        ("", b"true", ["/bin/bash", "job.sh"]),
        ("-b y -S /bin/sh", b"", ["/bin/sh", "-c", "job.sh"]),
        ("-b y -shell n", b"", ["job.sh"]),
    ],
)
def test_the_interpreter(line, content, argv):
    assert options(line, content)["argv"] == argv


def test_later_sources_win_and_lists_add_up(home, tmp_path, monkeypatch):
    (tmp_path / "default/common").mkdir(parents=True)
    (tmp_path / "default/common/sge_request").write_text("# the site's\n-p -1 -N site -l h_rt=5 -v S=1\n")
    (home / ".sge_request").write_bytes(b"-p -2\r\n-v U=1\r\n")
    (tmp_path / "more").write_text("-v M=1")
    monkeypatch.setenv("SGE_ROOT", str(tmp_path))
    found = options("-N given -l h_rss=1G -@ more", b"#$ -N script -l h_rt=7\n#$ -soft -l h_rt=1\n")
    assert (found["name"], found["priority"], found["time_limit"], found["memory"]) == (
        "given",
        -2,
        7,
        1 << 30,
    )
    assert {"S", "U", "M"} <= found["env"].keys()
    assert options("-clear")["priority"] == 0
    assert options("-C %%", b"#$ -N no\n%% -N yes\n")["name"] == "yes"
    assert options("-C ''", b"#$ -bogus\n")["name"] == "site"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"cpus": 1, "unpinned": True, "memory": None, "clean_env": True, "append": True}),
        ("-pe smp 4 -l h_vmem=1G", {"cpus": 4, "memory": 4 << 30}),
        ("-l slots=4 -l h_rss=100M,mem_free=100M", {"cpus": 4, "memory": 100 << 20}),
        ("-w e -m e -l h_vmem=12G,mem_req=12G", {"memory": 12 << 30, "queue_anyway": False}),
        ("-pe mpi 2-8 -l mf=1.5g", {"cpus": 2, "memory": 1_500_000_000}),
        ("-l h_rt=48:00:00,h_vmem=INFINITY", {"time_limit": 172800, "memory": None}),
        ("-l h_rt=::90,s_rt=60", {"time_limit": 60, "warn_signal": 10}),
        ("-notify -r y -h -p -5", {"warn_signal": 12, "rerun_lost": 5, "hold": True, "priority": -5}),
        ("-t 2-9:3 -tc 2", {"array": range(2, 10, 3), "limit": 2}),
        ("-binding env linear:2", {"binding": "env linear:2", "unpinned": False}),
        ("-l h=a1|A2 -q all.q@a2,all.q@b1", {"node": ["a2"]}),
        ("-q *@a*", {"node": ["a1", "a2"], "require": {}}),
        ("-l hostname=!(a1|a2)", {"node": ["b1"]}),
        ("-l h=a*&!a2", {"node": ["a1"]}),
        (
            "-soft -l h=a1,gpu=1 -q all.q@a2 -hard -l gpu=2",
            {"prefer": ["a1", "a2"], "node": None, "gpus": "2"},
        ),
        (
            "-q long.q -l ssd,licence=1",
            {"require": {"long.q": "queue", "ssd": "true"}, "resource": {"licence": 1}},
        ),
        ("-l excl=true,arch=lx-arm64", {"cpus": "all", "cpu_level": "aarch64"}),
        ("-now y -now n -i /dev/null -R y -w n", {"queue_anyway": True}),
        ("-o /dev/null -e /x/ -t 1-2 -N a%b", {"output": "/dev/null", "error": "/x/a%%b.e%j.%t"}),
        (
            "-wd /w -o '$JOB_NAME.${JOB_ID}.$TASK_ID.$HOSTNAME.$X%' -j y",
            {"error": "/w/job.sh.%j.undefined.%n.$X%%"},
        ),
        ("-o :/a:b", {"output": "/a:b"}),
    ],
)
def test_flags_become_options(line, expected):
    found = options(line)
    assert {name: found[name] for name in expected} == expected


def test_variables(monkeypatch):
    monkeypatch.setenv("MINE", "a,b")
    line = shlex.join(["-v", "MINE,A='1,2',B=it's", "-v", 'J={"a":1},NSLOTS=9'])
    found = options(line, b'#$ -v C="x, y",D=\n')["env"]
    expected = {"MINE": "a,b", "A": "1,2", "B": "it's", "J": '{"a":1}', "C": "x, y", "D": "", "NSLOTS": "1"}
    assert {name: found[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "content", "named"),
    [
        *((flag, b"true", flag) for flag in ("-a 01011200", "-ar 3", "-ckpt x", "-i in", "-now y", "-w v")),
        *((flag, b"true", flag) for flag in ("-jsv x", "-pty y", "-verify", "-masterq q", "-o host:/x")),
        ("", b"#$ -dl 01011200", "-dl"),
        ("-l h_cpu=10", b"true", "h_cpu"),
        ("-l h_rt=10:00", b"true", "h_rt"),
        ("-l h_vmem=lots", b"true", "h_vmem"),
        ("-q all.q@@group", b"true", "@group"),
        ("-l h=c*", b"true", "no host"),
        ("-v A=1,2", b"true", "quote"),
        ("-t 5-1", b"true", "-t"),
        ("-pe smp 0", b"true", "slots"),
        ("-p 2000", b"true", "-p"),
        ("", b'\n#$ -N "open\n', "line 2 of job.sh"),
        ("", b"#$ -j maybe\n", "y or n"),
        ("", b"#$ -cwd here\n", '"here"'),
        ("", "#!/bin/sh\n".encode("utf-16"), "UTF-8"),
        ("", b"\x7fELF\2\1", "-b y"),
        ("", b"\r\n", "empty"),
        ("-@ loop", b"true", "nested"),
    ],
)
def test_refusals_name_their_cause(line, content, named):
    with open("loop", "w") as file:
        file.write("-@ loop")
    with pytest.raises((Exit, CoveyError)) as caught:
        options(line, content)
    assert named in getattr(caught.value, "message", str(caught.value))


WORDS = "-N -l -v -t -tc -p -pe -q -o -S -wd -soft -binding -j -clear y smp env h_rt= h= arch= $JOB_NAME"
PIECES = st.sampled_from([*WORDS.split(), *"10-:,.=\"'#$%@!()|&*[~G\0\r\t²٣\udcff   ", "\n#$ "])
FLAGS = st.sampled_from(
    ["-N", "-l", "-v", "-t", "-p", "-pe smp", "-q", "-o", "-wd", "-l h=", "-l h_rt=", "-l mf="]
)
LINES = st.tuples(FLAGS, st.lists(PIECES, max_size=8)).map(
    lambda pair: f"#$ {pair[0]}{'' if pair[0][-1] == '=' else ' '}{''.join(pair[1])}\n"
)


@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(LINES, max_size=2))
def test_any_directives_give_options_or_a_message(lines):
    content = script.clean("".join(lines).encode(errors="surrogateescape"))
    try:
        request = flags.Request([flags.from_text(content, "#$", "job.sh")])
        found = converted(request, ["job.sh"], content)
    except (Exit, CoveyError):
        return
    assert found["name"].isprintable()
    assert found["output"].startswith("/")
    assert found["cpus"] == "all" or found["cpus"] >= 1


@given(st.lists(st.text(max_size=6).filter(lambda word: '"' not in word), max_size=4))
def test_quoted_words_come_back(words):
    assert script.split(" ".join(f'"{word}"' for word in words)) == words


RANGES = st.builds(range, st.integers(0, 30), st.integers(0, 90), st.integers(1, 12))


@given(RANGES, RANGES)
def test_the_tasks_that_two_ranges_share(one, other):
    assert list(_common(one, other)) == [index for index in one if index in other]
