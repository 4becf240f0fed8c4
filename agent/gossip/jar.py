"""The jar digest: which code, and which of the site's own files, a node runs with."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...protocol.errors import UsageError

_PACKAGES = ("agent", "client", "coordinator", "deploy", "protocol")


def jar_digest(extra: Sequence[Path] = (), root: Path = Path(__file__).parents[2]) -> str:
    """Paths count from covey's root, or from each extra file or folder, so where they lie does not matter."""
    files = [
        (f"covey/{path.relative_to(root)}", path)
        for package in _PACKAGES
        for path in (root / package).rglob("[!.]*.py")
    ]
    try:
        files += [(f"jar/{name}", path) for top in extra for name, path in _walk(Path(top), "", ())]
        entries = sorted(os.fsencode(name) + b"\0" + _content_digest(path) for name, path in files)
    except OSError as error:
        raise UsageError(f"cannot read {error.filename} for the jar digest: {error.strerror}") from None
    return hashlib.sha256(b"".join(entries)).hexdigest()


def _walk(path: Path, name: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, Path]]:
    """Follows links. Leaves out Python's caches, which differ from host to host."""
    if path.is_file():
        yield name or path.name, path
    elif path.is_dir():
        if path.name != "__pycache__" and (real := path.resolve()) not in ancestors:
            for child in path.iterdir():
                yield from _walk(child, f"{name}/{child.name}", (*ancestors, real))
    elif not ancestors:
        raise UsageError(f"--jar {path} is no file or folder; check the path")


def _content_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
