"""Gives engines new weights, and remembers them for engines that come back later."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollout.engine import Engine, answer_within
from rollout.errors import EngineError, RefusedError, RolloutError, UnreachableError, WeightUpdateError
from rollout.fleet import Fleet
from rollout.model import is_adapter
from rollout.rotation import Rotation
from rollout.threads import off_loop
from rollout.transport import Limits
from rollout.weights import CheckFailed, Measurement, Probe, WeightUpdate, Witness

# How often an update is made, if no engine takes it and they can be brought back.
UPDATE_ROUNDS = 3
# How long engines that have taken an update wait for the others, at least.
STRAGGLER_SECONDS = 15.0
DRAIN_GRACE = 2.0
FIRST_DRAIN_WAIT = 0.05


@dataclass
class _Weights:
    version: int
    path_for: Callable[[int], str]
    staging: contextlib.ExitStack
    checked: bool
    is_adapter: bool
    witness: Witness | None = None
    seconds_to_load: float = 0.0


class Updates:
    def __init__(self, fleet: Fleet, rotation: Rotation, limits: Limits) -> None:
        # Held while any engine's weights change.
        self.lock = asyncio.Lock()
        self._fleet = fleet
        self._rotation = rotation
        self._limits = limits
        self._current: _Weights | None = None

    @property
    def version(self) -> int:
        if self._current:
            return self._current.version
        return max(engine.version for engine in self._rotation.active or self._rotation.engines)

    async def publish(self, folder: Path, version: int, probe: Probe | None) -> WeightUpdate:
        """The weights become the current ones if any engine takes them. The others leave the rotation."""
        unused = staging = contextlib.ExitStack()
        try:
            path_for = await off_loop(lambda: staging.enter_context(self._fleet.stage_weights(folder)))
            weights = _Weights(version, path_for, staging, checked=probe is not None, is_adapter=is_adapter(folder))
            for rounds_left in reversed(range(UPDATE_ROUNDS)):
                async with self.lock:
                    earlier = self._current
                    try:
                        update = await self._update_all(weights, probe)
                    finally:
                        if self._current is weights:
                            unused = earlier.staging if earlier else contextlib.ExitStack()
                if update:
                    return update
                faults = " ".join(str(engine.fault) for engine in self._rotation.engines)
                # A first update that living engines fail shows a wrong set-up, which no restart mends.
                if not rounds_left or (not earlier and all(engine.answers for engine in self._rotation.engines)):
                    break
                try:
                    await self._rotation.wait_until_serving()
                except EngineError:
                    break
            raise WeightUpdateError(faults)
        finally:
            await off_loop(unused.close)

    async def restore(self, engine: Engine) -> bool:
        """With the lock held: brings an engine to the current weights. False if only an update can do that."""
        weights = self._current
        if weights is None:
            return not engine.in_doubt and engine.has_its_first_weights
        if engine.in_doubt or engine.dialect.version_label != str(weights.version):
            if weights.checked and not weights.witness:
                return False
            path = await off_loop(weights.path_for, engine.index)
            async with answer_within(max(self._limits.stall_timeout, 4 * weights.seconds_to_load)):
                await self._load(engine, path, weights, None)
        engine.in_doubt = True
        if weights.witness:
            await weights.witness.require_agreement(engine, self._limits.stall_timeout)
        engine.in_doubt = False
        engine.expect_version(weights.version)
        return True

    async def close(self) -> None:
        weights, self._current = self._current, None
        if weights:
            await off_loop(weights.staging.close)

    async def _update_all(self, weights: _Weights, probe: Probe | None) -> WeightUpdate | None:
        # Fetched first, so that the engines generate while the files travel.
        paths = await self._paths(weights)
        checking, start = asyncio.Lock(), time.monotonic()

        async def update(engine: Engine) -> Measurement | None:
            await self._load(engine, paths[engine], weights, probe)
            return await probe.measure(engine, checking) if probe else None

        with self._rotation.held():
            tasks = {engine: asyncio.create_task(update(engine)) for engine in paths if engine.answers}
            unfinished: Exception = EngineError("the update was cancelled")
            try:
                await self._wait_for_all_but_stragglers(list(tasks.values()))
                unfinished = UnreachableError("it did not finish in time")
            finally:
                taken = await self._settle(tasks, weights, unfinished)
            for task in tasks.values():
                error = None if task.cancelled() else task.exception()
                if error and not isinstance(error, RolloutError):
                    raise (isinstance(error, CheckFailed) and error.__cause__) or error
            if not taken:
                return None
            weights.seconds_to_load = time.monotonic() - start
            for engine, measurement in taken.items():
                if probe and measurement and not weights.witness:
                    weights.witness = await probe.witness(engine, measurement)
        gap = max((measurement.gap for measurement in taken.values() if measurement), default=None)
        left_out = tuple(str(engine.fault) for engine in self._rotation.engines if engine not in taken)
        return WeightUpdate(weights.version, gap, left_out)

    async def _paths(self, weights: _Weights) -> dict[Engine, str]:
        engines = [engine for engine in self._rotation.engines if engine.answers]
        fetches = (off_loop(weights.path_for, engine.index) for engine in engines)
        paths = {}
        for engine, path in zip(engines, await asyncio.gather(*fetches, return_exceptions=True), strict=True):
            if isinstance(path, EngineError):
                self._rotation.remove(engine, f"did not get the files of version {weights.version}: {path}")
            elif isinstance(path, BaseException):
                raise path
            else:
                paths[engine] = path
        return paths

    async def _wait_for_all_but_stragglers(self, tasks: Sequence[asyncio.Task[Measurement | None]]) -> None:
        start, pending = time.monotonic(), set(tasks)
        patience = min(STRAGGLER_SECONDS, self._limits.stall_timeout)
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if pending and any(task.exception() is None for task in done):
                await asyncio.wait(pending, timeout=max(patience, 2 * (time.monotonic() - start)))
                return

    async def _settle(
        self, tasks: dict[Engine, asyncio.Task[Measurement | None]], weights: _Weights, unfinished: Exception
    ) -> dict[Engine, Measurement | None]:
        """Admits the engines that finished, and removes the others, before anything else can run."""
        taken = {}
        for engine, task in tasks.items():
            error = task.exception() if task.done() else unfinished
            task.cancel()
            if error is None:
                taken[engine], engine.in_doubt, self._current = task.result(), False, weights
                self._rotation.admit(engine)
            else:
                engine.answers = not isinstance(error, UnreachableError)
                reason = str(error) or type(error).__name__
                self._rotation.remove(engine, f"did not take version {weights.version}: {reason}")
                engine.interrupt()
        for engine in [engine for engine in self._rotation.active if taken and engine not in taken]:
            self._rotation.remove(engine, f"was not sent version {weights.version}")
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        return taken

    async def _load(self, engine: Engine, path: str, weights: _Weights, probe: Probe | None) -> None:
        async with answer_within(self._limits.stall_timeout):
            in_doubt, engine.in_doubt = engine.in_doubt, True
            try:
                # A client that was stopped may have left it asleep.
                await engine.dialect.wake()
                await engine.dialect.pause()
            except RefusedError:
                engine.in_doubt = in_doubt
                raise
            await drain(engine)
            # Only now, when the probe has no queue to wait in. An engine with a fault may be unable to sample.
            if probe and probe.tests_cache and engine.fault is None:
                await engine.dialect.resume()
                await probe.fill_cache(engine)
                await engine.dialect.pause()
        load = engine.dialect.load_adapter if weights.is_adapter else engine.dialect.load_weights
        await load(path, weights.version)
        async with answer_within(self._limits.stall_timeout):
            await engine.dialect.resume()
        engine.expect_version(weights.version)


async def drain(engine: Engine) -> None:
    """Ends every try on a paused engine. One that arrived after the pause would wait there for ever."""
    wait, silent = FIRST_DRAIN_WAIT, 0.0
    while True:
        heard = engine.heard
        if await engine.wait_until_idle(wait):
            return await engine.finish_aborts()
        silent = silent + wait if engine.heard == heard else 0
        if silent >= DRAIN_GRACE:
            engine.interrupt()
        elif silent:
            await engine.dialect.pause()
            wait = min(2 * wait, DRAIN_GRACE / 2)
