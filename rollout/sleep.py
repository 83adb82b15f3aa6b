"""Has engines give up their GPUs for a while, and checks that they wake with the weights that they had."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollout.engine import Engine, answer_within
from rollout.errors import EngineError, RolloutError, UnreachableError
from rollout.health import Health
from rollout.records import TokenIds
from rollout.rotation import Rotation
from rollout.transport import Limits
from rollout.updates import drain
from rollout.weights import PROBE_TOKENS, Witness, tolerance_for

SLEEP_ROUNDS = 3
RESTART_POLL = 0.05


class Sleep:
    """One sleep of all engines. `lock` keeps updates and restarts away meanwhile."""

    def __init__(self, rotation: Rotation, health: Health, lock: asyncio.Lock, probe: TokenIds, limits: Limits) -> None:
        self._rotation = rotation
        self._health = health
        self._lock = lock
        self._probe = probe.tolist()
        self._patience = limits.stall_timeout
        # Every engine that may be asleep, and what it scored before, if it was fit to.
        self._sleepers: dict[Engine, Witness | None] = {}

    @asynccontextmanager
    async def lasting(self) -> AsyncIterator[None]:
        """An engine that stays awake would keep the trainer's memory. So it is brought back, and all try again."""
        for _ in range(SLEEP_ROUNDS):
            async with self._without_restarts():
                with self._rotation.held():
                    try:
                        if not (faults := await self._put_all_to_sleep()):
                            yield
                            return
                    finally:
                        await asyncio.gather(*map(self._wake, list(self._sleepers)))
        raise EngineError(f"the engines cannot give up their GPUs. {' '.join(faults)}")

    @asynccontextmanager
    async def _without_restarts(self) -> AsyncIterator[None]:
        while True:
            async with self._lock:
                if not self._health.is_restarting:
                    yield
                    return
            await asyncio.sleep(RESTART_POLL)

    async def _put_all_to_sleep(self) -> list[str]:
        engines, faults = [engine for engine in self._rotation.engines if engine.answers], []
        outcomes = await asyncio.gather(*map(self._put_to_sleep, engines), return_exceptions=True)
        for engine, error in zip(engines, outcomes, strict=True):
            if isinstance(error, EngineError):
                self._sleepers.pop(engine, None)
                faults.append(self._remove(engine, "did not go to sleep", error))
            elif error:
                raise error
        return faults

    async def _put_to_sleep(self, engine: Engine) -> None:
        async with answer_within(self._patience):
            await engine.dialect.pause()
            self._sleepers[engine] = None
            await drain(engine)
            # Only now, when it has no queue to wait in.
            if engine.fault is None and engine.can_score:
                await engine.dialect.resume()
                scores = await engine.score(self._probe, 0, self._patience)
                tolerance = tolerance_for(engine.endpoint.dtype)
                self._sleepers[engine] = Witness(self._probe, scores.logprobs[-PROBE_TOKENS:], tolerance)
        await engine.dialect.sleep()

    async def _wake(self, engine: Engine) -> None:
        witness = self._sleepers.pop(engine)
        try:
            await engine.dialect.wake()
            await engine.dialect.resume()
            if witness:
                await witness.require_agreement(engine, self._patience)
        except RolloutError as error:
            self._remove(engine, "did not wake as it was", error)

    def _remove(self, engine: Engine, fault: str, error: RolloutError) -> str:
        engine.in_doubt, engine.answers = True, not isinstance(error, UnreachableError)
        self._rotation.remove(engine, f"{fault}: {error}")
        engine.interrupt()
        return str(engine.fault)
