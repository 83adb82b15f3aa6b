"""Retries requests, on another replica where there is one, and continues generations that were interrupted."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rollout.client.affinity import Affinity
from rollout.client.counters import Counters
from rollout.client.generation import Generation
from rollout.client.pool import MAX_BUSY_WAIT, ReplicaPool
from rollout.client.replica import Replica
from rollout.errors import BusyError, EngineError, NotServedError, RefusedError, ReplyError
from rollout.limits import Limits, backoff_seconds
from rollout.records import Scores

MAX_BACKOFF = 30.0
MIN_BUSY_WAIT = 0.1
# Busy replicas that a request tries between two waits. When a fleet is paused, all of them are.
MAX_BUSY_TRIES = 4
MAX_REPLICAS_PER_SCORE = 2


class _Setbacks:
    """What a request has met since it last gained a token."""

    __slots__ = ("busy", "busy_since", "failed", "waits")

    def __init__(self) -> None:
        self.failed: list[Replica] = []
        # Those that were busy since its last wait.
        self.busy: list[Replica] = []
        self.busy_since: float | None = None
        self.waits = 0


class Retrier:
    def __init__(self, pool: ReplicaPool, limits: Limits, max_requests: int, counters: Counters) -> None:
        self._pool = pool
        self._limits = limits
        self._counters = counters
        self._budgets = {replica: _TokenBudget(limits.score_tokens) for replica in pool.replicas}
        self._scoring = asyncio.Semaphore(max_requests)
        # Not the global generator, whose sequence belongs to the user.
        self._random = random.Random()

    async def finish(self, generation: Generation, affinity: Affinity) -> None:
        """Makes attempts until `generation` has a finish reason. Only those that gain no token count as failed."""
        pool, slots, timeout = self._pool, self._pool.slots, self._limits.request_timeout
        setbacks = _Setbacks()
        while generation.finish_reason is None:
            count, fault, is_busy = generation.count, None, False
            avoided = setbacks.failed + setbacks.busy
            replica = (not avoided and slots.acquire_now(affinity)) or await slots.acquire(affinity, avoided)
            sent_at = time.monotonic()
            try:
                # A retry goes alone, since it may be what spoilt its batch.
                await replica.attempt(generation, timeout, may_batch=not setbacks.failed, may_move=True)
                if not generation.finish_reason and slots.avoids(replica):
                    self._counters.moved += 1
                elif generation.count > count or generation.finish_reason:
                    pool.report_success(replica)
                else:
                    fault = EngineError("it aborted the request before any token")
                    pool.report_empty_abort(replica, fault, sent_at)
            except RefusedError as error:
                if not isinstance(error, NotServedError) or pool.serving in ([], [replica]):
                    raise RefusedError(f"engine {replica.endpoint.url}: {error}") from None
                fault = EngineError(str(error))
                pool.remove(replica, f"refuses all requests: {error}")
            except EngineError as error:
                fault, is_busy = error, self._report(replica, error, setbacks)
            finally:
                slots.release(replica)
            if generation.count > count:
                setbacks = _Setbacks()
            if generation.finish_reason or pool.in_maintenance:
                continue
            if is_busy:
                affinity.start_waiting()
                try:
                    await self._wait_out(replica, setbacks)
                finally:
                    affinity.stop_waiting()
            elif fault:
                await self._back_off(replica, setbacks.failed, fault)

    async def score(self, token_ids: list[int], top_k: int) -> Scores:
        pool, setbacks = self._pool, _Setbacks()
        failed = setbacks.failed
        while True:
            await pool.slots.wait_until_serving()
            candidates = pool.serving
            # An input that kills engines must not be passed on to all of them.
            if len(set(failed)) >= MAX_REPLICAS_PER_SCORE:
                candidates = [replica for replica in candidates if replica in failed]
                if not candidates:
                    last_fault = failed[-1].state.fault
                    raise EngineError(f"scoring {len(token_ids)} tokens failed on two engines. {last_fault}")
            replica = self._best_scorer(candidates, setbacks)
            async with self._budgets[replica].spend(len(token_ids)), self._scoring:
                if pool.in_maintenance or not replica.is_serving:
                    continue
                try:
                    scores = await replica.score(token_ids, top_k, self._limits.request_timeout)
                except RefusedError as error:
                    raise RefusedError(f"engine {replica.endpoint.url}: {error}") from None
                except EngineError as error:
                    fault, is_busy = error, self._report(replica, error, setbacks)
                else:
                    pool.report_success(replica)
                    return scores
            if is_busy:
                await self._wait_out(replica, setbacks)
            elif not pool.in_maintenance:
                await self._back_off(replica, failed, fault)

    def _best_scorer(self, candidates: Sequence[Replica], setbacks: _Setbacks) -> Replica:
        def rank(replica: Replica) -> tuple[int, bool, float]:
            wait = (self._budgets[replica].demand + 1) * self._pool.slots.slowness(replica)
            return setbacks.failed.count(replica), replica in setbacks.busy, wait

        return min(candidates, key=rank)

    def _report(self, replica: Replica, error: EngineError, setbacks: _Setbacks) -> bool:
        """Returns whether the replica is only busy, for no longer than an update may take. Otherwise it has failed."""
        if isinstance(error, BusyError):
            setbacks.busy_since = setbacks.busy_since or time.monotonic()
            seconds = max(self._pool.report_busy(replica), time.monotonic() - setbacks.busy_since)
            if seconds < self._limits.control_timeout:
                return True
        self._pool.report_failure(replica, error)
        return False

    async def _wait_out(self, replica: Replica, setbacks: _Setbacks) -> None:
        """Returns at once while another replica is worth a try."""
        self._counters.retries += 1
        setbacks.busy.append(replica)
        tried = {*setbacks.busy, *setbacks.failed}
        untried = (one for one in self._pool.serving if one not in tried and not self._pool.slots.avoids(one))
        if len(setbacks.busy) >= MAX_BUSY_TRIES or not any(untried):
            ceiling = min(MAX_BUSY_WAIT, MIN_BUSY_WAIT * 2 ** min(setbacks.waits, 10))
            setbacks.busy.clear()
            setbacks.waits += 1
            await asyncio.sleep(self._random.uniform(ceiling / 2, ceiling))

    async def _back_off(self, replica: Replica, failed: list[Replica], fault: EngineError) -> None:
        failed.append(replica)
        if len(failed) > self._limits.retries:
            kind = ReplyError if isinstance(fault, ReplyError) else EngineError
            raise kind(f"engine {replica.endpoint.url}, after {len(failed)} tries: {fault}") from fault
        self._counters.retries += 1
        # The work of a removed replica moves at once.
        if replica.is_serving:
            ceiling = min(MAX_BACKOFF, backoff_seconds(self._limits, len(failed)))
            await asyncio.sleep(self._random.uniform(ceiling / 2, ceiling))


class _TokenBudget:
    """Bounds the tokens that are being scored on one replica."""

    def __init__(self, tokens: int) -> None:
        # Tokens that hold a part of the budget or wait for one.
        self.demand = 0
        self._free = tokens
        # First come, first served: short inputs must not starve a long one.
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def spend(self, tokens: int) -> AsyncIterator[None]:
        self.demand += tokens
        try:
            async with self._queue:
                while self._free < tokens:
                    self._released.clear()
                    await self._released.wait()
                self._free -= tokens
            try:
                yield
            finally:
                self._free += tokens
                self._released.set()
        finally:
            self.demand -= tokens
