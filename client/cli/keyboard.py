"""Standard input, and with `--pty` the terminal, on their way to a task."""

from __future__ import annotations

import _thread
import errno
import os
import select
import signal
import termios
import time
import tty

from ...protocol.errors import CoveyError
from ..blocking import BlockingLines, Cluster
from ..output import tell_keeper

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..records import JobInfo

_CHUNK_BYTES = 1 << 20  # the most that a keeper takes in one message
_BACKGROUND_CHECK_S = 0.25  # nothing tells a running process that it has been brought to the foreground


def window() -> tuple[int, int]:
    for descriptor in (0, 1, 2):
        if os.isatty(descriptor):
            rows, columns = termios.tcgetwinsize(descriptor)
            return rows or 24, columns or 80
    return 24, 80


def _read_chunk() -> bytes:
    """What there is, up to a chunk; nothing at the end. With SIGTTIN blocked, a background read gives EIO."""
    chunk = bytearray()
    while len(chunk) < _CHUNK_BYTES and select.select([0], [], [], 0 if chunk else None)[0]:
        try:
            data = os.read(0, _CHUNK_BYTES - len(chunk))
        except BlockingIOError:
            continue
        except OSError as error:
            if error.errno == errno.EBADF:  # nohup leaves it open for writing only
                break
            if error.errno != errno.EIO or not os.isatty(0):
                raise
            time.sleep(_BACKGROUND_CHECK_S)
            continue
        chunk += data
        if not data or os.isatty(0):  # A terminal reports its end only once.
            break
    return bytes(chunk)


class Keyboard:
    """Works in threads, so that a task that does not read never holds up its output."""

    def __init__(self, cluster: Cluster, job: JobInfo, on_error: Callable[[Exception], None]) -> None:
        self.job = job  # kept up to date by the caller
        self._cluster = cluster
        self._on_error = on_error
        self._settings: list[Any] | None = None

    def start(self, pty: bool) -> None:
        if pty and os.isatty(0):
            self._settings = termios.tcgetattr(0)
            tty.setraw(0, termios.TCSADRAIN)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGWINCH})
            self._in_thread(self._forward_window)
        self._in_thread(self._forward_input)

    def restore(self) -> None:
        if self._settings:
            try:  # noqa: SIM105 (contextlib is slow to import)
                termios.tcsetattr(0, termios.TCSADRAIN, self._settings)
            except termios.error:
                pass  # It has hung up.

    def _in_thread(self, work: Callable[[BlockingLines], None]) -> None:
        def guarded() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                work(BlockingLines(self._cluster.daemon))
            except (OSError, CoveyError) as error:
                self._on_error(error)

        _thread.start_new_thread(guarded, ())

    def _node(self) -> str:
        """Only the first attempt gets input, and it runs on the latest node: any before declined it."""
        return self.job.sites[-1].id

    def _forward_input(self, lines: BlockingLines) -> None:
        offset = 0
        while True:
            data = _read_chunk()
            message = {"op": "input", "key": self.job.key, "offset": offset, "data": data, "end": not data}
            if lines.advance(tell_keeper([message], self._node))[1]["closed"] or not data:
                return
            offset += len(data)

    def _forward_window(self, lines: BlockingLines) -> None:
        while True:
            rows, columns = window()
            resize = {"op": "resize", "key": self.job.key, "rows": rows, "columns": columns}
            receipt = {"op": "read", "key": self.job.key, "until": 0}  # a resize has no answer of its own
            lines.advance(tell_keeper([resize, receipt], self._node))
            signal.sigwait({signal.SIGWINCH})
