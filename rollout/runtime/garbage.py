"""Spares a process with thousands of running episodes the full garbage collections that would find nothing.

Each stops all threads while it walks every episode. Python starts one whenever enough objects have grown old, even
if as many have been freed meanwhile. Cyclic garbage shows as growth, so here only growth starts one.
"""

import asyncio
import gc
import sys

MANY_TASKS = 1024
MAX_GROWTH = 2
CHECK_SECONDS = 1.0
_NEVER = 2**31 - 1


class FullCollections:
    """Decides on full collections from when there are first `MANY_TASKS` until `close`. Young ones stay Python's."""

    def __init__(self) -> None:
        self._tasks, self._most_tasks = 0, MANY_TASKS - 1
        self._has_more_tasks = False
        self._expected_blocks = 0
        self._earlier_threshold: int | None = None
        self._timer: asyncio.TimerHandle | None = None

    def count(self, change: int) -> None:
        """Counts tasks that run or are about to, since their number explains growth."""
        self._tasks += change
        if self._tasks > self._most_tasks:
            self._most_tasks, self._has_more_tasks = self._tasks, True
            if not self._timer:
                self._check()

    def close(self) -> None:
        self._most_tasks = sys.maxsize
        if self._timer:
            self._timer.cancel()
        if self._earlier_threshold is not None:
            gc.set_threshold(*gc.get_threshold()[:2], self._earlier_threshold)

    def _check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check)
        young, middle, old = gc.get_threshold()
        # Each time, since another client may have set it and closed since.
        if old != _NEVER:
            self._earlier_threshold = old
            gc.set_threshold(young, middle, _NEVER)
        if not self._has_more_tasks:
            if sys.getallocatedblocks() <= MAX_GROWTH * self._expected_blocks or not gc.isenabled():
                return
            gc.collect()
        self._has_more_tasks = False
        self._expected_blocks = max(self._expected_blocks, sys.getallocatedblocks())
