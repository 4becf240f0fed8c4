"""Replays the commands that were recorded on a real Grid Engine, in order, as two users.

Where covey departs on purpose, `DEPARTURES` edits the recorded text; docs/grid-engine.md lists each.
"""

import grp
import json
import os
import pwd
import re
import shlex
import tempfile
from pathlib import Path

import pytest

from tests.cluster import Cluster, wait_until
from tests.grid_engine.lab import Lab, machine
from tests.host.machines import DATA

RECORDED = DATA / "grid_engine_output"
USERS = {"alice": "games", "bob": "bin"}  # system accounts, with names as long as the recorded ones
SCRIPTS = {"sleep.sh": "exec sleep 600", "ok.sh": "exit 0", "fail.sh": "exit 3", "killed.sh": "kill -9 $$"}
INCIDENTAL = [
    (r"\d\d/\d\d/\d{4} \d\d:\d\d:\d\d", "TABLE-TIME"),
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "XML-TIME"),
    (r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}", "LONG-TIME"),
    (r"\b\d{10}\b", "EPOCH"),
    (r"\b[01]\.\d{5}\b", "PRIORITY"),
    (r"(lx-\w+ ) +\d+( +2 +8 +16)(?: +[-\d.KMGT]+){5}$", r"\1NCPU\2 FIGURES"),
    (r"(name='(?:num_proc|load_avg|mem_\w+|swap_\w+)'>)[^<]+", r"\1FIGURE"),
    (r"(BI    0/)(\d+)/(\d+)( +)", lambda m: f"{m[1]}{'ALL' if m[2] == m[3] else m[2]}/SLOTS@{len(m[0])} "),
    (r"(SLOTS@\d+ )[\d.]+ +lx", r"\1LOAD lx"),
    (r"lx-a(md|rm)64", "lx-ARCH"),
    (r"^((?:ru_\w+|cpu|mem|io|iow|maxvmem) +)[\d.]+[KMG]?(Bs|B|s)? *$", r"\1FIGURE\2"),
    (r"^([ug]id: +)\d+|(<JB_[ug]id>)\d+", r"\1\2ID"),
]


def without(pattern):
    return lambda text: re.sub(pattern, "", text, flags=re.MULTILINE)


def replacing(old, new):
    return lambda text: text.replace(old, new)


def held_last(text):
    lines = text.replace("hr ", "r  ").splitlines(keepends=True)
    return "".join(lines[:-3] + sorted(lines[-3:]))


_PRIVATE_OR_ABSENT = without(
    r"^(sge_o_(home|path|shell|workdir|host)|env_list|mail_list|jid_successor_list|usage +\d+):.*\n"
)
_OWN_WORDS = without(r"(?s)(?<=^scheduling info:).*")
DEPARTURES = {
    **dict.fromkeys(("qstat_j_running", "qstat_j_array", "qstat_j_pending"), _PRIVATE_OR_ABSENT),
    "qstat_after_qhold": held_last,
    "qhost_topology": replacing("ScttcttCTTCTTSCTTCTTCTTCTT", "scttcttcttcttScttctTCTTCTT"),
    "qacct_j_deleted": replacing("137                  (Killed)", "143                  (Terminated)"),
    "qdel_no_argument": replacing("SGE 8.1.9\n", ""),
}
# Grid Engine's XML for one job is a dump of its own records. covey has the elements that describe the job.
XML_PATHS = {
    *("JB_job_number", "JB_submission_time", "JB_owner", "JB_account", "JB_job_name", "JB_script_file"),
    *("JB_cwd", "JB_priority", "JAT_status", "JAT_task_number", "JAT_start_time", "RN_min", "MES_message"),
}


def normal(text):
    for pattern, replacement in INCIDENTAL:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return _OWN_WORDS(text)


def acting_as(name):
    """The right to read stays, since Python and covey may be installed in root's home."""
    user, reading = pwd.getpwnam(name), "+dac_read_search"
    ids = f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups"
    return ["setpriv", *ids, f"--inh-caps={reading}", f"--ambient-caps={reading}"]


def compare(case, done, home):
    def translated(text):
        text = DEPARTURES.get(case["name"], str)(text).replace("/home/alice", str(home))
        text = text.replace("staff", grp.getgrgid(pwd.getpwnam(USERS["alice"]).pw_gid).gr_name)
        return normal(re.sub("alice|bob", lambda match: USERS[match[0]], text))

    expected = translated((RECORDED / case["stdout_file"]).read_text() if case["stdout_file"] else "")
    found = normal(done.stdout)
    if case["name"] == "qsub_sync_array":  # in the order in which they happen to end
        expected, found = sorted(expected.splitlines()), sorted(found.splitlines())
    if case["name"] == "qstat_xml_j_running":
        assert set(re.findall(r"<(\w+)>", found)) >= XML_PATHS
        rest = iter(expected.splitlines())
        assert all(line in rest for line in found.split("<SME_")[0].splitlines()[:-1]), found
    else:
        assert found == expected, case["name"]
    assert (done.stderr, done.returncode) == (translated(case["stderr"]), case["exit_code"]), case["name"]


@pytest.mark.root
@pytest.mark.skipif(not RECORDED.exists(), reason="needs ../shared")
def test_output_and_exit_codes_are_grid_engines():
    cases = json.loads((RECORDED / "index.json").read_text())
    with tempfile.TemporaryDirectory() as folder, Cluster(root := Path(folder)) as cluster:
        os.chmod(root, 0o777)
        # Job 1 binds two cores, which reserves four CPUs. With seven more, the same tasks run as recorded.
        (node,) = cluster.start(1, [*machine(root / "machine", 2, 4, 2), "--cpuset", "0-10"])
        lab = Lab(node, root)
        for name, body in SCRIPTS.items():
            lab.write(name, f"#!/bin/sh\n{body}\n")
        wait_until(lambda: node.members()["node1"]["heartbeat"]["load_average"] is not None)
        for case in cases:
            with lab.client() as client:
                if case["name"] == "qstat_plain":
                    wait_until(lambda: sum(job.counts["running"] for job in client.jobs()) == 8)
                if case["name"] == "qsub_sync_ok":
                    client.wait_all(range(1, 8), 60)
            words = shlex.split(case["command"].replace("-u bob", f"-u {USERS['bob']}"))
            compare(case, lab.run(*words, code=None, prefix=acting_as(USERS[case["user"]])), root)
    assert len(cases) == 69
