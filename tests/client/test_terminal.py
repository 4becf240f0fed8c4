"""The command on a real pseudo-terminal."""

import contextlib
import os
import select
import subprocess
import termios

from tests.cluster import COVEY, PATIENCE_S, wait_until


class Terminal:
    def __init__(self, node, words):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (30, 100))
        self.settings = termios.tcgetattr(self.slave)
        self.screen = b""
        self._seen = 0
        environment = node.environment | {"TERM": "xterm", "NO_COLOR": "", "PS1": "ready> "}
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = subprocess.Popen(["setsid", "--ctty", *words], env=environment, **ends)

    def type(self, keys):
        os.write(self.master, keys)

    def expect(self, text):
        while (at := self.screen.find(text, self._seen)) < 0:
            assert select.select([self.master], [], [], PATIENCE_S)[0], f"no {text!r} in {self.screen!r}"
            self.screen += os.read(self.master, 65536)
        self._seen = at + len(text)


@contextlib.contextmanager
def terminal(node, *words):
    opened = Terminal(node, words)
    try:
        yield opened
    finally:
        opened.process.kill()
        opened.process.wait()
        os.close(opened.master)
        os.close(opened.slave)


def test_pty_gives_a_shell_with_window_size_and_job_control(node, client):
    with terminal(node, *COVEY, "run", "--pty", "--node", "node2", "bash", "--norc") as shell:
        shell.expect(b"ready> ")
        shell.type(b"stty size\r")
        shell.expect(b"30 100")
        termios.tcsetwinsize(shell.master, (40, 120))
        shell.type(b'until [ "$(stty size)" = "40 120" ]; do sleep 0.02; done; echo re""sized\r')
        shell.expect(b"resized")
        shell.type(b"sh -c 'echo sle\"\"eping; exec sleep 60'\r")
        shell.expect(b"sleeping")
        shell.type(b"\x1a")
        shell.expect(b"Stopped")
        shell.type(b"kill -9 %1; wait -f %1; exit 3\rexit 3\r")
        assert shell.process.wait(PATIENCE_S) == 3
        assert termios.tcgetattr(shell.slave) == shell.settings


def test_run_in_the_background_leaves_the_keyboard_alone(node, client):
    with terminal(node, "bash", "--norc") as shell:
        shell.type(f"{COVEY[0]} run sh -c 'echo sta\"\"rted; read line; echo got $line' &\r".encode())
        shell.expect(b"started")
        shell.type(b"echo mi''ne; jobs; fg\r")
        shell.expect(b"mine")
        shell.expect(b"Running")
        shell.type(b"yours\r")
        shell.expect(b"got yours")


def test_run_says_why_it_waits(node, client):
    with terminal(node, *COVEY, "run", "--queue-anyway", "--gpus", "99", "true") as run:
        run.expect(b"covey: job ")
        run.type(b"\x03")
        assert run.process.wait(PATIENCE_S) == 130
    assert not list(client.jobs())


def test_wait_draws_a_bar(node, client, gate):
    job = client.submit(["sh", "-c", f"[ $COVEY_TASK = 1 ] || {gate.wait}"], array=[1, 2])
    with terminal(node, *COVEY, "wait", str(job.id)) as wait:
        wait.expect(b"] 1/2  1 running")
        gate.open()
        assert wait.process.wait(PATIENCE_S) == 0


def test_top_is_live(node, client):
    with terminal(node, *COVEY, "top", "--interval", "0.1s") as top:
        top.expect(b"node3")
        job = client.submit(["sleep", "60"], name="<b>nap</b>")
        top.expect(b"<b>nap</b>")
        wait_until(lambda: job.show().state == "running")
        top.expect(b"\x1b[34mrunning")
        top.type(b"q")
        top.expect(b"\x1b[?1049l")
        assert top.process.wait(PATIENCE_S) == 0
        assert termios.tcgetattr(top.slave) == top.settings
