"""The commands against a real cluster."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import msgpack
import pytest

import covey.client
from covey.client.grid_engine import link, rows
from covey.protocol import limits
from tests.client.test_startup import ALLOWED
from tests.cluster import wait_until

SLEEP = ("-b", "y", "exec sleep 600")


def test_the_script_is_copied_and_its_output_named_as_in_grid_engine(lab):
    (lab.home / "work/logs").mkdir(parents=True)
    lab.write(
        "work/job.sh", b'\xef\xbb\xbf#$ -h -cwd\r\n#$ -e "logs"\r\n[[ $1 ]] && echo "$1|$PWD"; echo e >&2\r\n'
    )
    done = lab.run("qsub", "job.sh", "a b", cwd=lab.home / "work")
    id = int(re.fullmatch(r'Your job (\d+) \("job.sh"\) has been submitted\n', done.stdout)[1])
    (lab.home / "work/job.sh").unlink()
    assert (lab.states()[id], done.stderr) == ("hqw", "")
    lab.run("qrls", id)
    assert lab.wait(id).succeeded
    assert (lab.home / f"work/job.sh.o{id}").read_text() == f"a b|{lab.home}/work\n"
    assert (lab.home / f"work/logs/job.sh.e{id}").read_text() == "e\n"
    assert id not in lab.states()


def test_an_array_from_standard_input_with_a_long_name(lab):
    name = "n[1]." + "x" * 251
    body = "echo $JOB_NAME $SGE_TASK_ID $SGE_TASK_FIRST $SGE_TASK_LAST $SGE_TASK_STEPSIZE"
    id = lab.submit("-N", name, "-t", "2-5:2", "-j", "y", "-", input=body)
    assert lab.wait(id).succeeded
    found = {path.name: path.read_text() for path in lab.home.iterdir()}
    assert found == {f"{name[:230]}.o{id}.{task}": f"{name} {task} 2 4 2\n" for task in (2, 4)}


@pytest.mark.parametrize("carried", [False, True])
def test_the_environment(lab, carried):
    lab.write("env.sh", '#!/bin/bash\nexport HOSTS="$(cat $PE_HOSTFILE)" ME=$0; env -0')
    outer = {"INFO": '{"a": "b,c"}\n', "JOB_ID": "999", "SGE_TASK_ID": "4", "NSLOTS": "9"}
    text = lab.output(*["-V"] * carried, "-pe", "smp", 2, "-q", "long.q", "env.sh", env=outer)
    found = dict(entry.split("=", 1) for entry in text.split("\0")[:-1])
    expected = {
        "JOB_ID": found["COVEY_JOB"],
        "JOB_NAME": "env.sh",
        "SGE_TASK_ID": "undefined",
        "NSLOTS": "2",
        "QUEUE": "long.q",
        "HOSTNAME": "node2",
        "PE": "smp",
        "RESTARTED": "0",
        "ENVIRONMENT": "BATCH",
        "TMP": found["TMPDIR"],
        "JOB_SCRIPT": found["ME"],
        "SGE_O_WORKDIR": str(lab.home),
        "SGE_STDOUT_PATH": f"{lab.home}/out.{found['COVEY_JOB']}",
        "HOSTS": "node2 2 all.q@node2 UNDEFINED",
        "INFO": outer["INFO"] if carried else None,
    }
    assert {name: found.get(name) for name in expected} == expected
    assert {"HOME", "USER", "PATH"} <= found.keys()


def test_a_job_can_submit_a_job(lab):
    inner = int(lab.output("-b", "y", "qsub -terse -cwd -o inner.'$HOSTNAME' -j y -b y 'echo $JOB_ID'"))
    node = lab.wait(inner).sites[0].name
    assert (lab.home / f"inner.{node}").read_text() == f"{inner}\n"


def test_queues_labels_and_resources(lab):
    id = lab.submit("-h", "-q", "none.q,long.q", "-l", "rack=7,ssd,licence=2", *SLEEP)
    needs = lab.show(id).needs
    assert needs["labels"] == [["long.q", "queue"], ["rack", "7"], ["ssd", "true"]]
    assert needs["resources"] == [["licence", 2]]
    other = lab.submit("-h", *SLEEP)
    assert (list(lab.states("-q", "long.q")), list(lab.states("-q", "all.q"))) == ([id], [other])
    lab.run("qrls", id)
    wait_until(lambda: lab.show(id).running)
    assert re.search(rf"long.q@node2 .* 0/1/8 .*\n +{id} ", lab.run("qstat", "-f", "-ne").stdout)
    assert re.search(r"long.q +\S+ +1 +0 +7 +8 ", lab.run("qstat", "-g", "c").stdout)
    assert "hc:licence=0.000000" in lab.run("qhost", "-F", "licence", "-h", "node2").stdout
    assert "unknown queue" in lab.run("qsub", "-w", "n", "-q", "x.q", *SLEEP, code=1).stderr
    assert "-w n" in lab.run("qsub", "-pe", "smp", 99, *SLEEP, code=1).stderr


def test_holds_on_names_and_on_ended_and_unknown_jobs(lab):
    ended, first = (
        lab.submit("-b", "y", "false"),
        lab.submit("-h", "-N", "step1", "-t", "1-2", "-b", "y", "false"),
    )
    lab.wait(ended)
    by_name = lab.submit("-hold_jid", "step*", "-b", "y", "true")
    by_id = lab.submit("-hold_jid", f"{ended},99999,{first}.1-2:1,nobody", "-b", "y", "true")
    assert lab.show(by_name).waiting_for == lab.show(by_id).waiting_for == [first]
    assert lab.states("-s", "h")[by_name] == "hqw"
    lab.run("qrls", "step1")
    assert lab.wait(by_name).succeeded
    assert lab.wait(by_id).succeeded


def test_qdel_acts_on_all_that_it_can_and_forgives_ended_jobs(lab):
    with lab.client() as client:
        ids = [job.id for job in client.submit_many([["true"]] * 99, hold=True)]
    array = lab.submit("-h", "-t", "1-12", *SLEEP)
    assert len(lab.run("qdel", 99999, *ids, code=1).stdout.splitlines()) == 100
    assert lab.run("qdel", "-u", "root", ids[0]).stdout == f"job {ids[0]} has already ended\n"
    lab.run("qdel", f"{array}.2-12:4,{array}.1", array, "-t", "11-20")
    held = lab.show(array).held
    assert [task for part in rows.ranges(held) for task in part] == [3, 4, 5, 7, 8, 9]
    assert "does not exist" in lab.run("qdel", f"{array}.13", code=1).stdout
    lab.run("qdel", f'Your job-array {array}.1-12:1 ("a,b") has been submitted')
    assert not lab.states("-s", "h")


def test_qdel_reaches_tasks_beyond_the_ranges_that_qstat_shows(lab):
    id = lab.submit("-h", "-t", "1-2100", *SLEEP)
    lab.run("qdel", f"{id}.1-2100:2")
    lab.run("qdel", f"{id}.2-2100:2")
    assert lab.show(id).counts["cancelled"] == 2100
    lab.run("qdel", f"{id}.3000-3010:2", code=1)


def test_notify_warns_and_a_deleted_job_is_no_success(lab):
    lab.write("job.sh", "trap 'echo warned; exit 0' USR2; touch up; sleep 600 & wait")
    id = lab.submit("-notify", "-o", "out", "job.sh")
    wait_until((lab.home / "up").exists)
    assert lab.run("snakemake-status", id).stdout == "running\n"
    lab.run("qdel", id)
    lab.wait(id)
    assert (lab.home / "out").read_text() == "warned\n"
    assert re.search(r"^failed +100 .*\nexit_status +137", lab.run("qacct", "-j", id).stdout, re.MULTILINE)
    assert lab.run("snakemake-status", id).stdout == "failed\n"


def test_ended_jobs_are_zombies_and_a_failed_launch_stays_in_sight(lab):
    good, broken = lab.submit("-N", "good", "-b", "y", "true"), lab.submit("-o", "/no/such/file", *SLEEP)
    homeless = lab.submit("-wd", "/no/such/folder", *SLEEP)
    for id in good, broken, homeless:
        lab.wait(id)
    states = lab.states()
    assert (states.get(good), states[broken], states[homeless]) == (None, "Eqw", "Eqw")
    assert "cannot write to /no/such/file" in lab.run("qstat", "-j", broken).stdout
    assert lab.run("qdel", broken).stdout.endswith(f" has deleted job {broken}\n")
    assert (broken in lab.states(), homeless in lab.states()) == (False, True)
    lab.run("qdel", "*")
    assert not lab.states()
    listed = ElementTree.fromstring(lab.run("qstat", "-xml", "-s", "psrz").stdout).iter("job_list")
    zombies = {int(job.findtext("JB_job_number")) for job in listed if job.get("state") == "zombie"}
    assert {good, broken} <= zombies
    assert lab.run("snakemake-status", f'Your job {good} ("x") has been submitted').stdout == "success\n"
    assert lab.run("snakemake-status", 99999).stdout == "failed\n"
    assert f"jobnumber    {good} " in lab.run("qacct", "-j", "goo*", "-d", 1).stdout
    lab.run("qacct", "-j", "good", "-e", "200001010000", code=1)
    assert lab.run("qacct", "-o").stdout.startswith("OWNER")


def test_an_interrupted_sync_deletes_its_job(lab):
    with lab.spawn("qsub", "-terse", "-sync", "y", *SLEEP) as process:
        id = int(process.stdout.readline())
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 1
    assert lab.wait(id).state == "cancelled"


def test_names_stay_text(lab):
    script = lab.write("\x1b[2J <b>&\"'\n.sh", "true")
    done = lab.run("qsub", "-h", "-P", "\x1b]0;", "-t", "1-2", script)
    id, name = int(done.stdout.split()[2].partition(".")[0]), "\\x1b[2J <b>&\"'\\n.sh"
    assert f'("{name}")' in done.stdout
    assert lab.states()[id] == "hqw"
    names = ElementTree.fromstring(lab.run("qstat", "-xml").stdout).iter("JB_name")
    assert name in [each.text for each in names]
    assert (
        ElementTree.fromstring(lab.run("qstat", "-xml", "-j", id).stdout).findtext(".//JB_job_name") == name
    )
    lab.run("qrls", id)
    shown = [lab.run("qdel", "\x1b[2J", code=1), lab.run("qsub", "-\x1b[2J", code=2)]
    lab.wait(id)
    shown += done, lab.run("qacct", "-j", id), lab.run("qstat", "-r", "-s", "z")
    assert all("\\x1b" in each.stdout + each.stderr for each in shown)
    assert not any("\x1b" in each.stdout + each.stderr for each in shown)


def test_the_locale_does_not_change_a_name(lab):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert lab.output(env=ascii_only, input="#$ -N café\necho $JOB_NAME") == "café\n"


def test_a_queue_longer_than_a_page_is_listed_whole(lab):
    with lab.client() as client:
        jobs = client.submit_many([["true"]] * (limits.OVERVIEW_ROWS + 1), hold=True, clean_env=True)
    lines = lab.run("qstat", "-s", "h").stdout.splitlines()[2:]
    assert [int(line.split()[0]) for line in lines] == [job.id for job in jobs]


def test_without_a_daemon_qstat_fails_and_snakemake_waits(lab):
    nowhere = {"COVEY_DIR": str(lab.home)}
    for words in (), ("-xml",):
        done = lab.run("qstat", *words, env=nowhere, code=1)
        assert (done.stdout, "no covey daemon" in done.stderr) == ("", True)
    assert lab.run("snakemake-status", 1, env=nowhere).stdout == "running\n"


def test_link_replaces_only_its_own_files(lab):
    for _ in range(2):
        lab.node.covey("grid-engine", "link", lab.home / "new/bin")
    assert len(os.listdir(lab.home / "new/bin")) == 8
    lab.write("qstat", "real")
    assert "another program" in lab.node.covey("grid-engine", "link", lab.home, check=False).stderr
    assert ((lab.home / "qstat").read_text(), (lab.home / "qsub").exists()) == ("real", False)


def test_link_with_a_blank_in_the_interpreters_path(tmp_path, monkeypatch):
    (tmp_path / "my env").symlink_to(sys.prefix)
    monkeypatch.setattr(
        sys, "executable", str(tmp_path / "my env" / Path(sys.executable).relative_to(sys.prefix))
    )
    link.link(tmp_path / "bin")
    assert subprocess.check_output([tmp_path / "bin/qsub", "-help"]).startswith(b"usage: qsub")


# Without `site`, as in tests/client/test_startup.py.
PROGRAM = """
import os, sys
sys.path.append(sys.argv[1])
import msgpack
before = set(sys.modules)
sys.modules["covey"] = covey = type(sys)("covey")
covey.__path__ = [sys.argv[2]]
from covey.client.grid_engine.main import run
code = run(sys.argv[3], sys.argv[4:])
print(*set(sys.modules) - before, file=sys.stderr)
sys.exit(code)
"""


def test_qsub_and_qdel_import_as_little_as_covey_submit(lab):
    lab.write("job.sh", "#$ -h -N held -l h_rt=60,h_vmem=1G -pe smp 2 -V -cwd\n")
    folders = Path(msgpack.__file__).parents[1], Path(covey.client.__file__).parents[1]
    for words in ["qsub", "job.sh"], ["qdel", "held"]:
        command = [sys.executable, "-S", "-c", PROGRAM, *folders, *words]
        done = subprocess.run(command, env=lab.environment, cwd=lab.home, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert {name for name in done.stderr.split() if ".grid_engine" not in name} <= ALLOWED | {"pwd"}
