"""A job in Grid Engine's terms, from its options and the tags that qsub gave it."""

import grp
import os
import pwd
from functools import lru_cache
from typing import NamedTuple

from ..records import JobDetail
from . import formats
from .resources import ALL_QUEUE


class Owner(NamedTuple):
    uid: str
    group: str
    gid: str


@lru_cache(maxsize=256)
def owner(user: str) -> Owner:
    """As this host knows them."""
    try:
        entry = pwd.getpwnam(user)
    except KeyError:
        return Owner("UNKNOWN", "UNKNOWN", "UNKNOWN")
    try:
        return Owner(str(entry.pw_uid), grp.getgrgid(entry.pw_gid).gr_name, str(entry.pw_gid))
    except KeyError:
        return Owner(str(entry.pw_uid), str(entry.pw_gid), str(entry.pw_gid))


class Facts:
    def __init__(self, job: JobDetail) -> None:
        tags = job.tags
        kind, _, at = tags.get("grid-engine", "").partition(" ")
        flags = tags.get("flags", "").split()
        argv = list(map(os.fsdecode, job.argv or ()))
        if kind == "binary":
            argv = "".join(argv[2:]).split(" ", 1)
        self.command = argv[int(at) :] if at.isdecimal() else argv
        self.binary = kind != "script"
        self.cwd = os.fsdecode(job.cwd) if job.cwd and (not kind or "-wd" in flags) else None
        self.notify = "-notify" in flags
        self.account = tags.get("account", "sge")
        self.queue = tags.get("queue", ALL_QUEUE)
        self.slots = formats.slots(job.needs.get("millicpus", 1000))
        self.pe, _, self.pe_range = tags.get("pe", "").partition(" ")
        self.binding: str | None = job.needs.get("binding")
        self.owner = owner(job.user)
