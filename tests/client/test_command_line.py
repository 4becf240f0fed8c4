"""The parts of the command that need no cluster."""

import os
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.cli import completion, help, main
from covey.client.cli.display import table_lines
from covey.client.cli.job_options import JOB_OPTIONS, job_keywords, list_lines
from covey.client.cli.jobs import grouped_reasons
from covey.client.cli.parsing import job_and_task, parse
from covey.client.cli.printing import print_output
from covey.client.cli.run import exit_code
from covey.client.cli.top import Picture
from covey.client.cli.wait import Progress
from covey.client.keywords import JobKeywords
from covey.client.local import divide
from covey.client.records import JobInfo, Output, Status
from covey.client.submission import _CONVERSIONS, encode_options
from covey.client.text import printable
from covey.protocol.errors import UsageError
from covey.protocol.local import JobOptions
from tests.cluster import COVEY, clean_environment


def parsed(name, *words):
    return parse(name, main.load(name), list(words))


def test_options_end_at_the_commands_first_word():
    arguments = parsed("run", "--node", "a", "--node=b", "--priority", "-5", "-n", "ls", "--name", "--", "-h")
    assert arguments.words == ["ls", "--name", "--", "-h"]
    assert arguments.values == {"node": ["a", "b"], "priority": ["-5"], "no_input": []}
    assert parsed("run", "--", "--odd").words == ["--odd"]
    assert parsed("tasks", "3", "--json").has("json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--cpu", "2", "x"], "did you mean --cpus?"),
        (["submit", "--memroy=2G", "x"], "did you mean --memory?"),
        (["submit", "--name"], "--name needs a value"),
        (["submit", "--name", "--wait", "x"], "--name needs a value"),
        (["submit", "--wait=1", "x"], "takes no value"),
        (["submit"], "needs COMMAND"),
        (["show", "1", "2"], "does not take '2'"),
        (["jar", "allow"], "needs DIGEST"),
        (["tasks", "--state", "done", "1"], "takes running or"),
        (["sumbit"], "did you mean submit?"),
        (["kill"], "did you mean cancel?"),
    ],
)
def test_wrong_usage_names_the_cause(words, message):
    with pytest.raises(UsageError) as raised:
        parsed(*words)
    assert message in str(raised.value)


@given(st.sampled_from(sorted(main.COMMANDS)), st.lists(st.text("-=n .a1é\x1b", max_size=6), max_size=4))
def test_any_words_parse_or_are_wrong_usage(name, words):
    try:
        operands = parsed(name, *words).words
        assert set(operands) <= set(words)
        assert all(job >= 0 for job, _ in map(job_and_task, operands))
    except UsageError:
        pass


@pytest.mark.parametrize("name", main.COMMANDS)
def test_every_command_has_help_with_examples(name):
    page = help.page(name)
    assert page.startswith(f"usage: covey {name}")
    assert "Examples:" in page
    assert all(flag in page for flag in main.load(name).by_flag)
    assert name in help.overview()


def test_options_agree_everywhere():
    on_the_wire = set(JobOptions.__struct_fields__) - {"argv"}
    assert set(_CONVERSIONS) == set(JobKeywords.__annotations__) == on_the_wire
    assert {option.name for option in JOB_OPTIONS} <= on_the_wire


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({"array": range(1, 241)}, {"array": "1-240:1"}),
        ({"array": range(10, 0, -3)}, {"array": "1-10:3"}),
        ({"array": {7, 2, 1}}, {"array": "1-2,7-7"}),
        ({"prefer": {"a": 10}, "node": "b"}, {"prefer": ["a=10"], "node": ["b"]}),
        ({"env": {"A": 1, "B": "\udcff"}, "name": None}, {"env": [b"A=1", b"B=\xff"]}),
        ({"name": "é\udcff"}, {"name": "é\\xff"}),
        ({"each": ["a", b"b", 3]}, {"each": [b"a\nb\n3"]}),
        ({"after_ok": "12", "after_any": 3}, {"after_ok": [12], "after_any": [3]}),
    ],
)
def test_python_forms(keywords, options):
    assert encode_options(keywords) == options


@pytest.mark.parametrize(
    "keywords",
    [
        {"array": range(0)},
        {"array": 5},
        {"each": "ab"},
        {"each": ["a\nb"]},
        {"each": ["a", ""]},
        {"each": []},
    ],
)
def test_forms_that_would_mislead_are_refused(keywords):
    with pytest.raises(UsageError, match=next(iter(keywords))):
        encode_options(keywords)


@pytest.mark.parametrize(
    "data",
    [
        b"a b\n\xff \n",
        b"a b\n\xff ",
        b"\xef\xbb\xbfa b\r\n\xff \r\n",
        b"\n\na b\n \t\n\r\n\xff \n\n",
        b"a b\r\xff \r",
    ],
)
def test_lists_as_people_save_them(data):
    assert list_lines(data) == [b"a b", b"\xff "]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\nb".encode("utf-16"), "is UTF-16"),
        (b"a\0b\0", "NUL"),
        (b"\n \n", "no lines"),
        (None, "cannot read"),
    ],
)
def test_lists_that_cannot_be_used(tmp_path, data, message):
    if data is not None:
        (tmp_path / "list").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        job_keywords(parsed("submit", "--each", str(tmp_path / "list"), "true"))


