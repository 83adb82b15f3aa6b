"""The queue for request slots on the serving replicas. The oldest conversation goes first."""

import asyncio
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rollout.client.affinity import Affinity
from rollout.client.replica import Replica
from rollout.dialects.http import warn_of_file_limit
from rollout.errors import EngineError
from rollout.runtime.pacing import CALLS_PER_ITERATION

# For its cached prefix, a conversation stays on a replica with up to this many more requests than the idlest.
AFFINITY_SLACK = 16
# The slowness of a replica that gets no requests while there is another.
STRAGGLER = math.inf


class _Waiter(NamedTuple):
    priority: int
    arrival: int
    affinity: Affinity
    failed: Sequence[Replica]
    granted: asyncio.Future[Replica]


class SlotQueue:
    """Grants up to `slots` requests on each replica, and `max_requests` in all.

    Its pool says which replicas serve, how slow they are, and when it is open.
    """

    def __init__(self, replicas: Sequence[Replica], slots: int, max_requests: int) -> None:
        self.serving = list(replicas)
        self.is_open = True
        self._slots = slots
        self._requests_left = max_requests
        self._taken = dict.fromkeys(replicas, 0)
        self._slowness = dict.fromkeys(replicas, 1.0)
        # Those that get requests, with the weight of one. Then those with a free slot, with their weighted load.
        self._weights: dict[Replica, float] = {}
        self._free: dict[Replica, float] = {}
        # Heaps. A waiter moves from the shared one to a replica's backlog when its turn comes and that one is full.
        self._shared: list[_Waiter] = []
        self._backlogs: dict[Replica, list[_Waiter]] = {}
        self._queued = 0
        self._arrivals = itertools.count()
        self._serves_next_turn = False
        self._outage: str | None = None
        self._changed = asyncio.Event()
        self._reweigh()

    def slowness(self, replica: Replica) -> float:
        return self._slowness[replica]

    def avoids(self, replica: Replica) -> bool:
        """Whether it is a straggler, and others get its share of the requests."""
        return self._slowness[replica] == STRAGGLER and replica not in self._weights

    def acquire_now(self, affinity: Affinity) -> Replica | None:
        """Takes a slot, if one is free and nobody is ahead."""
        if self._queued or not self._has_room():
            return None
        return self._grant(affinity, self._free)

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
        self._count(replica, -1)
        if self._queued:
            self._serve()

    async def wait_until_serving(self) -> None:
        while not (self.is_open and self.serving):
            self._raise_outage()
            self._changed.clear()
            await self._changed.wait()

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        # No replica will be full when it opens again.
        self._share_backlogs(list(self._backlogs))
        self._notify()

    def set_slowness(self, replica: Replica, slowness: float) -> None:
        """Makes each of its requests count this many times."""
        self._slowness[replica] = slowness
        self._reweigh()

    def add(self, replica: Replica) -> None:
        self._outage = None
        if replica not in self.serving:
            self.serving.append(replica)
            self.set_slowness(replica, 1.0)
        self._notify()

    def discard(self, replica: Replica) -> None:
        if replica in self.serving:
            self.serving.remove(replica)
            self.set_slowness(replica, 1.0)

    def fail(self, outage: str) -> None:
        """Fails waiting requests with this message, and new ones until a replica is added."""
        for waiter in itertools.chain(self._shared, *self._backlogs.values()):
            if not waiter.granted.done():
                waiter.granted.set_exception(EngineError(outage))
        self.serving, self._outage = [], outage
        self._shared, self._backlogs, self._queued = [], {}, 0
        self._reweigh()
        self._changed.set()

    async def _enqueue(self, affinity: Affinity, failed: Sequence[Replica]) -> Replica:
        self._raise_outage()
        if self._free and not self._requests_left:
            warn_of_file_limit()
        granted: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._shared, _Waiter(affinity.priority, next(self._arrivals), affinity, failed, granted))
        self._queued += 1
        self._serve()
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.done() and not granted.cancelled() and not granted.exception():
                self.release(granted.result())
            else:
                # It may have kept those behind it in a backlog.
                self._serve()
            raise

    def _serve(self) -> None:
        if self._serves_next_turn:
            return
        # Thousands wait after an update. Sending them all in one turn would hold the event loop for seconds.
        for _ in range(CALLS_PER_ITERATION):
            if not (self._queued and self._has_room() and self._place_next()):
                return
        self._serves_next_turn = True
        asyncio.get_running_loop().call_soon(self._serve_on)

    def _serve_on(self) -> None:
        self._serves_next_turn = False
        self._serve()

    def _place_next(self) -> bool:
        """Gives the next waiter a slot, or a place in a backlog. False if no waiter can use a free slot."""
        backlogs = self._backlogs
        owner = min(backlogs.keys() & self._free.keys(), key=lambda replica: backlogs[replica][0], default=None)
        if self._shared and (owner is None or self._shared[0] < backlogs[owner][0]):
            self._place(heapq.heappop(self._shared), may_wait_for_prefix=True)
            return True
        # An idle slot costs more than a prefix that is computed again.
        if not (owner := owner or self._longest_backlog_that_can_move()):
            return False
        waiter = heapq.heappop(backlogs[owner])
        if not backlogs[owner]:
            del backlogs[owner]
        self._place(waiter, may_wait_for_prefix=False)
        return True

    def _longest_backlog_that_can_move(self) -> Replica | None:
        lengths = {
            replica: len(backlog)
            for replica, backlog in self._backlogs.items()
            if not (shunned := self._shunned(backlog[0])) or self._free.keys() - shunned
        }
        return max(lengths, key=lengths.__getitem__, default=None)

    def _place(self, waiter: _Waiter, may_wait_for_prefix: bool) -> None:
        if not waiter.granted.done():
            shunned, preferred = self._shunned(waiter), waiter.affinity.replica
            if preferred in shunned or preferred not in self._weights:
                preferred = None
            usable = [replica for replica in self._free if replica not in shunned] if shunned else self._free
            if not usable or (may_wait_for_prefix and preferred and preferred not in self._free):
                owner = preferred or min(self._weights.keys() - shunned, key=self._backlog_length)
                heapq.heappush(self._backlogs.setdefault(owner, []), waiter)
                return
            waiter.granted.set_result(self._grant(waiter.affinity, usable))
        self._queued -= 1

    def _backlog_length(self, replica: Replica) -> int:
        return len(self._backlogs.get(replica, ()))

    def _shunned(self, waiter: _Waiter) -> set[Replica]:
        """The replicas that have failed this request more often than another has."""
        if not waiter.failed or waiter.granted.done():
            return set()
        failures = Counter(replica for replica in waiter.failed if replica in self._weights)
        fewest = min(failures.values()) if len(failures) == len(self._weights) else 0
        return {replica for replica, count in failures.items() if count > fewest}

    def _has_room(self) -> bool:
        return bool(self.is_open and self._free and self._requests_left)

    def _grant(self, affinity: Affinity, usable: Collection[Replica]) -> Replica:
        loads, preferred = self._free, affinity.replica
        replica = min(usable, key=loads.__getitem__)
        if preferred and preferred in usable and loads[preferred] < loads[replica] + AFFINITY_SLACK:
            replica = preferred
        affinity.stick_to(replica)
        self._count(replica, +1)
        return replica

    def _count(self, replica: Replica, change: int) -> None:
        self._requests_left -= change
        taken = self._taken[replica] = self._taken[replica] + change
        if taken < self._slots and replica in self._weights:
            self._free[replica] = (taken + 1) * self._weights[replica]
        else:
            self._free.pop(replica, None)

    def _reweigh(self) -> None:
        weights = {replica: self._slowness[replica] for replica in self.serving if self._slowness[replica] < STRAGGLER}
        self._weights, self._free = weights or dict.fromkeys(self.serving, 1.0), {}
        for replica in self._weights:
            self._count(replica, 0)
        self._share_backlogs(self._backlogs.keys() - self._weights.keys())
        self._serve()

    def _share_backlogs(self, replicas: Collection[Replica]) -> None:
        for replica in replicas:
            for waiter in self._backlogs.pop(replica):
                heapq.heappush(self._shared, waiter)

    def _notify(self) -> None:
        self._changed.set()
        self._serve()

    def _raise_outage(self) -> None:
        if self._outage and self.is_open:
            raise EngineError(self._outage)
