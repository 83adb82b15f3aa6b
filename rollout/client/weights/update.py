"""Updates the replicas' weights through any transport, and keeps the current ones for replicas that recover."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rollout.client.pool import ReplicaPool
from rollout.client.replica import Replica, answer_within
from rollout.client.weights.calibration import Calibration
from rollout.client.weights.fleet_check import CheckFailed, FleetCheck
from rollout.client.weights.transport import WeightTransport
from rollout.client.weights.verify import Probe, ReferenceScores
from rollout.errors import EngineError, RefusedError, RolloutError, UnreachableError, WeightUpdateError
from rollout.limits import Limits

# How often an update is tried, if no replica takes it and they can be brought back.
UPDATE_ROUNDS = 3
# How long replicas that have taken an update wait for the next one, at least.
STRAGGLER_SECONDS = 15.0
DRAIN_GRACE = 2.0
FIRST_DRAIN_WAIT = 0.05
RESTART_POLL = 0.05


@dataclass(frozen=True)
class WeightUpdate:
    """The result of a weight update.

    Attributes:
        probe_gap: The largest mean absolute logprob difference on any engine, or None without a check.
        left_out: For each engine that does not hold this version yet, why not.
    """

    version: int
    probe_gap: float | None
    left_out: tuple[str, ...] = ()

    @property
    def verified(self) -> bool:
        return self.probe_gap is not None


@dataclass
class _Weights:
    version: int
    transport: WeightTransport
    checked: bool
    reference: ReferenceScores | None = None
    seconds_to_load: float = 0.0
    was_taken: bool = False


class WeightUpdater:
    def __init__(self, pool: ReplicaPool, limits: Limits) -> None:
        self._pool = pool
        self._limits = limits
        self._current: _Weights | None = None
        # Those that no replica can need any more.
        self._unused: list[WeightTransport] = []

    @property
    def version(self) -> int:
        if self._current:
            return self._current.version
        return max(replica.version for replica in self._pool.serving or self._pool.replicas)

    async def update(
        self, transport: WeightTransport, version: int, probe: Probe | None, calibration: Calibration | None = None
    ) -> WeightUpdate:
        """Sends new weights, which become the current ones if any replica takes them. The others are removed."""
        pool, weights = self._pool, _Weights(version, transport, checked=probe is not None)
        try:
            await transport.open()
            for rounds_left in reversed(range(UPDATE_ROUNDS)):
                if update := await self._update_all(weights, probe, calibration):
                    return update
                faults = " ".join(str(replica.state.fault) for replica in pool.replicas)
                # A first update that reachable engines fail shows a wrong set-up, which no restart fixes.
                if not rounds_left or (not self._current and len(pool.reachable) == len(pool.replicas)):
                    break
                try:
                    # Where the earlier weights are gone, only another round can bring a replica back.
                    await self.wait_for_a_replica(must_serve=not self._current or self._current.transport.can_resend)
                except EngineError:
                    break
            raise WeightUpdateError(faults)
        finally:
            if not weights.was_taken:
                self._unused.append(transport)
            await self._close_unused()

    async def restore(self, replica: Replica) -> bool:
        """Brings a replica to the current weights, inside `pool.recovery()`. False if only an update can do that."""
        weights, timeout = self._current, self._limits.stall_timeout
        if weights is None:
            return not replica.state.unverified and replica.has_its_first_weights
        if replica.state.unverified or replica.dialect.version_label != str(weights.version):
            if not weights.transport.can_resend or (weights.checked and not weights.reference):
                return False
            if failures := await weights.transport.prepare([replica]):
                raise failures[replica]
            async with answer_within(max(timeout, 4 * weights.seconds_to_load)):
                await self._load(replica, weights, None)
        self._pool.set_unverified(replica, True)
        if weights.reference:
            await weights.reference.require_agreement(replica, timeout)
        self._pool.set_unverified(replica, False)
        self._pool.expect_version(replica, weights.version)
        return True

    async def wait_for_a_replica(self, *, must_serve: bool) -> None:
        """Waits until one serves, or else until one can be reached. Raises in an outage."""
        while must_serve or not self._pool.reachable:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESTART_POLL):
                    await self._pool.slots.wait_until_serving()
                    return

    async def close(self) -> None:
        self._replace_current(None)
        await self._close_unused()

    def _replace_current(self, weights: _Weights | None) -> None:
        if self._current and self._current is not weights:
            self._unused.append(self._current.transport)
        self._current = weights

    async def _close_unused(self) -> None:
        while self._unused:
            await self._unused.pop().close()

    async def _update_all(
        self, weights: _Weights, probe: Probe | None, calibration: Calibration | None
    ) -> WeightUpdate | None:
        """One round of an update. None if no replica took it."""
        prepared: list[Replica] = []
        patience = min(STRAGGLER_SECONDS, self._limits.stall_timeout)
        check = FleetCheck(probe, patience, calibration) if probe else None

        async def prepare() -> None:
            replicas = self._pool.reachable
            failures = await weights.transport.prepare(replicas)
            for replica, error in failures.items():
                self._pool.remove(replica, f"did not get the weights of version {weights.version}: {error}")
            prepared.extend(replica for replica in replicas if replica.is_reachable and replica not in failures)

        async def update(replica: Replica) -> float | None:
            await self._pool.wait_for_turn_to_pause(replica)
            await self._load(replica, weights, probe)
            return await check.measure(replica) if check else None

        async with self._pool.maintenance(prepare):
            start = time.monotonic()
            tasks = {replica: asyncio.create_task(update(replica)) for replica in prepared}
            unfinished: Exception = EngineError("the update was cancelled")
            try:
                await _wait_for_all_but_stragglers(tasks, check.sampled if check else (), patience)
                unfinished = UnreachableError("it did not finish in time")
            finally:
                updated = await self._admit_or_remove(tasks, weights, unfinished)
            for task in tasks.values():
                error = None if task.cancelled() else task.exception()
                if error and not isinstance(error, RolloutError):
                    raise (isinstance(error, CheckFailed) and error.__cause__) or error
            if not updated:
                return None
            weights.seconds_to_load = time.monotonic() - start
            weights.reference = check.finish() if check else None
        gap = max((gap for gap in updated.values() if gap is not None), default=None)
        left_out = tuple(str(replica.state.fault) for replica in self._pool.replicas if replica not in updated)
        return WeightUpdate(weights.version, gap, left_out)

    async def _admit_or_remove(
        self, tasks: dict[Replica, asyncio.Task[float | None]], weights: _Weights, unfinished: Exception
    ) -> dict[Replica, float | None]:
        """Admits the replicas that finished, and removes the others, before anything else can run."""
        pool, updated = self._pool, {}
        for replica, task in tasks.items():
            error = task.exception() if task.done() else unfinished
            task.cancel()
            if error is None:
                updated[replica] = task.result()
                self._replace_current(weights)
                weights.was_taken = True
                pool.admit(replica)
            else:
                fault = f"did not take version {weights.version}: {str(error) or type(error).__name__}"
                pool.remove(replica, fault, unreachable=isinstance(error, UnreachableError))
                replica.interrupt()
        for replica in [replica for replica in pool.serving if updated and replica not in updated]:
            pool.remove(replica, f"was not sent version {weights.version}")
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        return updated

    async def _load(self, replica: Replica, weights: _Weights, probe: Probe | None) -> None:
        async with answer_within(self._limits.stall_timeout):
            was_unverified = replica.state.unverified
            self._pool.set_unverified(replica, True)
            try:
                # A client that was stopped may have left it asleep.
                await replica.dialect.wake()
                await replica.dialect.pause()
            except RefusedError:
                self._pool.set_unverified(replica, was_unverified)
                raise
            await drain(replica)
            # Only now, when the probe has no queue to wait in. A removed replica may be unable to sample.
            if probe and probe.tests_cache and replica.is_serving:
                await replica.dialect.resume()
                await probe.fill_cache(replica)
                await replica.dialect.pause()
        await weights.transport.send(replica, weights.version)
        async with answer_within(self._limits.stall_timeout):
            await replica.dialect.resume()
        self._pool.expect_version(replica, weights.version)


async def _wait_for_all_but_stragglers(
    tasks: Mapping[Replica, asyncio.Task[float | None]], exempt: Collection[Replica], patience: float
) -> None:
    """Once one replica has succeeded, waits as long as others keep finishing, and for those that are `exempt`."""
    start, pending = time.monotonic(), set(tasks.values())
    while pending:
        done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if any(task.exception() is None for task in done):
            break
    finished_at = [time.monotonic()]
    patience = max(patience, 2 * (finished_at[0] - start))
    for task in pending:
        task.add_done_callback(lambda _: finished_at.append(time.monotonic()))
    while pending := {task for task in pending if not task.done()}:
        if (left := finished_at[-1] + patience - time.monotonic()) > 0:
            await asyncio.wait(pending, timeout=left)
        elif ours := pending & {tasks[replica] for replica in exempt}:
            await asyncio.wait(ours)
        else:
            return


async def drain(replica: Replica) -> None:
    """Ends every attempt on a paused replica. One that arrived after the pause would wait there for ever."""
    wait, silent = FIRST_DRAIN_WAIT, 0.0
    while True:
        reply_count = replica.reply_count
        if await replica.wait_until_idle(wait):
            return await replica.finish_aborts()
        silent = silent + wait if replica.reply_count == reply_count else 0
        if silent >= DRAIN_GRACE:
            replica.interrupt()
        elif silent:
            await replica.dialect.pause()
            wait = min(2 * wait, DRAIN_GRACE / 2)
