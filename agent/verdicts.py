"""Logs when other nodes go and come back."""

import logging
from collections.abc import Iterable

from .gossip.report import Member

log = logging.getLogger(__name__)

_REMEMBERED = 10_000
_WORDS = {"dead": "is dead", "left": "has left"}


class Verdicts:
    def __init__(self) -> None:
        self._gone: dict[str, str] = {}  # by id, oldest first

    def note(self, members: Iterable[Member]) -> None:
        for member in members:
            if member.liveness == "alive" and self._gone.pop(member.id, None):
                log.info("%s is alive again", member.name)
            elif member.liveness in _WORDS and self._gone.get(member.id) != member.liveness:
                self._gone[member.id] = member.liveness
                level = logging.WARNING if member.liveness == "dead" else logging.INFO
                log.log(level, "%s %s", member.name, _WORDS[member.liveness])
        while len(self._gone) > _REMEMBERED:
            del self._gone[next(iter(self._gone))]
