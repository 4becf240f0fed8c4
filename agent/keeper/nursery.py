"""Where shepherds come from, and how what they leave behind is cleared away."""

import contextlib
import glob
import hashlib
import logging
import os
import signal
import socket
import sys
import time

import msgspec

from . import processes
from .contain import Cgroups
from .member import PIPE_BYTES, Member
from .orders import Hatch
from .scratch import remove_tree
from .stdio import widen

log = logging.getLogger(__name__)

SHEPHERD_LIFE_S = 30.0
_PREDECESSOR_PATIENCE_S = 5.0
_ZYGOTE_PATIENCE_S = 5.0


class Nursery:
    def __init__(self, folder: str, cgroups: Cgroups | None) -> None:
        # By inode, so that a copy of a node's folder has no claim on the original's tasks.
        status = os.stat(folder)
        identity = hashlib.blake2b(b"%d %d" % (status.st_dev, status.st_ino), digest_size=7).hexdigest()
        self._mark = 1 << 60 | int(identity, 16)
        self._scratch = f"{_temporary_folder()}/covey-{identity[:8]}-"
        self._cgroups = cgroups
        self._zygote: socket.socket | None = None

    def kill_predecessors_tasks(self) -> None:
        """One that outlasts SIGKILL is stuck in the kernel, and will never run its own code again."""
        give_up_at = processes.now() + _PREDECESSOR_PATIENCE_S
        while processes.now() < give_up_at:
            census = processes.Census()
            marked = (each for each in census.all if processes.is_marked(each.pid, self._mark))
            left = [each for each in census.families(marked) if not each.dead and each.pid != os.getpid()]
            if not left:
                break
            log.warning("killing %d processes that the last keeper left", len(left))
            processes.send(left, signal.SIGKILL)
            time.sleep(0.02)

    def scratch_folders(self, pid: int | None = None) -> list[bytes]:
        """Of one shepherd, or of all."""
        return glob.glob(os.fsencode(glob.escape(self._scratch) + (f"{pid}-*" if pid else "*")))

    def remove_scratch(self, pid: int) -> None:
        for path in self.scratch_folders(pid):
            remove_tree(path)

    def _start_zygote(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "covey.agent.keeper.zygote", str(self._mark)],
                {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
                ],
            )
        ours.settimeout(_ZYGOTE_PATIENCE_S)
        self.stop_zygote()
        self._zygote = ours
        return ours

    def stop_zygote(self) -> None:
        if self._zygote:
            self._zygote.close()
            self._zygote = None

    def hatch(self, user: str) -> Member:
        """It can be given orders at once, though it does not exist yet."""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            cell = self._cgroups.new_cell() if self._cgroups else None
            if cell:
                undo.callback(cell.remove)
            orders, their_orders = (end.detach() for end in socket.socketpair())
            undo.callback(os.close, orders)
            theirs.callback(os.close, their_orders)
            news, their_news = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
            undo.callback(os.close, news)
            theirs.callback(os.close, their_news)
            os.set_blocking(orders, False)
            widen(news, PIPE_BYTES // 2)
            request = [msgspec.msgpack.encode(Hatch(user, cell and cell.path, self._scratch))]
            try:
                socket.send_fds(self._zygote or self._start_zygote(), request, [their_orders, their_news])
            except OSError:
                socket.send_fds(self._start_zygote(), request, [their_orders, their_news])
            undo.pop_all()
        return Member(user, orders, news, processes.now() + SHEPHERD_LIFE_S, cell)


def _temporary_folder() -> str:
    """The daemon's TMPDIR, unless the tasks' users could not write there."""
    chosen = os.environ.get("TMPDIR", "")
    with contextlib.suppress(OSError):
        if os.path.isabs(chosen) and (os.geteuid() != 0 or os.stat(chosen).st_mode & 0o1007 == 0o1007):
            return chosen
    return "/tmp"
