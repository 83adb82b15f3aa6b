"""Detects frozen replicas, and recovers removed ones: in place if possible, and otherwise by a restart.

Health is judged by progress: a server can answer `/health` long after its scheduler has stopped.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from rollout.client.counters import Counters
from rollout.client.pool import ReplicaPool
from rollout.client.replica import Connection, Replica, ReplicaState, Status, answer_within
from rollout.client.weights.update import WeightUpdater
from rollout.client.weights.verify import sample_fixed_length
from rollout.errors import EngineError, UnreachableError
from rollout.fleet import Endpoint, Fleet
from rollout.limits import Limits, backoff_seconds
from rollout.threads import in_daemon_thread

# Attempts at each replica before an outage may fail requests: one in place, and two restarts.
MIN_ATTEMPTS = 3
# Restarts in a row that may fail to bring a replica back. One that cannot load its model would never come back.
MAX_RESTARTS = 5
MIN_BACKOFF, MAX_BACKOFF = 0.01, 10.0
CANARY_PROMPT = [0]

log = logging.getLogger(__name__)


class HealthMonitor:
    """Runs one background task for each replica, until it is closed."""

    def __init__(
        self,
        fleet: Fleet,
        connect: Callable[[Endpoint], Awaitable[Connection]],
        lacked_files_since: Callable[[float], bool],
        pool: ReplicaPool,
        updater: WeightUpdater,
        limits: Limits,
        counters: Counters,
    ) -> None:
        self.recovery_errors: dict[Replica, str] = {}
        self._fleet = fleet
        self._connect = connect
        self._lacked_files_since = lacked_files_since
        self._pool = pool
        self._updater = updater
        self._limits = limits
        self._counters = counters
        self._attempts = dict.fromkeys(pool.replicas, 0)
        self._restarts = dict.fromkeys(pool.replicas, 0)
        self._abandoned: set[Replica] = set()
        self._tasks = [asyncio.create_task(self._monitor(replica)) for replica in pool.replicas]

    def is_restarting(self) -> bool:
        """Whether a replica is restarting, or is about to for the first time since its fault."""
        return self._fleet.can_restart and any(
            replica.state.status is Status.RESTARTING or (not replica.is_serving and attempts < MIN_ATTEMPTS - 1)
            for replica, attempts in self._attempts.items()
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _monitor(self, replica: Replica) -> None:
        while True:
            await self._watch(replica)
            await self._recover(replica)
            self._attempts[replica] = self._restarts[replica] = 0
            self.recovery_errors.pop(replica, None)

    async def _watch(self, replica: Replica) -> None:
        """Returns when the replica has been removed, here or by anyone else."""
        timeout = self._limits.stall_timeout
        while True:
            before, start = (replica.reply_count, replica.state), time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout / 2):
                    await self._pool.wait_until_removed(replica)
                return
            if self._is_silent(replica, *before):
                progressed = await self._shows_progress(replica, timeout / 2)
                # Without a file for their socket, requests have not even reached it.
                if not progressed and self._is_silent(replica, *before) and not self._lacked_files_since(start):
                    fault = f"made no progress for {timeout:g} s (raise stall_timeout if it is only slow)"
                    self._pool.remove(replica, fault, unreachable=True)
                    replica.interrupt()
                    return

    def _is_silent(self, replica: Replica, reply_count: int, state: ReplicaState) -> bool:
        """Whether it has had requests, but neither a reply nor an update, since it had this count and state."""
        unchanged = replica.reply_count == reply_count and replica.state is state
        return unchanged and bool(replica.load) and replica.is_serving and not self._pool.in_maintenance

    async def _shows_progress(self, replica: Replica, seconds: float) -> bool:
        """Tries a one-token request, and reads the engine's counters, since a busy one may keep that waiting."""

        async def canary() -> None:
            await self._pool.slots.wait_until_serving()
            await sample_fixed_length(replica, CANARY_PROMPT, 1, 1.0, None, seconds)

        signs = [asyncio.ensure_future(sign) for sign in (canary(), replica.dialect.wait_for_progress())]
        try:
            for sign in asyncio.as_completed(signs, timeout=seconds):
                # Whatever a third-party dialect raises, it is no sign of progress.
                with contextlib.suppress(Exception):
                    await sign
                    return True
            return False
        finally:
            for task in signs:
                task.cancel()
            await asyncio.gather(*signs, return_exceptions=True)

    async def _recover(self, replica: Replica) -> None:
        # One that fell behind in an update may only be slow.
        endpoint, restart = replica.endpoint, not (replica.is_reachable or replica.state.unverified)
        while not replica.is_serving:
            if restart and self._restarts[replica] >= MAX_RESTARTS:
                await self._abandon(replica)
                return
            try:
                if restart and self._fleet.can_restart:
                    endpoint = await self._restart(replica) or endpoint
                if await self._readmit(replica, endpoint):
                    return
                self.recovery_errors[replica] = "only an update can give it checked weights, so call load_weights"
                restart = replica.state.unverified
            # A monitor that ended would leave requests waiting for ever, whatever a fleet or a dialect raised.
            except Exception as error:
                self.recovery_errors[replica], restart = str(error) or type(error).__name__, True
                if isinstance(error, UnreachableError) and not replica.is_serving:
                    self._pool.set_status(replica, Status.UNREACHABLE)
                    replica.interrupt()
                level = logging.WARNING if self._fleet.can_restart else logging.INFO
                log.log(level, "Engine %s is not back yet: %s", endpoint.url, self.recovery_errors[replica])
            if replica.state.status is Status.RESTARTING:
                self._pool.set_status(replica, Status.UNREACHABLE)
            self._attempts[replica] += 1
            self._give_up_if_hopeless()
            backoff = backoff_seconds(self._limits, self._attempts[replica])
            await asyncio.sleep(min(max(backoff, MIN_BACKOFF), MAX_BACKOFF))

    async def _abandon(self, replica: Replica) -> None:
        """Stops working on a replica. Returns if an update admits it, as one that still runs gets those."""
        self.recovery_errors[replica] = (
            f"it was restarted {MAX_RESTARTS} times in vain, and will not be again: fix the cause, and resume the run. "
            f"The last time: {self.recovery_errors[replica]}"
        )
        log.error("Engine %s is given up: %s", replica.endpoint.url, self.recovery_errors[replica])
        self._abandoned.add(replica)
        while not replica.is_serving:
            self._give_up_if_hopeless()
            await asyncio.sleep(min(max(backoff_seconds(self._limits, MAX_RESTARTS), MIN_BACKOFF), MAX_BACKOFF))
        self._abandoned.remove(replica)

    async def _restart(self, replica: Replica) -> Endpoint | None:
        async with self._pool.recovery():
            if replica.is_serving:
                return None
            self._pool.set_status(replica, Status.RESTARTING)
        replica.interrupt()
        self._counters.restarts += 1
        self._restarts[replica] += 1
        endpoint = await in_daemon_thread(lambda: self._fleet.restart(replica.index))
        self._pool.set_unverified(replica, False)
        return endpoint

    async def _readmit(self, replica: Replica, endpoint: Endpoint) -> bool:
        connection = await self._connect(endpoint)
        if not replica.is_reachable:
            self._pool.reconnect(replica, connection)
            # Before excluding maintenance, so that an engine that is still frozen holds up no update.
            await self._require_answer(replica)
            self._pool.set_status(replica, Status.QUARANTINED)
        async with self._pool.recovery():
            # An update may have admitted it meanwhile.
            if not replica.is_serving:
                self._pool.reconnect(replica, connection)
                if not await self._updater.restore(replica):
                    return False
                await sample_fixed_length(replica, CANARY_PROMPT, 1, 1.0, None, self._limits.stall_timeout)
                self._pool.admit(replica)
        return True

    async def _require_answer(self, replica: Replica) -> None:
        timeout = self._limits.stall_timeout
        async with answer_within(timeout):
            if replica.state.unverified:
                await replica.dialect.wake()
                await replica.dialect.resume()
            # An error is an answer: its weights may be half loaded.
            with contextlib.suppress(EngineError):
                await sample_fixed_length(replica, CANARY_PROMPT, 1, 1.0, None, 2 * timeout)

    def _give_up_if_hopeless(self) -> None:
        pool = self._pool
        overdue = time.monotonic() - pool.last_removed_at >= self._limits.outage_timeout
        hopeless = len(self._abandoned) == len(pool.replicas) or (
            overdue and min(self._attempts.values()) >= MIN_ATTEMPTS
        )
        if hopeless and not (pool.serving or pool.in_maintenance):
            pool.give_up(self.recovery_errors)
