"""Gives each try an engine. No request reaches one during an update, or while its weights are in doubt."""

import asyncio
import random
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from rollout.engine import Counters, Engine
from rollout.errors import EngineError, RefusedError, ReplyError, WeightUpdateError
from rollout.generation import Generation
from rollout.records import Scores
from rollout.token_budget import TokenBudget
from rollout.transport import Limits

MAX_BACKOFF = 30.0
MAX_ENGINES_PER_SCORE = 2


class Router:
    def __init__(self, engines: Sequence[Engine], limits: Limits, counters: Counters) -> None:
        self.engines = engines
        self._limits = limits
        self._counters = counters
        self._permits = asyncio.Semaphore(limits.requests_per_engine * len(engines))
        self._budgets = {engine: TokenBudget(limits.score_tokens) for engine in engines}
        self._updating = asyncio.Lock()
        self._open = asyncio.Event()
        self._open.set()
        # Not the global generator, whose sequence belongs to the user.
        self._random = random.Random()

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[None]:
        """Keeps new tries, retries and continuations in the client."""
        async with self._updating:
            self._open.clear()
            try:
                yield
            finally:
                self._open.set()

    async def finish(self, generation: Generation) -> None:
        """Runs tries until `generation` has a finish reason. Only those that gain nothing count as failed."""
        failed: list[Engine] = []
        while generation.finish_reason is None:
            count, fault = generation.count, None
            async with self._permits:
                if not self._open.is_set():
                    await self._wait_until_open()
                engine = self._choose(failed)
                try:
                    await engine.run_try(generation, self._limits.request_timeout)
                except RefusedError as error:
                    raise RefusedError(f"engine {engine.endpoint.url}: {error}") from None
                except EngineError as error:
                    fault = error
            if generation.count > count:
                failed.clear()
            if generation.finish_reason or not self._open.is_set():
                continue
            if fault or generation.count == count:
                failed.append(engine)
                await self._back_off(failed, fault or EngineError("it aborted the request before any token"))

    async def score(self, token_ids: list[int], top_k: int) -> Scores:
        failed: list[Engine] = []
        while True:
            await self._wait_until_open()
            candidates = self._trusted()
            # An input that kills engines must not be passed on to all of them.
            if len(set(failed)) >= MAX_ENGINES_PER_SCORE:
                candidates = [engine for engine in candidates if engine in failed] or candidates
            engine = min(candidates, key=lambda engine: (failed.count(engine), self._budgets[engine].demand))
            async with self._budgets[engine].spend(len(token_ids)), self._permits:
                if not self._open.is_set() or engine.doubt:
                    continue
                try:
                    return await engine.score(token_ids, top_k, self._limits.request_timeout)
                except RefusedError as error:
                    raise RefusedError(f"engine {engine.endpoint.url}: {error}") from None
                except EngineError as error:
                    fault = error
            if self._open.is_set():
                failed.append(engine)
                await self._back_off(failed, fault)

    async def _wait_until_open(self) -> None:
        while not self._open.is_set():
            await self._open.wait()

    def _choose(self, failed: Sequence[Engine]) -> Engine:
        trusted = self._trusted()
        if len(trusted) == 1:
            return trusted[0]
        return min(trusted, key=lambda engine: (failed.count(engine), engine.load))

    def _trusted(self) -> list[Engine]:
        trusted = [engine for engine in self.engines if engine.doubt is None]
        if not trusted:
            raise WeightUpdateError(
                f"no engine holds checked weights, so call load_weights again. {self.engines[0].doubt}"
            )
        return trusted

    async def _back_off(self, failed: Sequence[Engine], fault: EngineError) -> None:
        if len(failed) > self._limits.retries:
            kind = ReplyError if isinstance(fault, ReplyError) else EngineError
            raise kind(f"engine {failed[-1].endpoint.url}, after {len(failed)} tries: {fault}") from fault
        self._counters.retries += 1
        ceiling = min(MAX_BACKOFF, self._limits.backoff * 2 ** min(len(failed) - 1, 30))
        await asyncio.sleep(self._random.uniform(ceiling / 2, ceiling))
