"""The one owner of every replica's state. Other modules read that state, and report what they saw here."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from rollout.client.counters import Counters
from rollout.client.replica import Connection, Replica, Status
from rollout.client.slots import STRAGGLER, SlotQueue
from rollout.errors import EngineError, UnreachableError, WrongVersionError

MAX_FAILURES_IN_A_ROW = 3
# The longest wait between two requests to a busy replica. After a much longer gap, it is busy anew.
MAX_BUSY_WAIT = 2.0
# About what the client spends on a reply, at least.
SECONDS_PER_REPLY = 5e-5

log = logging.getLogger(__name__)


class ReplicaPool:
    """All replicas of a client. Requests get the serving ones from `slots`."""

    def __init__(self, replicas: Sequence[Replica], slots: SlotQueue, counters: Counters) -> None:
        self.replicas = replicas
        self.slots = slots
        self.last_removed_at = 0.0
        self._counters = counters
        self._failures_in_a_row = dict.fromkeys(replicas, 0)
        self._last_failure: dict[Replica, EngineError] = {}
        self._last_empty_abort = dict.fromkeys(replicas, 0.0)
        # When it first and last said so.
        self._busy: dict[Replica, tuple[float, float]] = {}
        self._removed = {replica: asyncio.Event() for replica in replicas}
        self._exclusive = asyncio.Lock()
        self._pausing = asyncio.Lock()

    @property
    def serving(self) -> Sequence[Replica]:
        return self.slots.serving

    @property
    def reachable(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_reachable]

    @property
    def in_maintenance(self) -> bool:
        return not self.slots.is_open

    @asynccontextmanager
    async def maintenance(self, prepare: Callable[[], Awaitable[object]] | None = None) -> AsyncIterator[None]:
        """Holds new requests, retries and continuations in the client, and excludes other maintenance and recovery.

        `prepare` runs first, under the same exclusion, while requests still flow.
        """
        async with self._exclusive:
            if prepare:
                await prepare()
            self.slots.set_open(False)
            try:
                yield
            finally:
                self.slots.set_open(True)

    async def wait_for_turn_to_pause(self, replica: Replica) -> None:
        """Spaces pauses out. Each brings all of a replica's replies at once, and a fleet's would hold the loop."""
        async with self._pausing:
            await asyncio.sleep(replica.load * SECONDS_PER_REPLY)

    def recovery(self) -> AbstractAsyncContextManager[None]:
        """Excludes maintenance while a removed replica is worked on. The others keep serving."""
        return self._exclusive

    def report_success(self, replica: Replica) -> None:
        self._failures_in_a_row[replica] = 0
        self._busy.pop(replica, None)

    def report_busy(self, replica: Replica) -> float:
        """Returns for how many seconds a replica has answered nothing else."""
        now = time.monotonic()
        first, last = self._busy.get(replica, (now, now))
        first = first if now - last < 5 * MAX_BUSY_WAIT else now
        self._busy[replica] = first, now
        return now - first

    def report_empty_abort(self, replica: Replica, error: EngineError, sent_at: float) -> None:
        """Those of requests that were in flight together are one failure: someone else's pause aborts a whole queue."""
        if sent_at >= self._last_empty_abort[replica]:
            self._last_empty_abort[replica] = time.monotonic()
            self.report_failure(replica, error)

    def report_failure(self, replica: Replica, error: EngineError) -> None:
        """Counts a failed request against a replica, and removes it if it is down or keeps failing."""
        # Maintenance ends attempts on purpose, and judges the replicas by itself.
        if not replica.is_serving or self.in_maintenance:
            return
        # The requests of a batch share the error of their connection, which is one failure.
        if error is self._last_failure.get(replica):
            return
        self._last_failure[replica] = error
        failures = self._failures_in_a_row[replica] = self._failures_in_a_row[replica] + 1
        if isinstance(error, UnreachableError):
            self.remove(replica, f"cannot be reached: {error}", unreachable=True)
        elif isinstance(error, WrongVersionError):
            self.remove(replica, f"was restarted, or updated by someone else: {error}")
        elif failures >= MAX_FAILURES_IN_A_ROW:
            self.remove(replica, f"failed {failures} requests in a row. The last: {error}")

    def report_slowness(self, replica: Replica, slowness: float) -> None:
        """Takes how many times as long as its peers a replica needs for a token, or `STRAGGLER`."""
        before, url = self.slots.slowness(replica), replica.endpoint.url
        if not replica.is_serving or slowness == before:
            return
        if slowness == STRAGGLER:
            log.warning("Engine %s is over straggler_ratio times as slow as its peers, which take its work", url)
        elif before == STRAGGLER:
            log.warning("Engine %s has caught up, and gets requests again", url)
        else:
            log.info("Engine %s takes %.1f times as long as its peers, and is loaded accordingly", url, slowness)
        self.slots.set_slowness(replica, slowness)

    def remove(self, replica: Replica, fault: str, *, unreachable: bool = False) -> None:
        """Stops sending requests to a replica. `fault` completes the sentence "Engine URL ..."."""
        _change(replica, fault=f"Engine {replica.endpoint.url} {fault}.")
        if replica.is_serving:
            log.warning("%s It gets no requests until it is healthy again", replica.state.fault)
            _change(replica, status=Status.QUARANTINED)
            self.last_removed_at = time.monotonic()
            self._counters.engine_faults += 1
            self._removed[replica].set()
            self.slots.discard(replica)
        if unreachable:
            self.set_status(replica, Status.UNREACHABLE)

    def admit(self, replica: Replica) -> None:
        """Lets a replica serve, with the weights that it now has."""
        if not replica.is_serving:
            log.warning("Engine %s is healthy, and gets requests at version %d", replica.endpoint.url, replica.version)
        _change(replica, status=Status.SERVING, fault=None, unverified=False)
        self._failures_in_a_row[replica] = 0
        self._removed[replica].clear()
        self.slots.add(replica)

    async def wait_until_removed(self, replica: Replica) -> None:
        await self._removed[replica].wait()

    def set_status(self, replica: Replica, status: Status) -> None:
        """Records how a removed replica's recovery stands. No effect if an update has admitted it meanwhile."""
        assert status is not Status.SERVING, "only admit() lets a replica serve"
        if not replica.is_serving:
            _change(replica, status=status)

    def set_unverified(self, replica: Replica, unverified: bool) -> None:
        _change(replica, unverified=unverified)

    def expect_version(self, replica: Replica, version: int) -> None:
        """Records the version that a replica was given. Tokens with another label then mean that it has lost it."""
        _change(replica, version=version)

    def reconnect(self, replica: Replica, connection: Connection) -> None:
        """Takes a new connection. The engine behind it may be a new one, so no version is expected of it."""
        replica.connect(connection)
        _change(replica, version=None)

    def give_up(self, recovery_errors: Mapping[Replica, str]) -> None:
        """Fails waiting requests, and new ones until a replica is back."""
        outage = "no engine is healthy."
        for replica in self.replicas:
            outage += f" {replica.state.fault}"
            if replica in recovery_errors:
                outage += f" Bringing it back failed: {recovery_errors[replica]}."
        self.slots.fail(outage)

    def close(self) -> None:
        self.slots.fail("the client was closed")


def _change(replica: Replica, **fields: Any) -> None:
    replica.state = replica.state._replace(**fields)
