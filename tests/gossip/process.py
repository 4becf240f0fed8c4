"""Gossip alone as a process. It prints its view, as a line of JSON, whenever that changes."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import uvloop

from .hosts import KEY, Host, until


class Process:
    def __init__(self, name, host, prefix=(), **options):
        self.name = name
        self.view = {"states": {}, "addresses": {}, "problems": [], "cluster_id": None}
        self.deaths = {}  # when each member was first called dead
        command = [*prefix, sys.executable, "-m", __name__, json.dumps([name, host, options])]
        self.popen = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.popen.stdout as lines:
            for line in lines:
                self.view = json.loads(line)
                for name, state in self.view["states"].items():
                    if state == "dead":
                        self.deaths.setdefault(name, time.monotonic())

    def alive(self):
        return sorted(name for name, state in self.view["states"].items() if state == "alive")

    async def says(self, words):
        await until(lambda: any(words in problem for problem in self.view["problems"]), words)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


async def main(name, address, options):
    options["join"] = tuple(map(tuple, options.get("join", ())))
    host = Host(name, address, options.pop("key", KEY.decode()).encode(), **options)

    def show(*_):
        members = host.gossip.members()
        view = {
            "states": host.states(),
            "addresses": {member.name: member.host for member in members},
            "problems": host.gossip.problems(),
            "cluster_id": host.gossip.cluster_id,
        }
        print(json.dumps(view), flush=True)

    host.on_change = show
    await host.start()
    while not host.task.done():
        await asyncio.wait([host.task], timeout=1)
        show()
    host.task.result()


if __name__ == "__main__":
    uvloop.run(main(*json.loads(sys.argv[1])))
