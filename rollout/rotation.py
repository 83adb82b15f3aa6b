"""The engines that get traffic, and the queue for their slots. The oldest conversation is served first."""

import asyncio
import heapq
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rollout.engine import Counters, Engine
from rollout.errors import EngineError
from rollout.lanes import Lane

# For its cached prefix, a conversation stays on an engine with up to this many more requests than the idlest.
AFFINITY_SLACK = 16

log = logging.getLogger(__name__)


class _Waiter(NamedTuple):
    order: int
    arrival: int
    lane: Lane
    failed: Sequence[Engine]
    granted: asyncio.Future[Engine]


class Rotation:
    def __init__(self, engines: Sequence[Engine], slots: int, counters: Counters) -> None:
        self.engines = engines
        self.active = list(engines)
        self.is_open = True
        self.last_left_at = 0.0
        self._slots = slots
        self._counters = counters
        self._taken = dict.fromkeys(engines, 0)
        # Heaps. A waiter moves from the shared one to its home's when its turn comes and that engine is full.
        self._shared: list[_Waiter] = []
        self._own: dict[Engine, list[_Waiter]] = {engine: [] for engine in engines}
        self._queued = 0
        self._arrivals = itertools.count()
        self._outage: str | None = None
        self._changed = asyncio.Event()

    def take_now(self, lane: Lane) -> Engine | None:
        """A slot, if one is free and nobody is ahead."""
        if self._queued or not self.is_open or not (free := self._free()):
            return None
        return self._grant(lane, free)

    async def take(self, lane: Lane, failed: Sequence[Engine]) -> Engine:
        """Waits for a slot, if possible on an engine that has not `failed` this request."""
        lane.start_waiting()
        try:
            while True:
                engine = await self._queue_up(lane, failed)
                # An update or a fault may have come between the grant and now.
                if self.is_open and engine.fault is None:
                    return engine
                self.release(engine)
        finally:
            lane.stop_waiting()

    def release(self, engine: Engine) -> None:
        self._taken[engine] -= 1
        if self._queued:
            self._serve()

    async def wait_until_serving(self) -> None:
        while not (self.is_open and self.active):
            self._raise_outage()
            self._changed.clear()
            await self._changed.wait()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keeps new tries, retries and continuations in the client."""
        self.is_open = False
        try:
            yield
        finally:
            self.is_open = True
            self._notify()

    def remove(self, engine: Engine, fault: str) -> None:
        engine.fault = f"Engine {engine.endpoint.url} {fault}."
        if engine in self.active:
            log.warning("%s It gets no requests until it is sound again", engine.fault)
            self.active.remove(engine)
            self.last_left_at = time.monotonic()
            self._counters.engine_faults += 1
            engine.left.set()
            while self._own[engine]:
                heapq.heappush(self._shared, self._own[engine].pop())
            self._serve()

    def admit(self, engine: Engine) -> None:
        if engine not in self.active:
            log.warning("Engine %s is sound, and gets requests at version %d", engine.endpoint.url, engine.version)
            self.active.append(engine)
        engine.fault = engine.last_recovery_error = self._outage = None
        engine.failures_in_a_row, engine.answers = 0, True
        engine.left.clear()
        self._notify()

    def give_up(self) -> None:
        """Fails waiting requests, and new ones until an engine is back."""
        self._outage = "no engine is fit to serve."
        for engine in self.engines:
            self._outage += f" {engine.fault}"
            if engine.last_recovery_error:
                self._outage += f" Bringing it back failed: {engine.last_recovery_error}."
        self._fail_waiters()

    def close(self) -> None:
        self.active, self._outage = [], "the client was closed"
        self._fail_waiters()

    def _fail_waiters(self) -> None:
        for queue in (self._shared, *self._own.values()):
            for waiter in queue:
                if not waiter.granted.done():
                    waiter.granted.set_exception(EngineError(self._outage))
            queue.clear()
        self._queued = 0
        self._changed.set()

    async def _queue_up(self, lane: Lane, failed: Sequence[Engine]) -> Engine:
        self._raise_outage()
        granted: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._shared, _Waiter(lane.order, next(self._arrivals), lane, failed, granted))
        self._queued += 1
        self._serve()
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.done() and not granted.cancelled() and not granted.exception():
                self.release(granted.result())
            raise

    def _serve(self) -> None:
        while self._queued and self.is_open and (free := self._free()):
            queue = self._next_queue(free)
            if queue is None:
                return
            waiter = heapq.heappop(queue)
            if not waiter.granted.done():
                fit = self._fit(waiter)
                home = waiter.lane.home if waiter.lane.home in fit else None
                usable = [engine for engine in free if engine in fit]
                if not usable or (queue is self._shared and home and home not in usable):
                    heapq.heappush(self._own[home or min(fit, key=self._taken.__getitem__)], waiter)
                    continue
                waiter.granted.set_result(self._grant(waiter.lane, usable))
            self._queued -= 1

    def _next_queue(self, free: list[Engine]) -> list[_Waiter] | None:
        if queues := [queue for queue in (self._shared, *map(self._own.__getitem__, free)) if queue]:
            return min(queues, key=lambda queue: queue[0])
        # An idle slot costs more than a prefix that is computed again.
        others = [queue for queue in self._own.values() if queue and set(free) & set(self._fit(queue[0]))]
        return max(others, key=len, default=None)

    def _fit(self, waiter: _Waiter) -> list[Engine]:
        if not waiter.failed:
            return self.active
        fewest = min(map(waiter.failed.count, self.active))
        return [engine for engine in self.active if waiter.failed.count(engine) == fewest]

    def _free(self) -> list[Engine]:
        return [engine for engine in self.active if self._taken[engine] < self._slots]

    def _grant(self, lane: Lane, free: list[Engine]) -> Engine:
        engine = free[0]
        if len(free) > 1:
            engine, home = min(free, key=self._taken.__getitem__), lane.home
            if home in free and home and self._taken[home] < self._taken[engine] + AFFINITY_SLACK:
                engine = home
        lane.settle(engine)
        self._taken[engine] += 1
        return engine

    def _notify(self) -> None:
        self._changed.set()
        self._serve()

    def _raise_outage(self) -> None:
        if self._outage and self.is_open:
            raise EngineError(self._outage)
