"""The agent's threads for calls that block, such as name lookups and syncs."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from ..protocol.vitals import WorkQueue

_P = ParamSpec("_P")
_T = TypeVar("_T")


class CountedThreads(ThreadPoolExecutor):
    """A pool that can say how much work it has."""

    def __init__(self, name: str, size: int = min(32, (os.cpu_count() or 1) + 4)) -> None:
        super().__init__(size, name)
        self._name, self._size = name, size
        self._unfinished: set[object] = set()

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future = super().submit(fn, *args, **kwargs)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def queue(self) -> WorkQueue:
        calls = len(self._unfinished)
        return WorkQueue(self._name, min(calls, self._size), max(calls - self._size, 0))
