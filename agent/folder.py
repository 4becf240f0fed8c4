"""A node's folder: its lock, and the file `node` that holds its identity and what it remembers.

That file is `COVEYNODE`, one byte of format version, a CRC-32 of the rest, then `State` in msgpack.
"""

import asyncio
import fcntl
import os
import secrets
import shutil
import stat
import time
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from ..protocol import sockets
from ..protocol.cluster import View
from ..protocol.errors import CoveyError
from . import durable
from .gossip.settings import Remembered

AGENT_LOCK = "agent.lock"
COORDINATOR_LOCK = "coordinator.lock"
KEEPER = "keeper"
COORDINATOR = "coordinator"

_STATE = "node"
_MAGIC = b"COVEYNODE"
_VERSION = 1
_AGENT_EXIT_S = 2.0
_COORDINATOR_EXIT_S = 15.0
_RETRY_S = 5.0


class State(msgspec.Struct, frozen=True):
    node: str
    path: bytes  # where the folder was, so that a copy can find its original
    gossip: Remembered
    view: View | None = None
    voter_names: dict[str, str] = {}  # by id, to say after a power cut which hosts are missing


def encode(state: State) -> bytes:
    body = msgspec.msgpack.encode(state)
    return _MAGIC + bytes([_VERSION]) + zlib.crc32(body).to_bytes(4) + body


def read_state(folder: Path) -> State:
    path, start = folder / _STATE, len(_MAGIC) + 1
    data = path.read_bytes()
    if data.startswith(_MAGIC) and zlib.crc32(data[start + 4 :]).to_bytes(4) == data[start : start + 4]:
        if (version := data[start - 1]) != _VERSION:
            raise CoveyError(f"{path} has format {version}, which this covey cannot read; upgrade covey")
        try:
            return msgspec.msgpack.decode(data[start + 4 :], type=State)
        except msgspec.DecodeError:
            pass
    raise CoveyError(f"{path} is damaged; {_start_afresh(folder)}")


def _start_afresh(folder: Path) -> str:
    return f"run `coveyd stop`, move {folder} away and start again, and this host joins as a new node"


def lock(path: Path, patience: float) -> int | None:
    """A descriptor that holds the lock, or None if it stays taken. Gives a holder time to exit."""
    handle = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return handle
        except BlockingIOError:
            if time.monotonic() >= deadline:
                os.close(handle)
                return None
            time.sleep(0.01)


def lock_coordinator(folder: Path) -> int:
    """A coordinator inherits this lock, so no second one opens the ledger while an orphan exits."""
    if (handle := lock(folder / COORDINATOR_LOCK, _COORDINATOR_EXIT_S)) is None:
        raise CoveyError(f"an earlier coordinator still uses {folder}; end that `covey.coordinator` process")
    return handle


def purge(folder: Path) -> None:
    """Remove a stopped node's state, and nothing else that its folder may hold."""
    for name in (COORDINATOR, f"{COORDINATOR}.removed", KEEPER):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    for name in (_STATE, sockets.LOCAL_SOCKET, COORDINATOR_LOCK, AGENT_LOCK):
        (folder / name).unlink(missing_ok=True)
    if not any(folder.iterdir()) and not folder.is_mount() and not folder.is_symlink():
        folder.rmdir()


def _prepare(path: Path) -> None:
    """All users may pass through a root daemon's folder to its socket. What else it holds is private."""
    passage = 0o011 if os.geteuid() == 0 else 0
    if not os.path.lexists(path):
        path.mkdir(0o700, parents=True, exist_ok=True)
        durable.sync_folder(path.parent)
    facts = path.stat()
    if not stat.S_ISDIR(facts.st_mode):
        raise CoveyError(f"{path} is not a folder; give another --dir")
    if facts.st_uid != os.geteuid() or facts.st_mode & stat.S_ISVTX:
        raise CoveyError(f"{path} belongs to another user or to all; give --dir a folder of this user's own")
    path.chmod(stat.S_IMODE(facts.st_mode) & ~0o022 | passage)


