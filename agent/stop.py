"""`coveyd stop`."""

import contextlib
import os
import select
import signal
import time
from pathlib import Path

from ..protocol import sockets
from ..protocol.errors import CoveyError
from . import folder as folders
from .keeper.handle import STOP_PATIENCE_S, stop_keeper

STOP_SIGNAL = signal.SIGUSR1
_PATIENCE_S = STOP_PATIENCE_S + 20


def stop(folder: Path) -> bool:
    """Returns once nothing of that node is left. Gives whether anything ran."""
    try:
        if not (folder / folders.AGENT_LOCK).exists():
            if folder.is_dir():
                return False
            raise CoveyError(f"there is no node at {folder}; give the --dir that `coveyd run` was given")
        ran, deadline = False, time.monotonic() + _PATIENCE_S
        while (lock := folders.lock(folder / folders.AGENT_LOCK, 0.02)) is None:
            ran |= _stop_agent(folder, deadline)
    except PermissionError:
        raise CoveyError(f"the node at {folder} belongs to another user; stop it as that user") from None
    try:
        os.close(folders.lock_coordinator(folder))
        return stop_keeper(folder / folders.KEEPER) or ran
    finally:
        os.close(lock)


def _stop_agent(folder: Path, deadline: float) -> bool:
    """False if it does not listen: it is just starting or ending."""
    if time.monotonic() > deadline:
        raise CoveyError(f"the daemon at {folder} did not stop within {_PATIENCE_S:g} s; see its log")
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError, ProcessLookupError):
        with sockets.connect(folder / sockets.LOCAL_SOCKET) as connection:
            if not (pid := sockets.peer(connection)[0]):
                raise CoveyError(f"the daemon at {folder} runs in another container; stop it from there")
        with open(os.pidfd_open(pid), "rb", buffering=0) as agent:
            signal.pidfd_send_signal(agent.fileno(), STOP_SIGNAL)
            signal.pidfd_send_signal(agent.fileno(), signal.SIGCONT)
            select.select([agent], [], [], max(0.0, deadline - time.monotonic()))
        return True
    return False
