"""The queue for request slots on the serving replicas. The oldest conversation goes first."""

import asyncio
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rollout.client.affinity import Affinity
from rollout.client.replica import Replica
from rollout.errors import EngineError

# For its cached prefix, a conversation stays on a replica with up to this many more requests than the idlest.
AFFINITY_SLACK = 16


class _Waiter(NamedTuple):
    priority: int
    arrival: int
    affinity: Affinity
    failed: Sequence[Replica]
    granted: asyncio.Future[Replica]


class SlotQueue:
    """Grants up to `slots` requests on each replica. Its pool says which replicas serve, and when it is open."""

    def __init__(self, replicas: Sequence[Replica], slots: int) -> None:
        self.serving = list(replicas)
        self.is_open = True
        self._slots = slots
        self._taken = dict.fromkeys(replicas, 0)
        # Heaps. A waiter moves from the shared one to its replica's when its turn comes and that replica is full.
        self._shared: list[_Waiter] = []
        self._by_replica: dict[Replica, list[_Waiter]] = {replica: [] for replica in replicas}
        self._queued = 0
        self._arrivals = itertools.count()
        self._outage: str | None = None
        self._changed = asyncio.Event()

    def acquire_now(self, affinity: Affinity) -> Replica | None:
        """Takes a slot, if one is free and nobody is ahead."""
        if self._queued or not self.is_open or not (free := self._free()):
            return None
        return self._grant(affinity, free)

    async def acquire(self, affinity: Affinity, failed: Sequence[Replica]) -> Replica:
        """Waits for a slot, if possible on a replica that has not `failed` this request."""
        affinity.start_waiting()
        try:
            while True:
                replica = await self._enqueue(affinity, failed)
                # An update or a fault may have come between the grant and now.
                if self.is_open and replica.is_serving:
                    return replica
                self.release(replica)
        finally:
            affinity.stop_waiting()

    def release(self, replica: Replica) -> None:
        self._taken[replica] -= 1
        if self._queued:
            self._serve()

    async def wait_until_serving(self) -> None:
        while not (self.is_open and self.serving):
            self._raise_outage()
            self._changed.clear()
            await self._changed.wait()

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self._notify()

    def add(self, replica: Replica) -> None:
        if replica not in self.serving:
            self.serving.append(replica)
        self._outage = None
        self._notify()

    def discard(self, replica: Replica) -> None:
        if replica in self.serving:
            self.serving.remove(replica)
            while self._by_replica[replica]:
                heapq.heappush(self._shared, self._by_replica[replica].pop())
            self._serve()

    def fail(self, outage: str) -> None:
        """Fails waiting requests with this message, and new ones until a replica is added."""
        self.serving, self._outage = [], outage
        for queue in (self._shared, *self._by_replica.values()):
            for waiter in queue:
                if not waiter.granted.done():
                    waiter.granted.set_exception(EngineError(outage))
            queue.clear()
        self._queued = 0
        self._changed.set()

    async def _enqueue(self, affinity: Affinity, failed: Sequence[Replica]) -> Replica:
        self._raise_outage()
        granted: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._shared, _Waiter(affinity.priority, next(self._arrivals), affinity, failed, granted))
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
                eligible = self._eligible(waiter)
                preferred = waiter.affinity.replica if waiter.affinity.replica in eligible else None
                usable = [replica for replica in free if replica in eligible]
                if not usable or (queue is self._shared and preferred and preferred not in usable):
                    heapq.heappush(self._by_replica[preferred or min(eligible, key=self._taken.__getitem__)], waiter)
                    continue
                waiter.granted.set_result(self._grant(waiter.affinity, usable))
            self._queued -= 1

    def _next_queue(self, free: list[Replica]) -> list[_Waiter] | None:
        if queues := [queue for queue in (self._shared, *map(self._by_replica.__getitem__, free)) if queue]:
            return min(queues, key=lambda queue: queue[0])
        # An idle slot costs more than a prefix that is computed again.
        others = [queue for queue in self._by_replica.values() if queue and set(free) & set(self._eligible(queue[0]))]
        return max(others, key=len, default=None)

    def _eligible(self, waiter: _Waiter) -> list[Replica]:
        """The serving replicas that have failed this request least often."""
        if not waiter.failed:
            return self.serving
        fewest = min(map(waiter.failed.count, self.serving))
        return [replica for replica in self.serving if waiter.failed.count(replica) == fewest]

    def _free(self) -> list[Replica]:
        return [replica for replica in self.serving if self._taken[replica] < self._slots]

    def _grant(self, affinity: Affinity, free: list[Replica]) -> Replica:
        replica = free[0]
        if len(free) > 1:
            replica, preferred = min(free, key=self._taken.__getitem__), affinity.replica
            if preferred in free and preferred and self._taken[preferred] < self._taken[replica] + AFFINITY_SLACK:
                replica = preferred
        affinity.stick_to(replica)
        self._taken[replica] += 1
        return replica

    def _notify(self) -> None:
        self._changed.set()
        self._serve()

    def _raise_outage(self) -> None:
        if self._outage and self.is_open:
            raise EngineError(self._outage)