def test_stray_spaces_are_kept_and_mentioned(tmp_path, capfd):
    (tmp_path / "list").write_text("a\nb \n")
    assert job_keywords(parsed("submit", "--each", str(tmp_path / "list"), "true"))["each"] == [b"a", b"b "]
    assert "'b '" in capfd.readouterr().err


@given(st.binary() | st.text())
def test_any_text_becomes_printable(text):
    assert printable(text).isprintable()


def test_tables_show_escapes_as_text_and_align_wide_characters():
    rows = [("1", "\x1b[2J", "failed"), ("10", "日本", "running")]
    assert list(table_lines((">ID", "NAME", "STATE"), rows)) == [
        "ID  NAME     STATE",
        " 1  \\x1b[2J  failed",
        "10  日本     running",
    ]


def test_top_does_not_show_an_empty_queue_without_a_coordinator():
    picture = Picture()
    picture.status = Status({"cluster": "lab", "health": "down", "coordinator": None, "problems": []})
    assert "missing or out of date" in picture.lines(24, coloured=False)[1]


def test_top_counts_the_jobs_that_it_has_not_read():
    picture = Picture()
    totals = {"jobs": 1500, "tasks": {"running": 2, "queued": 7000, "held": 0, "failed": 9}}
    picture.status = Status({"cluster": "lab", "health": "down", "coordinator": "a", "problems": []})
    node = SimpleNamespace(name="a")
    picture.read_coordinator(
        SimpleNamespace(drive=lambda _: totals, usage=lambda: [node], jobs=lambda *_, **__: [])
    )
    lines = picture.lines(24, coloured=False)
    assert lines[1] == "unfinished jobs: 1,500  their tasks: 2 running, 7,000 queued"
    assert lines[-1] == "and 1,000 more"


def test_nodes_with_equal_reasons_are_grouped():
    nodes = {"x": ["is dead"]} | {f"n{number}": ["is full", "is hot"] for number in range(10)}
    assert grouped_reasons(nodes) == [
        "  n0, n1, n2, n3, n4, n5, n6, n7 and 2 more: is full; is hot",
        "  x: is dead",
    ]


def test_the_estimate_ignores_time_spent_in_the_queue():
    progress = Progress()
    assert "left" not in progress.line({"queued": 100}, 0, 100)
    for second in range(1, 21):
        line = progress.line({"succeeded": 2 * second, "queued": 100 - 2 * second}, 1000 + second, 100)
    assert line == f"[{'=' * 12:30}] 40/100  about 30s left  60 queued"


def test_labels_go_on_whole_lines(capfdbinary):
    pieces = [(1, b"a"), (2, b"x\ny"), (1, b"b\n\nc\n")]
    outputs = [Output({"task": task, "stream": "stdout", "node": "n", "data": data}) for task, data in pieces]
    print_output(outputs, {"stdout": 1}, "task")
    assert capfdbinary.readouterr().out == b"2: x\n1: ab\n1: \n1: c\n2: y\n"


def test_local_nodes_divide_the_cores():
    cores = [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert divide(cores, 3) == [[0, 1, 4, 5], [2, 6], [3, 7]]
    assert sorted(cpu for share in divide(cores, 5) for cpu in share) == list(range(8))
    assert divide([[0, 1]], 3) == [[0], [1], [0]]


def test_completion_candidates():
    assert "submit" in completion.candidates(["su"])
    assert "--follow" in completion.candidates(["logs", "--f"])
    assert list(completion.candidates(["jar", ""])) == ["allow", "revoke"]
    assert list(completion.candidates(["run", "--label-by", ""])) == ["task", "node"]
    assert not completion.candidates(["run", "ls", "-"])


def test_bash_completes():
    script = """
        source <(covey completion bash)
        COMP_WORDS=(covey submit --mem) COMP_CWORD=2
        _covey; echo "$COMPREPLY"
    """
    path = f"{os.path.dirname(COVEY[0])}:{os.environ['PATH']}"
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}) == b"--memory\n"


@pytest.mark.parametrize(
    ("words", "code"), [(["run", "true"], 125), (["submit", "true"], 1), (["status"], 1)]
)
def test_without_a_daemon(tmp_path, words, code):
    environment = clean_environment() | {"COVEY_DIR": str(tmp_path)}
    done = subprocess.run([*COVEY, *words], env=environment, capture_output=True, text=True, timeout=25)
    assert (done.returncode, done.stdout) == (code, "")
    assert done.stderr.startswith(f"covey: no covey daemon is running in {tmp_path}")


@pytest.mark.parametrize(
    ("state", "code", "signal", "expected"),
    [("failed", 7, None, 7), ("failed", None, 9, 137), ("cancelled", 0, None, 125), ("lost", None, 9, 125)],
)
def test_run_exits_as_its_task_did_unless_covey_failed(state, code, signal, expected):
    task = {"state": state, "exit_code": code, "signal": signal, "item": None}
    assert exit_code(JobInfo({"state": state, "sites": [], "failure": task})) == expected
