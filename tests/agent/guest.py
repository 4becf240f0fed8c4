#!/usr/bin/env python3
"""Runs as root inside the systemd machine of `test_vm.py`. The checks run in order, on one installation."""

import json
import os
import shlex
import subprocess
import sys
import time
import traceback
from pathlib import Path

FOLDER = '/var/lib/co vey %h $HOME "x"'  # Unit files must take this as text.
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def sh(command, code=0):
    print(time.strftime("%T"), command[:100], flush=True)
    done = subprocess.run(command, shell=True, capture_output=True, text=True, input="", timeout=900)
    assert code is None or done.returncode == code, (
        f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    )
    return (done.stderr if code else done.stdout).strip()


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.3)
    return value


def tasks(job):
    return json.loads(sh(f"covey tasks --json {job}"))


def start_task(name, script, options=""):
    mark = Path(f"/tmp/{name}.pid")
    job = sh(f"covey submit {options} -- sh -c {shlex.quote(f'echo $$ >{mark}; {script}')}")
    return job, int(until(lambda: mark.exists() and mark.read_text()))


def unit(name, key):
    return sh(f"systemctl show --value -p {key} {name}")


def leftovers():
    return sh("pgrep -af 'covey[.](agent|coordinator)|^sleep 100[0-9]'", None)


@check
def a_root_install_refuses_code_that_others_can_write():
    sh("python3 -m venv --without-pip /opt/covey")
    Path("/opt/covey/lib/python3.11/site-packages/covey.pth").write_text("/mnt/share/site\n")
    for command in ("covey", "coveyd"):
        sh(f"sed '1c#!/opt/covey/bin/python' /mnt/share/site/bin/{command} >/usr/local/bin/{command}")
    sh("chmod +x /usr/local/bin/covey*; coveyd keygen /root/key; chown alice /opt/covey/lib")
    try:
        assert "/opt/covey/lib belongs to user" in sh("coveyd install --key-file /root/key --expect 1", 1)
        assert not os.path.exists("/etc/covey")
    finally:
        sh("chown root /opt/covey/lib")


@check
def install_starts_a_cluster():
    sh(f"coveyd install --key-file /root/key --expect 1 --listen 127.0.0.1 --dir {shlex.quote(FOLDER)}")
    assert sh("covey run echo hello") == "hello"
    assert sh("systemctl is-enabled covey covey-keeper").split() == ["enabled", "enabled"]
    assert sh("stat -c %a /etc/covey/cluster.key") == "600"
    assert "INFO" not in (log := sh("journalctl -u covey -o cat")) and "testvm listens on" in log, log


@check
def the_units_verify_cleanly():
    assert sh("systemd-analyze verify /etc/systemd/system/covey*.service 2>&1") == ""


@check
def a_task_outlives_a_restart_a_crash_and_a_repeated_install():
    job, pid = start_task("seven", "echo before; until [ -e /tmp/go ]; do sleep 1; done; echo after; exit 7")
    keeper = unit("covey-keeper", "MainPID")
    sh("systemctl restart covey")
    agent = unit("covey", "MainPID")
    sh(f"kill -9 {agent}")
    until(lambda: unit("covey", "MainPID") not in ("0", agent) and unit("covey", "SubState") == "running")
    sh("coveyd install --label rack=a")
    assert os.path.exists(f"/proc/{pid}") and unit("covey-keeper", "MainPID") == keeper
    sh(f"touch /tmp/go; covey wait {job}", 1)
    assert [(task["exit_code"], task["attempt"]) for task in tasks(job)] == [(7, 1)]
    assert sh(f"covey logs {job}") == "before\nafter"
    sh("covey run --require rack=a true")


