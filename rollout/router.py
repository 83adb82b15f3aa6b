"""Sees each request through: it retries, moves work between engines, and notices those that keep failing."""

import asyncio
import random
from collections.abc import Sequence

from rollout.engine import Counters, Engine
from rollout.errors import EngineError, NotServedError, RefusedError, ReplyError, UnreachableError, WrongVersionError
from rollout.generation import Generation
from rollout.lanes import Lane
from rollout.records import Scores
from rollout.rotation import Rotation
from rollout.token_budget import TokenBudget
from rollout.transport import Limits

MAX_BACKOFF = 30.0
MAX_ENGINES_PER_SCORE = 2
MAX_FAILURES_IN_A_ROW = 3


class Router:
    def __init__(self, rotation: Rotation, limits: Limits, counters: Counters) -> None:
        self._rotation = rotation
        self._limits = limits
        self._counters = counters
        self._budgets = {engine: TokenBudget(limits.score_tokens) for engine in rotation.engines}
        self._scoring = asyncio.Semaphore(limits.requests_per_engine * len(rotation.engines))
        # Not the global generator, whose sequence belongs to the user.
        self._random = random.Random()

    async def finish(self, generation: Generation, lane: Lane) -> None:
        """Runs tries until `generation` has a finish reason. Only those that gain nothing count as failed."""
        rotation = self._rotation
        failed: list[Engine] = []
        while generation.finish_reason is None:
            count, fault = generation.count, None
            engine = (not failed and rotation.take_now(lane)) or await rotation.take(lane, failed)
            try:
                await engine.run_try(generation, self._limits.request_timeout)
                if generation.count == count and generation.finish_reason is None:
                    raise EngineError("it aborted the request before any token")
                engine.failures_in_a_row = 0
            except RefusedError as error:
                if not isinstance(error, NotServedError) or rotation.active in ([], [engine]):
                    raise RefusedError(f"engine {engine.endpoint.url}: {error}") from None
                fault = EngineError(str(error))
                rotation.remove(engine, f"refuses all requests: {error}")
            except EngineError as error:
                fault = error
                self._blame(engine, error)
            finally:
                rotation.release(engine)
            if generation.count > count:
                failed.clear()
            if generation.finish_reason or not rotation.is_open:
                continue
            if fault:
                failed.append(engine)
                await self._back_off(failed, fault)

    async def score(self, token_ids: list[int], top_k: int) -> Scores:
        rotation = self._rotation
        failed: list[Engine] = []
        while True:
            await rotation.wait_until_serving()
            candidates = rotation.active
            # An input that kills engines must not be passed on to all of them.
            if len(set(failed)) >= MAX_ENGINES_PER_SCORE:
                candidates = [engine for engine in candidates if engine in failed]
                if not candidates:
                    raise EngineError(f"scoring {len(token_ids)} tokens failed on two engines. {failed[-1].fault}")
            engine = min(candidates, key=lambda engine: (failed.count(engine), self._budgets[engine].demand))
            async with self._budgets[engine].spend(len(token_ids)), self._scoring:
                if not rotation.is_open or engine.fault:
                    continue
                try:
                    scores = await engine.score(token_ids, top_k, self._limits.request_timeout)
                except RefusedError as error:
                    raise RefusedError(f"engine {engine.endpoint.url}: {error}") from None
                except EngineError as error:
                    fault = error
                    self._blame(engine, error)
                else:
                    engine.failures_in_a_row = 0
                    return scores
            if rotation.is_open:
                failed.append(engine)
                await self._back_off(failed, fault)

    def _blame(self, engine: Engine, error: EngineError) -> None:
        # An update ends tries on purpose, and judges the engines by itself.
        if engine.fault or not self._rotation.is_open:
            return
        engine.failures_in_a_row += 1
        if isinstance(error, UnreachableError):
            engine.answers = False
            self._rotation.remove(engine, f"cannot be reached: {error}")
        elif isinstance(error, WrongVersionError):
            self._rotation.remove(engine, f"was restarted, or updated by someone else: {error}")
        elif engine.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            self._rotation.remove(engine, f"failed {engine.failures_in_a_row} requests in a row. The last: {error}")

    async def _back_off(self, failed: Sequence[Engine], fault: EngineError) -> None:
        if len(failed) > self._limits.retries:
            kind = ReplyError if isinstance(fault, ReplyError) else EngineError
            raise kind(f"engine {failed[-1].endpoint.url}, after {len(failed)} tries: {fault}") from fault
        self._counters.retries += 1
        # The work of an engine that has left moves at once.
        if failed[-1].fault is None:
            ceiling = min(MAX_BACKOFF, self._limits._pause_after(len(failed)))
            await asyncio.sleep(self._random.uniform(ceiling / 2, ceiling))
