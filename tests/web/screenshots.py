"""Makes the pictures of docs/web.md: `python -m tests.web.screenshots`. Needs Chromium, tmux and Pillow.

The cluster is real. Its nodes share this machine, each with an imagined set of CPUs, and its tasks mostly
sleep.
"""

import contextlib
import io
import os
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

from covey.client import Cluster as Client
from tests.cluster import COVEY, Cluster, wait_until
from tests.web.browser import chromium, tab
from tests.web.serving import machine, serving

IMAGES = Path(__file__).parents[2] / "docs/images"
LARGEST_BYTES = 200_000
MACHINES = {"cpu": (4, (2, 16, 2), "256G"), "gpu": (2, (2, 12, 2), "384G"), "mem": (2, (4, 8, 2), "1T")}
PROGRAMS = {
    "work": 'exec sleep "$(($1 + COVEY_TASK * 7 % $1))"',
    "render": """
        echo "scene $1, frame $COVEY_TASK, on $COVEY_NODE with CPUs $COVEY_CPUSET"
        for pass in geometry shadows lighting; do sleep $((3 + COVEY_TASK * 5 % 6)); echo "$pass: done"; done
        if [ "$COVEY_TASK" = 7 ]; then echo "error: textures/hull_07.exr is missing" >&2; exit 3; fi
        echo "wrote frames/$COVEY_TASK.exr"
    """,
}
COLOURS = [
    (20, 23, 30),
    (244, 105, 111),
    (67, 192, 123),
    (234, 169, 65),
    (92, 150, 255),
    (198, 140, 255),
    (53, 201, 165),
    (220, 224, 232),
]
THEME = TerminalTheme((20, 23, 30), (220, 224, 232), COLOURS)
TERMINAL = """<body style="margin: 0"><pre style="display: inline-block; margin: 0; padding: 16px 20px;
font: 13px/1.5 'JetBrains Mono', monospace; font-variant-ligatures: none;
background: {background}; color: {foreground}">{code}</pre>"""


def save(name, png):
    """In full colour if that is small enough, and otherwise with a palette."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    path = IMAGES / f"{name}.png"
    image.save(path, optimize=True)
    if path.stat().st_size > LARGEST_BYTES:
        image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(path, optimize=True)
    assert path.stat().st_size <= LARGEST_BYTES


@contextlib.contextmanager
def farm(root):
    with Cluster(root) as cluster:
        for kind, (count, cpus, memory) in MACHINES.items():
            options = [
                *machine(root / kind, *cpus),
                "--memory",
                memory,
                "--cluster",
                "lab",
                "--label",
                f"kind={kind}",
            ]
            for number in range(1, count + 1):
                if cluster.nodes:
                    cluster.add(f"{kind}{number}", options)
                else:
                    cluster.define(f"{kind}{number}", [*options, "--expect", 1]).start()
        cluster.wait_ready()
        yield cluster


def submit_work(client, root):
    """Gives the job that the job's picture shows."""
    (root / "bin").mkdir()
    for name, text in PROGRAMS.items():
        (root / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (root / "bin" / name).chmod(0o755)

    def submit(name, command, pause=6, **options):
        job = client.submit(command, name=name, cwd="/", env={"PATH": f"{root}/bin:{os.defpath}"}, **options)
        time.sleep(pause)
        return job

    submit("nightly-build", ["work", 8], cpus=32, memory="32G")
    submit("train-resnet", ["work", 9000], nodes=2, cpus=32, memory="200G", require="kind=gpu")
    submit("cfd-wing", ["work", 9000], nodes=3, binding="linear:12", memory="96G", require="kind=cpu")
    submit("assemble-genome", ["work", 9000], binding="linear:20", memory="800G", node="mem1")
    submit("notebook", ["work", 9000], cpus=0.5, node="gpu2", pause=0)
    submit("striped-solver", ["work", 9000], binding="striding:8:2", memory="16G", node="cpu4")
    render = submit("render-harbour", ["render", "harbour.blend"], array="1-240%8", cpus=8, memory="12G")
    submit("encode-film", ["work", 60], after_any=render, cpus=16, pause=0)
    submit("align-reads", ["work", 15], array="1-900%12", cpus=6, memory="24G", pause=12)
    submit("monte-carlo", ["work", 20], array="1-600%14", cpus=4, memory="2G", pause=12)
    submit("train-larger", ["work", 9000], cpus=48, require="kind=gpu", pause=0)
    submit("backfill-2019", ["work", 60], array="1-365", hold=True, pause=0)
    client.drain("mem2")
    time.sleep(45)
    return render


def shoot_terminal(browser, node, name, size, steps):
    """Each step types a line, and waits for a text to show."""
    tmux = ["tmux", "-f", os.devnull, "-S", str(node.cluster.root / f"{name}.tmux")]
    environment = node.environment | {"PATH": f"{Path(COVEY[0]).parent}:{os.defpath}", "NO_COLOR": ""}

    def run(*words):
        return subprocess.check_output([*tmux, *map(str, words)], env=environment, cwd="/", text=True)

    run(
        "new-session", "-d", "-x", size[0], "-y", size[1], "PS1='${COVEY_NODE:+[$COVEY_NODE] }$ ' bash --norc"
    )
    try:
        wait_until(lambda: "$" in run("capture-pane", "-p"), "a prompt")
        for line, awaited in steps:
            run("send-keys", *(["C-z"] if line == "^Z" else [line, "Enter"]))
            wait_until(lambda awaited=awaited: awaited in run("capture-pane", "-p"), awaited)
        screen = run("capture-pane", "-p", "-e").rstrip()
    finally:
        run("kill-server")
    console = Console(record=True, width=size[0], file=io.StringIO())
    console.print(Text.from_ansi(screen), justify="left")
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        page.set_content(console.export_html(theme=THEME, code_format=TERMINAL, inline_styles=True))
        save(name, page.locator("pre").screenshot())


def shoot_terminals(browser, node):
    shoot_terminal(browser, node, "top", (104, 27), [("covey top", "align-reads")])
    steps = [
        ("covey run --pty --node cpu4 --cpus 2 bash --norc", "[cpu4] $"),
        ("echo job $COVEY_JOB has CPUs $COVEY_CPUSET; stty size", "18 80"),
        ("sh -c 'echo working; exec sleep 600'", "\nworking"),
        ("^Z", "Stopped"),
        ("bg", "' &"),
        ("kill %1; wait; exit 3", "\n$"),
        ("echo exit code $?", "exit code 3"),
    ]
    shoot_terminal(browser, node, "pty", (80, 18), steps)


def shoot_page(browser, link, job):
    with tab(browser, link, height=900, color_scheme="dark") as page:
        page.wait_for_selector(".queue td")
        page.wait_for_selector(".running td")
        page.wait_for_timeout(1500)
        save("web-cluster", page.screenshot(full_page=True))
        page.emulate_media(color_scheme="light")
        page.evaluate(f"location.hash = '#/job/{job}.7'")
        page.wait_for_selector(".log .stderr")
        save("web-job", page.screenshot(full_page=True))


def main():
    with tempfile.TemporaryDirectory() as folder, farm(Path(folder)) as cluster:
        node = cluster.nodes[0]
        with serving(node.dir) as web, Client(node.dir) as client, chromium() as browser:
            with tab(browser, web.link):  # With a page open, the chart gets a sample each second.
                job = submit_work(client, Path(folder))
                shoot_page(browser, web.next_link(), job.id)
            shoot_terminals(browser, node)


if __name__ == "__main__":
    main()
