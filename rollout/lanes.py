"""What the client remembers about a conversation between its requests."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollout.engine import Engine

_orders = itertools.count()


class Lane:
    """A conversation's place in the queue, and the engine that has its prefix cached.

    The lanes of a group share a place, and begin on the same engine.
    """

    __slots__ = ("_group", "_home", "_waited", "_waiting", "_waiting_since", "order")

    def __init__(self, group: "Lane | None" = None) -> None:
        self.order: int = group.order if group else next(_orders)
        self._group = group
        self._home: Engine | None = None
        self._waiting = 0
        self._waited = self._waiting_since = 0.0

    @property
    def home(self) -> "Engine | None":
        return self._home or (self._group._home if self._group else None)

    @property
    def seconds_queued(self) -> float:
        return self._waited + (time.monotonic() - self._waiting_since if self._waiting else 0)

    @asynccontextmanager
    async def deadline(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`, but waiting does not count: that depends on other conversations."""
        loop, start = asyncio.get_running_loop(), time.monotonic() - self.seconds_queued
        timer: asyncio.TimerHandle | None = None

        def check() -> None:
            nonlocal timer
            left = seconds - (time.monotonic() - self.seconds_queued - start)
            if left <= 0:
                timeout.reschedule(0)
            elif left < math.inf:
                timer = loop.call_later(max(left, seconds / 100), check)

        async with asyncio.timeout(None) as timeout:
            check()
            try:
                yield timeout
            finally:
                if timer:
                    timer.cancel()

    def settle(self, engine: "Engine") -> None:
        if self._group and not self._home:
            self._group._home = engine
        self._home = engine

    def start_waiting(self) -> None:
        self._count_waiting(+1)

    def stop_waiting(self) -> None:
        self._count_waiting(-1)

    def _count_waiting(self, change: int) -> None:
        self._waited, self._waiting_since = self.seconds_queued, time.monotonic()
        self._waiting += change
