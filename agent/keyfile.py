"""The cluster key's file: one line of `covey-key-1:`, then the key and its checksum in hexadecimal."""

import os
import secrets
import shlex
import stat
import zlib
from pathlib import Path

from ..protocol.errors import CoveyError
from . import durable

KEY_BYTES = 32
_PREFIX = "covey-key-1:"
_FILE_BYTES = 4096


def _text(key: bytes) -> str:
    return f"{_PREFIX}{key.hex()}{zlib.crc32(key):08x}"


def encode(key: bytes) -> bytes:
    return f"{_text(key)}\n".encode()


def generate(path: Path) -> None:
    try:
        durable.create(path, encode(secrets.token_bytes(KEY_BYTES)))
        durable.sync_folder(path.parent)
    except FileExistsError:
        raise CoveyError(f"{path} exists, and a key is never overwritten; name another file") from None
    except OSError as error:
        raise CoveyError(f"cannot write the key file {path}: {error.strerror}") from None


def read(path: Path) -> bytes:
    quoted = shlex.quote(str(path))
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            facts = os.fstat(file.fileno())
            text = "".join(file.read(_FILE_BYTES).split()).lower()
    except FileNotFoundError:
        raise CoveyError(
            f"the key file {path} does not exist; copy the cluster's key there, "
            f"or make one for a new cluster with `coveyd keygen {quoted}`"
        ) from None
    except OSError as error:
        raise CoveyError(f"cannot read the key file {path}: {error.strerror}") from None
    if facts.st_mode & 0o077:
        raise CoveyError(
            f"the key file {path} is open to other users (mode {stat.S_IMODE(facts.st_mode):03o}), "
            f"and the key is as strong as root on every node; run `chmod 600 {quoted}`"
        )
    try:
        key = bytes.fromhex(text.removeprefix(_PREFIX)[: 2 * KEY_BYTES])
    except ValueError:
        key = b""
    if len(key) != KEY_BYTES or text != _text(key):
        raise CoveyError(
            f"{path} is not a covey key, or is damaged; copy it again from another node, "
            "or make one for a new cluster with `coveyd keygen FILE`"
        )
    return key
