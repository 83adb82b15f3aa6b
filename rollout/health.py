"""Finds frozen engines, and brings engines that left the rotation back.

Health is judged by progress: a server can answer `/health` long after its scheduler has stopped.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from rollout.engine import Connection, Counters, Engine, answer_within
from rollout.errors import EngineError, UnreachableError
from rollout.fleet import Endpoint, Fleet
from rollout.rotation import Rotation
from rollout.threads import in_daemon_thread
from rollout.transport import Limits
from rollout.updates import Updates
from rollout.weights import sample_fixed_length

# Attempts at each engine before an outage may fail requests: one in place, and two restarts.
MIN_ATTEMPTS = 3
MIN_PAUSE, MAX_PAUSE = 0.01, 10.0
CANARY_PROMPT = [0]

log = logging.getLogger(__name__)


class Health:
    def __init__(
        self,
        fleet: Fleet,
        connect: Callable[[Endpoint], Awaitable[Connection]],
        rotation: Rotation,
        updates: Updates,
        limits: Limits,
        counters: Counters,
    ) -> None:
        self._fleet = fleet
        self._connect = connect
        self._rotation = rotation
        self._updates = updates
        self._limits = limits
        self._counters = counters
        self._attempts = dict.fromkeys(rotation.engines, 0)
        self._starting: set[Engine] = set()
        self._keepers = [asyncio.create_task(self._keep(engine)) for engine in rotation.engines]

    @property
    def is_restarting(self) -> bool:
        """Whether an engine is starting, or is about to for the first time since its fault."""
        due = (engine.fault and attempts < MIN_ATTEMPTS - 1 for engine, attempts in self._attempts.items())
        return self._fleet.can_restart and bool(self._starting or any(due))

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, engine: Engine) -> None:
        while True:
            await self._watch(engine)
            await self._recover(engine)
            self._attempts[engine] = 0

    async def _watch(self, engine: Engine) -> None:
        """Returns when the engine has left the rotation."""
        patience = self._limits.stall_timeout
        while True:
            heard = engine.heard
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience / 2):
                    await engine.left.wait()
                return
            if self._is_silent(engine, heard):
                progressed = await self._shows_progress(engine, patience / 2)
                if not progressed and self._is_silent(engine, heard):
                    engine.answers = False
                    fault = f"made no progress for {patience:g} s (raise stall_timeout if it is only slow)"
                    self._rotation.remove(engine, fault)
                    engine.interrupt()
                    return

    def _is_silent(self, engine: Engine, heard: int) -> bool:
        return bool(engine.load) and engine.heard == heard and self._rotation.is_open and engine.fault is None

    async def _shows_progress(self, engine: Engine, seconds: float) -> bool:
        """A busy engine may send nothing for long, and keep a new request waiting. Then its counters tell."""

        async def canary() -> None:
            await self._rotation.wait_until_serving()
            await sample_fixed_length(engine, CANARY_PROMPT, 1, 1.0, None, seconds)

        signs = [asyncio.ensure_future(sign) for sign in (canary(), engine.dialect.wait_for_progress())]
        try:
            for sign in asyncio.as_completed(signs, timeout=seconds):
                # Whatever an outside dialect raises, it is no sign of progress.
                with contextlib.suppress(Exception):
                    await sign
                    return True
            return False
        finally:
            for task in signs:
                task.cancel()
            await asyncio.gather(*signs, return_exceptions=True)

    async def _recover(self, engine: Engine) -> None:
        # One that fell behind in an update may only be slow.
        endpoint, restart = engine.endpoint, not (engine.answers or engine.in_doubt)
        while engine.fault:
            try:
                if restart and self._fleet.can_restart:
                    endpoint = await self._restart(engine) or endpoint
                if await self._readmit(engine, endpoint):
                    return
                engine.last_recovery_error = "only an update can give it checked weights, so call load_weights"
                restart = engine.in_doubt
            # A keeper that ended would leave requests waiting for ever, whatever a fleet or a dialect raised.
            except Exception as error:
                engine.last_recovery_error, restart = str(error) or type(error).__name__, True
                if isinstance(error, UnreachableError) and engine.fault:
                    engine.answers = False
                    engine.interrupt()
                level = logging.WARNING if self._fleet.can_restart else logging.INFO
                log.log(level, "Engine %s is not back yet: %s", endpoint.url, engine.last_recovery_error)
            finally:
                self._starting.discard(engine)
            self._attempts[engine] += 1
            self._give_up_if_hopeless()
            pause = self._limits._pause_after(self._attempts[engine])
            await asyncio.sleep(min(max(pause, MIN_PAUSE), MAX_PAUSE))

    async def _restart(self, engine: Engine) -> Endpoint | None:
        async with self._updates.lock:
            if engine.fault is None:
                return None
            engine.answers = False
            self._starting.add(engine)
        engine.interrupt()
        self._counters.restarts += 1
        endpoint = await in_daemon_thread(lambda: self._fleet.restart(engine.index))
        engine.in_doubt = False
        return endpoint

    async def _readmit(self, engine: Engine, endpoint: Endpoint) -> bool:
        patience = self._limits.stall_timeout
        connection = await self._connect(endpoint)
        if not engine.answers:
            engine.connect(connection)
            await self._require_answer(engine)
            engine.answers = True
        async with self._updates.lock:
            # An update may have taken it back.
            if engine.fault:
                engine.connect(connection)
                if not await self._updates.restore(engine):
                    return False
                await sample_fixed_length(engine, CANARY_PROMPT, 1, 1.0, None, patience)
                self._rotation.admit(engine)
        return True

    async def _require_answer(self, engine: Engine) -> None:
        """Asked outside the lock, so that an engine that is still frozen holds up no update."""
        patience = self._limits.stall_timeout
        async with answer_within(patience):
            if engine.in_doubt:
                await engine.dialect.wake()
                await engine.dialect.resume()
            # An error is an answer: its weights may be half loaded.
            with contextlib.suppress(EngineError):
                await sample_fixed_length(engine, CANARY_PROMPT, 1, 1.0, None, 2 * patience)

    def _give_up_if_hopeless(self) -> None:
        rotation = self._rotation
        overdue = time.monotonic() - rotation.last_left_at >= self._limits.outage_timeout
        if not rotation.active and rotation.is_open and overdue and min(self._attempts.values()) >= MIN_ATTEMPTS:
            rotation.give_up()
