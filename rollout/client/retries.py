"""Retries requests, on another replica where there is one, and continues generations that were interrupted."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rollout.client.affinity import Affinity
from rollout.client.counters import Counters
from rollout.client.generation import Generation
from rollout.client.pool import ReplicaPool
from rollout.client.replica import Replica
from rollout.errors import EngineError, NotServedError, RefusedError, ReplyError
from rollout.limits import Limits, backoff_seconds
from rollout.records import Scores

MAX_BACKOFF = 30.0
MAX_REPLICAS_PER_SCORE = 2


class Retrier:
    def __init__(self, pool: ReplicaPool, limits: Limits, counters: Counters) -> None:
        self._pool = pool
        self._limits = limits
        self._counters = counters
        self._budgets = {replica: _TokenBudget(limits.score_tokens) for replica in pool.replicas}
        self._scoring = asyncio.Semaphore(limits.requests_per_engine * len(pool.replicas))
        # Not the global generator, whose sequence belongs to the user.
        self._random = random.Random()

    async def finish(self, generation: Generation, affinity: Affinity) -> None:
        """Makes attempts until `generation` has a finish reason. Only those that gain no token count as failed."""
        pool, slots = self._pool, self._pool.slots
        failed: list[Replica] = []
        while generation.finish_reason is None:
            count, fault = generation.count, None
            replica = (not failed and slots.acquire_now(affinity)) or await slots.acquire(affinity, failed)
            try:
                await replica.attempt(generation, self._limits.request_timeout)
                if generation.count == count and generation.finish_reason is None:
                    raise EngineError("it aborted the request before any token")
                pool.report_success(replica)
            except RefusedError as error:
                if not isinstance(error, NotServedError) or pool.serving in ([], [replica]):
                    raise RefusedError(f"engine {replica.endpoint.url}: {error}") from None
                fault = EngineError(str(error))
                pool.remove(replica, f"refuses all requests: {error}")
            except EngineError as error:
                fault = error
                pool.report_failure(replica, error)
            finally:
                slots.release(replica)
            if generation.count > count:
                failed.clear()
            if generation.finish_reason or pool.in_maintenance:
                continue
            if fault:
                failed.append(replica)
                await self._back_off(failed, fault)

    async def score(self, token_ids: list[int], top_k: int) -> Scores:
        pool = self._pool
        failed: list[Replica] = []
        while True:
            await pool.slots.wait_until_serving()
            candidates = pool.serving
            # An input that kills engines must not be passed on to all of them.
            if len(set(failed)) >= MAX_REPLICAS_PER_SCORE:
                candidates = [replica for replica in candidates if replica in failed]
                if not candidates:
                    last_fault = failed[-1].state.fault
                    raise EngineError(f"scoring {len(token_ids)} tokens failed on two engines. {last_fault}")
            replica = min(candidates, key=lambda replica: (failed.count(replica), self._budgets[replica].demand))
            async with self._budgets[replica].spend(len(token_ids)), self._scoring:
                if pool.in_maintenance or not replica.is_serving:
                    continue
                try:
                    scores = await replica.score(token_ids, top_k, self._limits.request_timeout)
                except RefusedError as error:
                    raise RefusedError(f"engine {replica.endpoint.url}: {error}") from None
                except EngineError as error:
                    fault = error
                    pool.report_failure(replica, error)
                else:
                    pool.report_success(replica)
                    return scores
            if not pool.in_maintenance:
                failed.append(replica)
                await self._back_off(failed, fault)

    async def _back_off(self, failed: Sequence[Replica], fault: EngineError) -> None:
        if len(failed) > self._limits.retries:
            kind = ReplyError if isinstance(fault, ReplyError) else EngineError
            raise kind(f"engine {failed[-1].endpoint.url}, after {len(failed)} tries: {fault}") from fault
        self._counters.retries += 1
        # The work of a removed replica moves at once.
        if failed[-1].is_serving:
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
