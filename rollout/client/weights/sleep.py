"""Puts engines to sleep, so that they free their GPUs, and checks that they wake with the same weights."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from rollout.client.pool import ReplicaPool
from rollout.client.replica import Replica, answer_within
from rollout.client.weights.update import RESTART_POLL, drain
from rollout.client.weights.verify import PROBE_TOKENS, ReferenceScores, tolerance_for
from rollout.errors import EngineError, RolloutError, UnreachableError
from rollout.records import TokenIds

SLEEP_ROUNDS = 3


class Sleep:
    """One sleep of all replicas. `probe` is scored before and after it."""

    def __init__(self, pool: ReplicaPool, is_restarting: Callable[[], bool], probe: TokenIds, timeout: float) -> None:
        self._pool = pool
        self._is_restarting = is_restarting
        self._probe = probe.tolist()
        self._timeout = timeout
        # Every replica that may be asleep, and what it scored before, if it could.
        self._sleepers: dict[Replica, ReferenceScores | None] = {}

    @asynccontextmanager
    async def asleep(self) -> AsyncIterator[None]:
        """Keeps all replicas asleep inside the block.

        One that stays awake would keep the trainer's memory. So it is recovered first, and all try again.
        """
        for _ in range(SLEEP_ROUNDS):
            async with self._maintenance_without_restarts():
                try:
                    if not (faults := await self._put_all_to_sleep()):
                        yield
                        return
                finally:
                    await asyncio.gather(*map(self._wake, list(self._sleepers)))
        raise EngineError(f"the engines cannot give up their GPUs. {' '.join(faults)}")

    @asynccontextmanager
    async def _maintenance_without_restarts(self) -> AsyncIterator[None]:
        while True:
            async with self._pool.maintenance():
                if not self._is_restarting():
                    yield
                    return
            await asyncio.sleep(RESTART_POLL)

    async def _put_all_to_sleep(self) -> list[str]:
        replicas, faults = self._pool.reachable, []
        outcomes = await asyncio.gather(*map(self._put_to_sleep, replicas), return_exceptions=True)
        for replica, error in zip(replicas, outcomes, strict=True):
            if isinstance(error, EngineError):
                self._sleepers.pop(replica, None)
                faults.append(self._remove(replica, "did not go to sleep", error))
            elif error:
                raise error
        return faults

    async def _put_to_sleep(self, replica: Replica) -> None:
        await self._pool.wait_for_turn_to_pause(replica)
        async with answer_within(self._timeout):
            await replica.dialect.pause()
            self._sleepers[replica] = None
            await drain(replica)
            # Only now, when the probe has no queue to wait in.
            if replica.is_serving and replica.can_score:
                await replica.dialect.resume()
                scores = await replica.score(self._probe, 0, self._timeout)
                tolerance = tolerance_for(replica.endpoint.dtype)
                self._sleepers[replica] = ReferenceScores(self._probe, scores.logprobs[-PROBE_TOKENS:], tolerance)
        await replica.dialect.sleep()

    async def _wake(self, replica: Replica) -> None:
        reference = self._sleepers.pop(replica)
        try:
            await replica.dialect.wake()
            await replica.dialect.resume()
            if reference:
                await reference.require_agreement(replica, self._timeout)
        except RolloutError as error:
            self._remove(replica, "did not wake with its weights", error)

    def _remove(self, replica: Replica, fault: str, error: RolloutError) -> str:
        self._pool.set_unverified(replica, True)
        self._pool.remove(replica, f"{fault}: {error}", unreachable=isinstance(error, UnreachableError))
        replica.interrupt()
        return str(replica.state.fault)
