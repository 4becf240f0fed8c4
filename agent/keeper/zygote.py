"""Forks shepherds. It is small and has never seen a job, so a shepherd inherits nothing of anybody's.

The keeper runs it while there is work, with a packet socket as standard input. It exits when that closes.
"""

import gc
import os
import resource
import signal
import socket
import sys

import msgspec

from ...protocol.heap import return_large_blocks
from . import processes
from .orders import Hatch
from .shepherd import Shepherd

_OPEN_FILES = 1024  # what select() can watch; a task may raise it to the hard limit


def _reset_inheritance(mark: int) -> None:
    """Give tasks a clean start. Signals are blocked, not ignored, since `posix_spawn` can undo that."""
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard), hard))
    os.closerange(3, min(hard, 1 << 20))
    if os.getpriority(os.PRIO_PROCESS, 0) < 0:
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    os.chdir("/")
    processes.mark_descendants(mark)


def _hatch(request: Hatch, orders: int, news: int) -> None:
    """Fork twice, so that the keeper adopts the shepherd and hears when it stops or dies."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        if not os.fork():
            os.dup2(1, 0)  # /dev/null, in place of the zygote's socket
            Shepherd(request, orders, news).serve()
    except Exception:
        sys.excepthook(*sys.exc_info())  # pyright: ignore[reportArgumentType]
    finally:
        os._exit(0)


def main() -> None:
    _reset_inheritance(int(sys.argv[1]))
    processes.set_name(b"covey-zygote")
    return_large_blocks(spare=4 << 20)
    keeper = socket.socket(fileno=0)
    gc.freeze()  # A collection in a shepherd would copy every page.
    while True:
        message, descriptors, _, _ = socket.recv_fds(keeper, 1 << 16, 2)
        if not message:
            return
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        _hatch(msgspec.msgpack.decode(message, type=Hatch), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
