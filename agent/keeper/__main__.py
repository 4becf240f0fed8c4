"""`python -m covey.agent.keeper FOLDER [--delegated]`: run the keeper that keeps its state in FOLDER.

`--delegated` says that its cgroup is its own to manage, which systemd before 251 does not show.
"""

import asyncio
import fcntl
import logging
import os
import resource
import sys

import msgspec
import uvloop

from ...protocol.errors import CoveyError
from ...protocol.heap import return_large_blocks
from . import processes
from .daemon import Estate, Keeper, found


def _resume(descriptor: int) -> Estate:
    with open(descriptor, "rb") as file:
        estate = msgspec.msgpack.decode(file.read(), type=Estate)
    shepherds = (each for member in estate.members for each in (member.orders, member.news))
    for inherited in (estate.lock, estate.listener, *shepherds):
        os.set_inheritable(inherited, False)
    return estate


def _start(folder: str, delegated: bool) -> Estate:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.closerange(3, min(most, 1 << 20))
    os.umask(0o022)
    os.makedirs(folder, 0o700, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"covey keeper: another keeper is using {folder}")
    return found(folder, lock, delegated)


async def _run(folder: str, estate: Estate) -> None:
    await Keeper(folder, estate).run()


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        sys.exit(__doc__)
    logging.basicConfig(format="%(asctime)s keeper: %(message)s")
    processes.set_name(b"covey-keeper")
    return_large_blocks(2 << 20, spare=8 << 20)  # Output passes a megabyte at a time.
    folder, option = os.path.abspath(arguments[0]), "".join(arguments[1:])
    try:
        if option.startswith("--resume="):
            estate = _resume(int(option.partition("=")[2]))
        elif option in ("", "--delegated"):
            estate = _start(folder, bool(option))
        else:
            sys.exit(__doc__)
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(_run(folder, estate))
    except (OSError, CoveyError) as error:
        sys.exit(f"covey keeper: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