@check
def a_memory_hog_is_named_and_its_neighbour_lives():
    neighbour, pid = start_task("neighbour", "exec sleep 1000", "--memory 64M")
    hog = sh("covey submit --memory 64M python3 -c 'x = b\"x\" * (400 << 20)'")
    sh(f"covey wait {hog}", 1)
    assert "memory" in tasks(hog)[0]["reason"], tasks(hog)
    assert os.path.exists(f"/proc/{pid}") and tasks(neighbour)[0]["state"] == "running"
    sh(f"covey cancel {neighbour}; covey wait {neighbour}", 1)


@check
def a_mask_is_exactly_the_grant_and_cannot_be_widened():
    widen = (
        "import os; a = os.sched_getaffinity; m = a(0); os.sched_setaffinity(0, range(8)); print(*m, *a(0))"
    )
    for options, expected in [("--binding explicit:0,1:1,0", [2, 3, 4, 5]), ("--cpus 3", None)]:
        job = sh(f"covey submit --wait {options} python3 -c {shlex.quote(widen)}")
        granted = tasks(job)[0]["cpus"]
        assert granted == expected if expected else len(granted) == 3, granted
        assert sorted(map(int, sh(f"covey logs {job}").split())) == sorted(granted * 2)


@check
def other_users_reach_the_socket_and_nothing_else():
    assert sh("runuser -u alice -- covey run id -un") == "alice"
    for name in set(os.listdir(FOLDER)) - {"covey.sock"}:
        sh(f"runuser -u alice -- test -r {shlex.quote(f'{FOLDER}/{name}')}", 1)
    assert "another user" in sh("runuser -u alice -- coveyd stop", 1)


@check
def a_crashed_keeper_is_replaced():
    job, pid = start_task("orphan", "exec sleep 1001")
    sh(f"kill -9 {unit('covey-keeper', 'MainPID')}")
    sh(f"covey wait {job}", 1)
    assert tasks(job)[0]["state"] == "lost" and not os.path.exists(f"/proc/{pid}")
    sh("covey run true")


@check
def stopping_the_service_leaves_no_process():
    job, _ = start_task("stubborn", "trap '' TERM; setsid sleep 1002 & exec sleep 1003")
    sh("systemctl stop covey-keeper")
    until(lambda: unit("covey", "ActiveState") == "inactive")
    assert (leftovers(), unit("covey-keeper", "ActiveState")) == ("", "inactive")
    sh("systemctl start covey")
    sh(f"covey wait {job}", 1)


@check
def after_coveyd_stop_the_service_stays_stopped():
    sh("covey run true; coveyd stop")
    until(lambda: {unit(name, "ActiveState") for name in ("covey", "covey-keeper")} == {"inactive"})
    assert leftovers() == ""


@check
def a_user_installs_a_node_that_serves_nobody_else():
    uid = sh("id -u alice")
    sh(f"loginctl enable-linger alice; systemctl start user@{uid}")
    folder = "/home/alice/.local/state/covey/testvm"
    alice = f"runuser -u alice -- env HOME=/home/alice XDG_RUNTIME_DIR=/run/user/{uid} COVEY_DIR={folder}"
    sh(f"{alice} coveyd keygen /home/alice/key")
    sh(f"{alice} coveyd install --user --key-file /home/alice/key --expect 1 --listen 127.0.0.1:7800")
    assert sh(f"{alice} covey run id -un") == "alice"
    assert "runs as alice" in sh(f"COVEY_DIR={folder} covey run true", 125)
    sh(f"{alice} coveyd uninstall --user --purge")
    assert leftovers() == "" and not os.path.exists(folder)


@check
def uninstall_removes_everything():
    sh("systemctl start covey; coveyd uninstall --purge")
    assert leftovers() == "" and sh("find /etc -name '*covey*'") == "" and not os.path.exists(FOLDER)


if __name__ == "__main__":
    os.chdir("/tmp")
    os.environ |= {"COVEY_DIR": FOLDER, "PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}
    for function in CHECKS:
        try:
            function()
        except Exception:
            traceback.print_exc()
            print(sh("journalctl -t covey -t covey-keeper -t systemd -n 30", None))
            sys.exit(1)
        print("passed", function.__name__, flush=True)
