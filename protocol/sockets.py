"""Unix stream sockets at paths of any length. The `covey` command imports this, so it imports little."""

from __future__ import annotations

import _socket
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket  # Three milliseconds to import, which the `covey` command does without.

LOCAL_SOCKET = "covey.sock"  # in a node's folder
SYSTEM_FOLDER = "/var/lib/covey"

_ADDRESS_BYTES = 107  # what fits `sockaddr_un`
_CREDENTIALS = struct.Struct("iII")


def connect(path: str | os.PathLike[str]) -> socket.socket:
    """A blocking socket, connected. Raises FileNotFoundError or ConnectionRefusedError if nobody listens."""
    return _open(os.fspath(path), bind=False)


def listen(path: str | os.PathLike[str], mode: int = 0o600) -> socket.socket:
    """A non-blocking listening socket. It replaces what is at `path`, so hold the folder's lock."""
    path = os.fspath(path)
    draft = f"{path}.new"  # Renamed once it listens, so that a caller never meets it half made.
    if os.path.lexists(draft):
        os.unlink(draft)
    sock = _open(draft, bind=True)
    try:
        os.chmod(draft, mode)
        sock.listen(_socket.SOMAXCONN)
        sock.setblocking(False)
        os.rename(draft, path)
    except BaseException:
        sock.close()
        raise
    return sock


def peer(sock: socket.socket) -> tuple[int, int, int]:
    """The process, user and group ids of the other end, as the kernel saw them when it connected."""
    return _CREDENTIALS.unpack(sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, _CREDENTIALS.size))


def attach(sock: _socket.socket, path: str, bind: bool = False) -> None:
    """Connects or binds the socket, and closes it if that fails."""
    act = sock.bind if bind else sock.connect
    try:
        if len(os.fsencode(path)) <= _ADDRESS_BYTES:
            act(path)
        else:
            folder, name = os.path.split(path)
            handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            try:
                act(f"/proc/self/fd/{handle}/{name}")
            finally:
                os.close(handle)
    except BaseException:
        sock.close()
        raise


def _open(path: str, bind: bool) -> socket.socket:
    import socket

    sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    attach(sock, path, bind)
    return sock
