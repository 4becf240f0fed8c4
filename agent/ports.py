"""Says why a port cannot be had."""

import contextlib
import errno
from collections.abc import Generator

from ..protocol.errors import CoveyError
from .values import Address


@contextlib.contextmanager
def explained(address: Address, option: str) -> Generator[None]:
    try:
        yield
    except OSError as error:
        cause = {
            errno.EADDRINUSE: f"port {address.port} is already in use, perhaps by another coveyd",
            errno.EADDRNOTAVAIL: "this host has no such address",
            errno.EACCES: "a port below 1024 needs root",
        }.get(error.errno or 0, error.strerror or str(error))
        raise CoveyError(f"cannot listen on {address}: {cause}; change {option}") from None
