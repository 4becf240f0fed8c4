"""Finding the daemon: `COVEY_DIR`, the user's local cluster, the user's own node, the system's node."""

from __future__ import annotations

import _socket
import os
import stat

from ..protocol import sockets
from ..protocol.errors import DeniedError, UnavailableError


def scratch_folder() -> str:
    """Where local clusters live. A login's /run/user is passed over: it is small, and goes at logout."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    choices = os.environ.get("TMPDIR", ""), "" if runtime.startswith("/run/user/") else runtime
    return next((path for path in choices if os.path.isabs(path) and os.path.isdir(path)), "/tmp")


def local_folder() -> str:
    """Named for the host too, since TMPDIR may be on a shared file system."""
    return os.path.join(scratch_folder(), f"covey-{os.geteuid()}-{os.uname().nodename}")


def is_private(folder: str) -> bool:
    """Anybody can make a folder in /tmp, and would then be sent this user's environment."""
    try:
        found = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077


def node_folders(cluster_folder: str) -> list[str]:
    if not is_private(cluster_folder):
        return []
    numbers = [name[4:] for name in os.listdir(cluster_folder) if name[:4] == "node" and name[4:].isdecimal()]
    return [os.path.join(cluster_folder, f"node{number}") for number in sorted(numbers, key=int)]


def _user_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "covey", os.uname().nodename)


def _has_socket(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, sockets.LOCAL_SOCKET))


class Daemon:
    """The node to talk to. Of a local cluster, any node will do."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.note: str | None = None  # says which was chosen, where there was a choice
        self._advice = "start `coveyd run` with that --dir"
        if chosen := os.fspath(folder or os.environ.get("COVEY_DIR", "")):
            chosen = os.path.abspath(chosen)
            self._folders = [chosen]
            if os.environ.get("COVEY_LOCAL") == (parent := os.path.dirname(chosen)) and not folder:
                self._folders += node_folders(parent)
        elif local := node_folders(local_folder()):
            self._folders = local
            self._advice = "restart your local cluster with `covey up`, or remove it with `covey down`"
            self._mention_system("your local cluster", "`covey down` ends that")
        elif _has_socket(own := _user_folder()):
            self._folders = [own]
            self._advice = "see `systemctl --user status covey`"
            self._mention_system("your own node", f"COVEY_DIR={sockets.SYSTEM_FOLDER} picks that")
        else:
            self._folders = [sockets.SYSTEM_FOLDER]
            self._advice = (
                "start a local cluster with `covey up`, start this host's node (`systemctl start covey`), "
                "or set COVEY_DIR to a node's folder"
            )

    def _mention_system(self, chosen: str, advice: str) -> None:
        if _has_socket(sockets.SYSTEM_FOLDER):
            self.note = f"using {chosen}, not the system's node ({advice})"

    def connect(self) -> _socket.socket | None:
        """A non-blocking socket, or None if the daemon is there but has too many callers waiting."""
        cause = ""
        for folder in self._folders:
            sock = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK)
            sock.setblocking(False)
            try:
                sockets.attach(sock, os.path.join(folder, sockets.LOCAL_SOCKET))
            except BlockingIOError:
                return None
            except PermissionError:
                raise DeniedError(f"the node in {folder} serves only the user who runs it") from None
            except OSError as error:
                expected = isinstance(error, FileNotFoundError | ConnectionRefusedError)
                cause = "" if expected else f" ({error.strerror})"
            else:
                return sock
        raise UnavailableError(f"no covey daemon is running in {self._folders[0]}{cause}; {self._advice}")
