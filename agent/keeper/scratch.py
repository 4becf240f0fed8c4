"""Tasks' private temporary folders."""

import contextlib
import os


def remove_tree(path: bytes) -> None:
    """Remove all that can be, however deep or write-protected, following no link and crossing no mount."""
    with contextlib.suppress(OSError):
        return os.rmdir(path)
    # Coreutils do this safely even for root in a folder of somebody else's.
    script = 'rm -rf "$1" "$2"'
    if os.geteuid() != 0:  # Root needs no chmod, which would follow a link put in the folder's place.
        script += ' || { [ ! -L "$2" ] && [ -O "$2" ] && chmod -R u+rwX "$2" && rm -rf "$1" "$2"; }'
    quiet = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    argv = [b"sh", b"-c", script, b"sh", b"--one-file-system", path]
    with contextlib.suppress(OSError):
        os.waitpid(os.posix_spawn("/bin/sh", argv, {"PATH": os.defpath}, file_actions=quiet), 0)
    return None


class Scratch:
    """One shepherd's folders. A TMPDIR that a task left untouched serves the next one too."""

    def __init__(self, prefix: str) -> None:
        self._prefix = os.fsencode(prefix)
        self._folder: bytes | None = None
        self._fresh: tuple[int, ...] | None = None
        self._files: bytes | None = None

    def folder(self) -> bytes:
        if self._folder is None:
            self._folder = self._make()
            # A random time long ago, so that any use shows, however coarse the clock and whatever it resets.
            os.utime(self._folder, (then := 1 + int.from_bytes(os.urandom(3)), then))
            self._fresh = _fingerprint(self._folder)
        return self._folder

    def file(self, name: bytes, content: bytes) -> bytes:
        """A file that lasts as long as the task."""
        self._files = self._files or self._make()
        path = os.path.join(self._files, name)
        with open(path, "xb") as file:
            file.write(content)
        os.chmod(path, 0o700)
        return path

    def tidy(self) -> None:
        """After each task."""
        if self._files:
            remove_tree(self._files)
            self._files = None
        if self._folder and _fingerprint(self._folder) != self._fresh:
            self.remove()

    def remove(self) -> None:
        for path in filter(None, (self._files, self._folder)):
            remove_tree(path)
        self._folder = self._files = None

    def _make(self) -> bytes:
        path = self._prefix + os.urandom(6).hex().encode()
        os.mkdir(path, 0o700)
        os.chmod(path, 0o700)  # whatever the job's umask
        return path


def _fingerprint(path: bytes) -> tuple[int, ...] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mode, status.st_gid, status.st_mtime_ns, status.st_ctime_ns