class Folder:
    """Opening it takes its locks, for as long as this process lives."""

    def __init__(self, path: Path, on_trouble: Callable[[], None] = lambda: None) -> None:
        self.path = path
        self.trouble: str | None = None  # why the state cannot be written
        self.on_trouble = on_trouble
        self._writing = asyncio.Lock()
        self._retry: asyncio.Task[None] | None = None
        try:
            _prepare(path)
            self._lock = self._lock_agent()
            self.coordinator_lock = lock_coordinator(path)
            self.state = self._stored = self._load()
        except OSError as error:
            raise CoveyError(f"cannot use the folder {path}: {error.strerror}; give another --dir") from None

    def close(self) -> None:
        os.close(self.coordinator_lock)
        os.close(self._lock)

    def _lock_agent(self) -> int:
        if (handle := lock(self.path / AGENT_LOCK, _AGENT_EXIT_S)) is None:
            holder = (self.path / AGENT_LOCK).read_text(errors="replace").strip()
            raise CoveyError(
                f"another coveyd (process {holder}) is using {self.path}; "
                "stop it with `coveyd stop`, or give another --dir"
            )
        note = f"{os.getpid():<10}\n".encode()  # Always as long, so it needs no new block on a full disk.
        os.pwrite(handle, note, 0)
        return handle

    def _load(self) -> State:
        if (self.path / _STATE).exists():
            return read_state(self.path)
        if (self.path / COORDINATOR).exists():
            raise CoveyError(
                f"{self.path} has a ledger but has lost its identity; {_start_afresh(self.path)}"
            )
        state = State(secrets.token_hex(8), os.fsencode(self.path.resolve()), Remembered())
        durable.replace(self.path / _STATE, encode(state))
        return state

    def original(self) -> Path | None:
        """The folder that this one is a copy of, if that is still there."""
        earlier = Path(os.fsdecode(self.state.path))
        try:
            copied = not earlier.samefile(self.path) and read_state(earlier).node == self.state.node
        except (OSError, CoveyError):
            return None
        return earlier if copied else None

    async def claim(self) -> None:
        """Note where the folder is now."""
        await self.update(path=os.fsencode(self.path.resolve()))

    async def store(self, **changes: object) -> None:
        """Change the state durably, or raise OSError and leave it as it was."""
        await asyncio.shield(self._write(changes))

    async def update(self, **changes: object) -> None:
        """Change the state now, and make that durable. A failing disk shows in `trouble`."""
        self.state = msgspec.structs.replace(self.state, **changes)
        if _essence(self.state) != _essence(self._stored) and not self.trouble:
            await asyncio.shield(self._try_write())

    async def _try_write(self) -> None:
        try:
            await self._write({})
        except OSError:
            return

    async def _write(self, changes: dict[str, object]) -> None:
        async with self._writing:
            state = msgspec.structs.replace(self.state, **changes)
            try:
                await asyncio.to_thread(durable.replace, self.path / _STATE, encode(state))
            except OSError as error:
                self._set_trouble(f"it cannot write to {self.path}: {error.strerror}")
                raise
            self._stored = state
            self.state = msgspec.structs.replace(self.state, **changes)
            self._set_trouble(None)

    def _set_trouble(self, trouble: str | None) -> None:
        if trouble != self.trouble:
            self.trouble = trouble
            self.on_trouble()
        if trouble and not self._retry:
            self._retry = asyncio.create_task(self._mend())

    async def _mend(self) -> None:
        while self.trouble:
            await asyncio.sleep(_RETRY_S)
            await self._try_write()
        self._retry = None


def _essence(state: State) -> object:
    """What is worth a sync. The rest of a View is told again by the next leader."""
    view = state.view
    decided = view and (view.term, view.voters, view.coordinators, view.digests)
    return state.path, state.gossip, state.voter_names, decided
