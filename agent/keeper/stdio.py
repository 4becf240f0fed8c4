"""A task's standard input and output, on the shepherd's side."""

import contextlib
import fcntl
import os
import termios

from ...protocol.grants import Run
from ...protocol.streams import STDERR, STDOUT, Input, Resize
from .spawn import fill, open_output, placeholders

CHUNK_BYTES = 256 << 10
_PIPE_BYTES = 64 << 10


def widen(pipe: int, size: int) -> None:
    with contextlib.suppress(OSError):  # A user's pipes have a quota.
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, size)


def _wishes(run: Run) -> object:
    return run.program.input, run.program.output, run.program.error


class Inlet:
    """Passes a client's input on to the task. Input may come before the task does."""

    def __init__(self, window: tuple[int, int]) -> None:
        self.descriptor: int | None = None
        self.offset = 0  # how much the task has been given
        self.closed = False
        self._window = window
        self._pending = memoryview(b"")
        self._ending = False
        self._terminal = False
        self._hung_up = False

    @property
    def ready(self) -> bool:
        """Whether `pump` has something to do."""
        return self.descriptor is not None and (bool(self._pending) or self._ending)

    @property
    def drained(self) -> bool:
        return self.closed or not (self._pending or self._ending)

    @property
    def hung_up(self) -> bool:
        return self._terminal and self._hung_up

    def connect(self, descriptor: int, terminal: bool) -> None:
        self.descriptor, self._terminal = descriptor, terminal
        os.set_blocking(descriptor, False)
        self._resize()

    def take(self, message: Input | Resize | None) -> None:
        if message is None:
            self._ending = self._hung_up = True
        elif isinstance(message, Resize):
            self._window = message.rows, message.columns
            self._resize()
        elif not self.closed and not self._ending:
            known = self.offset + len(self._pending) - message.offset
            if known >= 0:
                self._pending = memoryview(bytes(self._pending) + message.data[known:])
                self._ending = message.end

    def pump(self) -> None:
        if self.descriptor is None:
            return
        try:
            if self._pending:
                written = os.write(self.descriptor, self._pending)
                self.offset += written
                self._pending = self._pending[written:]
            if self._ending and not self._pending:
                if self._terminal:
                    os.write(self.descriptor, b"\x04\x04")  # The first may only finish a line.
                self.close()
        except BlockingIOError:
            pass
        except OSError:
            self.close()

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        self.descriptor, self.closed, self._pending = None, True, memoryview(b"")

    def _resize(self) -> None:
        if self._terminal and self.descriptor is not None:
            rows, columns = (min(max(size, 0), 0xFFFF) for size in self._window)
            termios.tcsetwinsize(self.descriptor, (rows, columns))


class Stdio:
    """The descriptors of the present task.

    The shepherd keeps the writing ends open too. So a pipe never reports its end, which would wake the
    shepherd once more for each task, and a terminal outlasts a program that reopens it.
    """

    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # our descriptor for each of the task's
        self.terminal: bytes | None = None
        self.outlets: dict[int, int] = {}  # the stream that each descriptor carries
        self._kept: list[int] = []
        self._lent: list[int] = []
        self._untouched_for: object = None

    def serves(self, run: Run) -> bool:
        """Pipes that a task left as they were serve the next task of its grant."""
        return self._untouched_for == _wishes(run) and all(map(os.get_blocking, self.streams.values()))

    def open(self, run: Run, index: int, node: str, inlet: Inlet | None) -> None:
        self.close()
        output, error = run.program.output, run.program.error
        if output or error:
            values = placeholders(run, index, node)
            output, error = output and fill(output, values), error and fill(error, values)
        if inlet and run.program.input == "pty":
            return self._open_terminal(inlet)
        if inlet:
            reading, writing = os.pipe()
            self._lent.append(reading)
            widen(writing, CHUNK_BYTES)
            inlet.connect(writing, terminal=False)
            self.streams[0] = reading
        first = self._open_stream(STDOUT, output, run)
        shared = output is not None and error in (None, output)
        second = first if shared else self._open_stream(STDERR, error, run)
        self.streams[1], self.streams[2] = first, second
        self._untouched_for = None if self._lent else _wishes(run)
        return None

    def spawned(self) -> None:
        while self._lent:
            os.close(self._lent.pop())

    def read(self, outlet: int) -> bytes:
        self._untouched_for = None
        try:
            data = os.read(outlet, CHUNK_BYTES)
        except OSError:
            return b""
        if len(data) == _PIPE_BYTES:
            widen(outlet, CHUNK_BYTES)
        return data

    def close(self) -> None:
        self.spawned()
        while self._kept:
            os.close(self._kept.pop())
        self.outlets.clear()
        self.streams, self.terminal, self._untouched_for = {}, None, None

    def _open_stream(self, stream: int, path: bytes | None, run: Run) -> int:
        if path is not None:
            file = open_output(path, run)
            (self._kept if path == b"/dev/null" else self._lent).append(file)
            return file
        reading, writing = os.pipe()
        self._kept += reading, writing
        os.set_blocking(reading, False)
        self.outlets[reading] = stream
        return writing

    def _open_terminal(self, inlet: Inlet) -> None:
        ours, theirs = os.openpty()
        self._kept += ours, theirs
        self.outlets[ours] = STDOUT
        inlet.connect(os.dup(ours), terminal=True)
        self.terminal, self.streams = os.fsencode(os.ttyname(theirs)), {1: 0, 2: 0}
