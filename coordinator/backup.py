"""Hands out a snapshot of the job table in parts."""

import asyncio
import os
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from ..protocol import local
from ..protocol.errors import CoveyError, UnavailableError
from ..protocol.views import BackupPart
from .requests.operations import require_operator

_PART_BYTES = 4 << 20
_KEPT_S = 300.0
_AT_ONCE = 4


class Backups:
    def __init__(self, folder: Path, export: Callable[[Path], Awaitable[None]]) -> None:
        self._folder, self._export = folder, export
        self._open: dict[str, tuple[int, asyncio.TimerHandle]] = {}
        for leftover in folder.glob("backup-*"):
            leftover.unlink()

    async def read(self, caller: local.Caller, request: local.Backup) -> BackupPart:
        require_operator(caller, "back up the cluster")
        handle = request.handle or await self._start()
        if handle not in self._open:
            raise UnavailableError("the coordinator changed during the backup; start it again")
        descriptor, _ = self._open[handle]
        self._keep(handle, descriptor)
        data = await asyncio.to_thread(os.pread, descriptor, _PART_BYTES, request.offset)
        return BackupPart(handle, os.fstat(descriptor).st_size, data)

    async def _start(self) -> str:
        path = self._folder / f"backup-{(handle := secrets.token_hex(8))}"
        try:
            await self._export(path)
            self._keep(handle, os.open(path, os.O_RDONLY))
        except OSError as error:
            raise CoveyError(f"the coordinator cannot write a snapshot in {self._folder}: {error}") from None
        finally:
            path.unlink(missing_ok=True)
        if len(self._open) > _AT_ONCE:
            self._drop(next(iter(self._open)))
        return handle

    def _keep(self, handle: str, descriptor: int) -> None:
        if handle in self._open:
            self._open.pop(handle)[1].cancel()
        self._open[handle] = descriptor, asyncio.get_running_loop().call_later(_KEPT_S, self._drop, handle)

    def _drop(self, handle: str) -> None:
        descriptor, timer = self._open.pop(handle)
        timer.cancel()
        os.close(descriptor)
