"""Runs the health script."""

import asyncio
import contextlib
import errno
import os
import signal
import subprocess
from pathlib import Path

from ...protocol.needs import without_controls
from ...protocol.units import format_duration, format_size

TIMEOUT_S = 30.0
OUTPUT_BYTES = 1 << 20
QUOTE_CHARS = 200
_LINGER_S = 1.0  # for output, after the script itself has exited


class _Run(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = bytearray()
        self.over = asyncio.Event()  # it exited, or printed too much
        self.closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.output) <= OUTPUT_BYTES:
            self.output += data
        if len(self.output) > OUTPUT_BYTES:
            self.over.set()

    def process_exited(self) -> None:
        self.over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def check(script: Path, timeout_s: float = TIMEOUT_S) -> str | None:
    """Why the node is unhealthy, or None."""
    try:
        transport, run = await asyncio.get_running_loop().subprocess_exec(
            _Run,
            script,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"},
            start_new_session=True,
        )
    except OSError as error:
        return f"the health script {script} cannot be run: {_advice(script, error)}"
    try:
        await _wait(run.over, timeout_s)
        if (code := transport.get_returncode()) is not None:
            await _wait(run.closed, _LINGER_S)
    finally:
        if not run.closed.is_set():
            with contextlib.suppress(OSError):
                os.killpg(transport.get_pid(), signal.SIGKILL)
            await _wait(run.closed, _LINGER_S)
        transport.close()
    return _verdict(bytes(run.output), code, timeout_s)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _verdict(output: bytes, code: int | None, timeout_s: float) -> str | None:
    lines = [line.strip() for line in output.decode("utf-8-sig", errors="replace").splitlines()]
    if error := next((line for line in lines if line.startswith("ERROR")), None):
        return f"the health script says: {_quoted(error)}"
    if len(output) > OUTPUT_BYTES:
        return f"the health script printed more than {format_size(OUTPUT_BYTES)}; make it print less"
    if code is None:
        return f"the health script did not finish within {format_duration(timeout_s)}"
    if code == 0:
        return None
    ending = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
    last = next(filter(None, reversed(lines)), None)
    return f"the health script {ending}" + (f": {_quoted(last)}" if last else "")


def _quoted(line: str) -> str:
    return without_controls(line[:QUOTE_CHARS].replace("\t", " ")) + "..." * (len(line) > QUOTE_CHARS)


def _advice(script: Path, error: OSError) -> str:
    if not os.path.exists(script):
        return "there is no such file; create it, or correct --health-script"
    if error.errno in (errno.ENOENT, errno.ENOEXEC):
        return "its first line must be #! and a program that exists, with no Windows line ending"
    if error.errno == errno.EACCES:
        return "it is not executable; use chmod +x"
    return error.strerror or str(error)
