"""Saving the ledger to a file."""

from __future__ import annotations

import os

from ..protocol.errors import ProtocolError, UsageError
from .steps import ask
from .submission import new_token

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .steps import Call


def backup(path: str | os.PathLike[str]) -> Call[int]:
    """Writes a backup that only its owner can read, whole or not at all, and gives its size."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise UsageError(f"{path} is not a regular file; name a file for the backup")
    partial = os.path.join(os.path.dirname(target), f".covey-backup-{new_token()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            part = yield from ask({"op": "backup"})
            while file.write(part["data"]) and file.tell() < part["size"]:
                part = yield from ask({"op": "backup", "handle": part["handle"], "offset": file.tell()})
            if file.tell() != part["size"]:
                raise ProtocolError(f"the backup has {file.tell()} bytes of {part['size']}; try again")
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
        folder = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if os.path.exists(partial):
            os.unlink(partial)
    return part["size"]
