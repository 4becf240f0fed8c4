"""Finds files that root would run although another user could change them."""

import functools
import grp
import os
import pwd
import stat
from collections.abc import Iterable
from pathlib import Path


def weak_spot(paths: Iterable[Path]) -> str | None:
    """What lets a user other than root change these files or trees, or put others in their place."""
    seen: set[Path] = set()
    pending = [(path.absolute(), True) for path in paths]
    walked: set[Path] = set()
    while pending:
        path, whole = pending.pop()
        if path in (walked if whole else seen):
            continue
        (walked if whole else seen).add(path)
        try:
            facts = path.lstat()
        except (FileNotFoundError, NotADirectoryError):
            # Whoever may add to the nearest folder could make it.
            nearest = next(parent for parent in path.parents if parent.exists())
            if whole and _open_to_others(nearest.stat()):
                return f"other users can create {path}"
            pending.append((nearest, False))
            continue
        pending.append((path.parent, False))
        if facts.st_uid != 0:
            return f"{path} belongs to user {facts.st_uid}"
        if stat.S_ISLNK(facts.st_mode):
            pending.append((path.parent.resolve() / path.readlink(), whole))
        elif _open_to_others(facts) and (whole or not facts.st_mode & stat.S_ISVTX):
            return f"other users can write to {path}"
        elif whole and stat.S_ISDIR(facts.st_mode):
            real = path.resolve()  # A link to a folder above it ends here.
            pending += [(real / name, True) for name in os.listdir(path)]
    return None


def _open_to_others(facts: os.stat_result) -> bool:
    return bool(facts.st_mode & stat.S_IWOTH or (facts.st_mode & stat.S_IWGRP and _has_others(facts.st_gid)))


@functools.cache
def _has_others(gid: int) -> bool:
    try:
        members = set(grp.getgrgid(gid).gr_mem) - {"root"}
    except KeyError:
        return True
    return bool(members) or any(user.pw_gid == gid and user.pw_uid != 0 for user in pwd.getpwall())
