"""Spreads a burst of work over iterations of the event loop, so that sockets and timers are served in between."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
# A count, not a time: most of a call's cost is in the tasks that it wakes, which run in later iterations.
CALLS_PER_ITERATION = 64
_EXHAUSTED = object()


class Pacer:
    """Makes calls in the order in which they were given, a bounded number in each iteration of the running loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: deque[Callable[[], object] | Iterator[object]] = deque()
        self._is_scheduled = False

    def call(self, function: Callable[[], object]) -> None:
        self._jobs.append(function)
        self._schedule()

    def call_each(self, function: Callable[[T], object], items: Iterable[T]) -> None:
        """Calls `function` on each item. `items` is read as the calls are made."""
        self._jobs.append(map(function, items))
        self._schedule()

    def _schedule(self) -> None:
        if self._jobs and not self._is_scheduled:
            self._is_scheduled = True
            # Not in the context of whoever came first.
            self._loop.call_soon(self._run, context=contextvars.Context())

    def _run(self) -> None:
        try:
            for _ in range(CALLS_PER_ITERATION):
                if not self._jobs:
                    break
                if callable(job := self._jobs[0]):
                    self._jobs.popleft()
                    job()
                elif next(job, _EXHAUSTED) is _EXHAUSTED:
                    self._jobs.popleft()
        finally:
            self._is_scheduled = False
            self._schedule()
