"""Spreads a burst of work over iterations of the event loop, so that sockets and timers are served in between."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
# A count, not a time: most of a call's cost is in the tasks that it wakes, which run in later iterations.
CALLS_PER_ITERATION = 16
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


class Turnstile:
    """Lets a bounded number of coroutines pass in each iteration of the running loop, in the order that they came."""

    def __init__(self) -> None:
        self._passed = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        if self._passed < CALLS_PER_ITERATION:
            self._count_one()
        else:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def _count_one(self) -> None:
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._open_again)
        self._passed += 1

    def _open_again(self) -> None:
        self._passed = 0
        while self._waiting and self._passed < CALLS_PER_ITERATION:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self._count_one()
