"""What a voter does about damage to its job table's file. Most of that file is seldom read."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from .jobs.checkpoint import DamagedError

# Voters that start together check at different times, so that one has healed before the next looks.
SOON_S = (60.0, 600.0)
PERIOD_S = 24 * 3600.0

log = logging.getLogger(__name__)


class Scrubber:
    def __init__(
        self, path: Path, verify: Callable[[], Awaitable[None]], can_heal: Callable[[], bool]
    ) -> None:
        self.problem: str | None = None
        self._path, self._verify, self._can_heal = path, verify, can_heal

    def note(self, error: DamagedError) -> str:
        """Damage that this voter lives with for now. Gives it in words."""
        problem = (
            f"{self._path} is damaged ({error}). It heals once three voters are up; "
            "failing that, `coveyd recover` drops the damaged history"
        )
        if not self.problem:
            log.error("%s", problem)
        self.problem = problem
        return problem

    async def run(self) -> None:
        """Raises `DamagedError` when the file is to be set aside."""
        due = 0.0
        while True:
            await asyncio.sleep(random.uniform(*SOON_S))
            now = asyncio.get_running_loop().time()
            if self._can_heal() if self.problem else now >= due:
                due = now + PERIOD_S
                with suppress(OSError):  # a failing disk shows at the next write
                    await self._scrub()

    async def _scrub(self) -> None:
        try:
            await self._verify()
        except DamagedError as error:
            if self._can_heal():
                raise
            self.note(error)
        else:
            self.problem = None
