"""Deadlines of requests in flight, on one timer. A timer each would be a twentieth of a short request's cost."""

import asyncio
import math
import time


class Deadlines:
    def __init__(self) -> None:
        self._due: dict[asyncio.Timeout, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._next_due = math.inf

    def __len__(self) -> int:
        return len(self._due)

    def add(self, timeout: asyncio.Timeout, seconds: float) -> None:
        """`timeout` has been entered, and has no deadline of its own."""
        due = self._due[timeout] = time.monotonic() + seconds
        if due < self._next_due:
            self._wake_at(due)

    def discard(self, timeout: asyncio.Timeout) -> None:
        self._due.pop(timeout, None)

    def shorten_all(self, seconds: float) -> None:
        for timeout, due in self._due.items():
            self.add(timeout, min(seconds, due - time.monotonic()))

    def _wake_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next_due = due
        self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self._expire)

    def _expire(self) -> None:
        now, self._next_due = time.monotonic(), math.inf
        for timeout, due in self._due.items():
            if due <= now and not timeout.expired():
                timeout.reschedule(0)
        if later := [due for due in self._due.values() if due > now]:
            self._wake_at(min(later))
