"""Finds files that root would run although another user could change them."""

import functools
import grp
import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

_LINKS = 40  # followed in a row; a loop of links leads to no code


def weak_spot(paths: Iterable[Path]) -> str | None:
    """What lets a user other than root change these files or trees, or put others in their place."""
    roots = [path.absolute() for path in paths]
    return next(chain(*map(_on_the_way, roots), _inside(roots)), None)


def _on_the_way(path: Path, is_code: bool = True, links: int = 0) -> Iterator[str]:
    """Weak spots of each step to `path`, through symbolic links too."""
    for step in [*reversed(path.parents), path]:
        try:
            facts = step.lstat()
        except (FileNotFoundError, NotADirectoryError):
            if _open_to_others(step.parent.stat()):
                yield f"other users can create {step}"
            return
        holds_code = is_code and step == path
        if weakness := _weakness(str(step), facts, holds_code):
            yield weakness
        if stat.S_ISLNK(facts.st_mode) and links < _LINKS:
            yield from _on_the_way(step.parent / step.readlink(), holds_code, links + 1)


def _inside(roots: list[Path]) -> Iterator[str]:
    folders, seen = [os.path.realpath(root) for root in roots if root.is_dir()], set[str]()
    while folders:
        if (folder := folders.pop()) in seen:
            continue
        seen.add(folder)
        for entry in list(os.scandir(folder)):
            if entry.is_symlink():
                yield from _on_the_way(Path(entry.path))
            elif weakness := _weakness(entry.path, entry.stat(), holds_code=True):
                yield weakness
            if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                folders.append(os.path.realpath(entry.path) if entry.is_symlink() else entry.path)


def _weakness(path: str, facts: os.stat_result, holds_code: bool) -> str | None:
    if facts.st_uid != 0:
        return f"{path} belongs to user {facts.st_uid}"
    # In a sticky folder, such as /tmp, others can add files but not replace root's.
    harmless = stat.S_ISLNK(facts.st_mode) or (facts.st_mode & stat.S_ISVTX and not holds_code)
    return f"other users can write to {path}" if not harmless and _open_to_others(facts) else None


def _open_to_others(facts: os.stat_result) -> bool:
    return bool(facts.st_mode & stat.S_IWOTH or (facts.st_mode & stat.S_IWGRP and _has_others(facts.st_gid)))


@functools.cache
def _has_others(gid: int) -> bool:
    try:
        members = set(grp.getgrgid(gid).gr_mem) - {"root"}
    except KeyError:
        return True
    return bool(members) or any(user.pw_gid == gid and user.pw_uid != 0 for user in pwd.getpwall())
