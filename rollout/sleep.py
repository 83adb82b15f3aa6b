"""Has engines give up their GPUs for a while, and checks that they wake with the weights that they had."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollout.engine import Engine, answer_within
from rollout.errors import EngineError, RolloutError, UnreachableError
from rollout.records import TokenIds
from rollout.rotation import Rotation
from rollout.transport import Limits
from rollout.updates import drain
from rollout.weights import PROBE_TOKENS, Witness, tolerance_for


class Sleep:
    """One sleep of all engines. Its caller keeps updates and recoveries away."""

    def __init__(self, rotation: Rotation, probe: TokenIds, limits: Limits) -> None:
        self._rotation = rotation
        self._probe = probe.tolist()
        self._patience = limits.stall_timeout
        # Every engine that may be asleep, and what it scored before, if it was fit to.
        self._sleepers: dict[Engine, Witness | None] = {}

    @asynccontextmanager
    async def lasting(self) -> AsyncIterator[None]:
        with self._rotation.held():
            try:
                engines = [engine for engine in self._rotation.engines if engine.answers]
                for error in await asyncio.gather(*map(self._put_to_sleep, engines), return_exceptions=True):
                    if error:
                        raise error
                yield
            finally:
                await asyncio.gather(*map(self._wake, self._sleepers))

    async def _put_to_sleep(self, engine: Engine) -> None:
        try:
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
        except EngineError as error:
            self._sleepers.pop(engine, None)
            self._remove(engine, "did not go to sleep", error)

    async def _wake(self, engine: Engine) -> None:
        try:
            await engine.dialect.wake()
            if witness := self._sleepers[engine]:
                await witness.require_agreement(engine, self._patience)
        except RolloutError as error:
            self._remove(engine, "did not wake as it was", error)

    def _remove(self, engine: Engine, fault: str, error: RolloutError) -> None:
        engine.in_doubt, engine.answers = True, not isinstance(error, UnreachableError)
        self._rotation.remove(engine, f"{fault}: {error}")
        engine.interrupt()
