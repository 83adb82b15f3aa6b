"""Decides which groups run, and which make up the next step. Only this module acts on staleness.

Groups are delivered in the order in which they were admitted, and admitted at most `max_staleness` steps
ahead of the one that was last asked for. So a long episode delays its step, and is never too old for it.
"""

import asyncio
import itertools
import logging
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rollout.client.affinity import Affinity
from rollout.episodes.failure_budget import FailureBudget
from rollout.errors import RolloutError, require
from rollout.records import Group
from rollout.runtime.pacing import CALLS_PER_ITERATION, Pacer
from rollout.tasks.order import Assignment

MAX_RERUNS = 3
# While the oldest group runs, its successors may be replaced this many times over. Then they wait for it.
MAX_TURNOVER = 4
# Starting groups keeps the interpreter busy. So each later step waits this much longer, and the consumer's
# hand-over to its trainer, or the step that it is waiting for, goes first.
HEAD_START_SECONDS = 0.02

RunGroup = Callable[[Assignment, Affinity], Awaitable[Group]]

log = logging.getLogger(__name__)


class TaskSource(Protocol):
    """Issues tasks by number, and is told what became of each. `delivered` includes those before a resume."""

    delivered: int

    def issue(self) -> int | None:
        """The next task's number, or None if there are no more."""
        ...

    def assignment(self, number: int) -> Assignment: ...

    def deliver(self, number: int) -> None: ...

    def drop(self, number: int, reason: str) -> None: ...


class Dropped(NamedTuple):
    """A group that was not delivered. `reason` is "failed", if every episode did, or "equal_rewards"."""

    reason: str
    group: Group


@dataclass(eq=False)
class _Admitted:
    affinity: Affinity
    group: Group | None = None
    # Those of the group's tokens, found when it finishes so that a delivery need not walk every episode.
    versions: tuple[int, ...] = ()
    is_settled: bool = False
    reruns: int = 0


class Scheduler:
    """Runs the tasks of `source` with `run_group`. `Stream` documents the settings.

    Args:
        current_version: Gives the version of the weights that staleness is measured from.
        max_groups: It ends when `source` has had this many delivered.

    Attributes:
        dropped: The groups that were dropped between the last two deliveries.
    """

    def __init__(
        self,
        source: TaskSource,
        run_group: RunGroup,
        current_version: Callable[[], int],
        failures: FailureBudget,
        *,
        groups_per_step: int,
        max_staleness: int,
        max_refills: int,
        max_groups: float,
    ) -> None:
        self.dropped: list[Dropped] = []
        self._source = source
        self._run_group = run_group
        self._current_version = current_version
        self._failures = failures
        self._groups_per_step = groups_per_step
        self._max_staleness = max_staleness
        self._max_refills = max_refills
        self._max_groups = max_groups
        self._max_uncounted = (max_staleness + 1) * (MAX_TURNOVER * groups_per_step + max_refills)
        # By the number that the source gave each task, in the order of admission.
        self._admitted: OrderedDict[int, _Admitted] = OrderedDict()
        self._running: dict[asyncio.Task[Group], int] = {}
        self._to_rerun: deque[int] = deque()
        self._capacity = self._refills_left = 0
        self._newly_dropped: list[Dropped] = []
        self._changed = asyncio.Event()
        self._error: BaseException | None = None
        self._closed = self._has_consumer = self._has_warned = self._is_admitting = False

    async def next_step(self) -> list[Group]:
        """Waits for the next step's groups. The list is empty after the last step."""
        require(not self._has_consumer, "a stream has one consumer, and another call is waiting for its next step")
        self._has_consumer = True
        self._capacity = (self._max_staleness + 1) * self._groups_per_step
        self._refills_left = self._max_refills
        try:
            self._admit()
            step = await self._finished_step()
        except RolloutError:
            self.dropped = self._newly_dropped
            await self.close()
            raise
        finally:
            self._has_consumer = False
        for number in step:
            del self._admitted[number]
            self._source.deliver(number)
        self._capacity -= self._groups_per_step
        self.dropped, self._newly_dropped = self._newly_dropped, []
        return list(step.values())

    async def close(self) -> None:
        self._closed = True
        self._changed.set()
        self._admitted.clear()
        # The newest first, or they would be sent in place of the oldest.
        Pacer().call_each(asyncio.Task.cancel, reversed(list(self._running)))
        while self._running:
            self._changed.clear()
            await self._changed.wait()

    def _admit(self) -> None:
        """Starts the groups that there is room for: some now, and the rest in later iterations of the loop."""
        if not self._is_admitting and all(self._start_next() for _ in range(CALLS_PER_ITERATION)):
            self._is_admitting = True
            asyncio.get_running_loop().call_soon(self._admit_more)

    def _admit_more(self) -> None:
        self._is_admitting = False
        self._changed.set()
        self._admit()

    def _start_next(self) -> bool:
        if self._closed or self._error:
            return False
        if self._to_rerun:
            self._start(self._to_rerun.popleft(), 0)
            return True
        has_room = len(self._admitted) < min(self._capacity, self._max_groups - self._source.delivered)
        if not has_room or self._failures.uncounted >= self._max_uncounted or (number := self._source.issue()) is None:
            return False
        self._failures.start(number)
        delay = HEAD_START_SECONDS * (len(self._admitted) // self._groups_per_step)
        self._admitted[number] = _Admitted(Affinity())
        self._start(number, delay)
        return True

    def _start(self, number: int, delay: float) -> None:
        running = asyncio.create_task(self._run(number, self._admitted[number].affinity, delay))
        running.add_done_callback(self._on_finished)
        self._running[running] = number

    async def _run(self, number: int, affinity: Affinity, delay: float) -> Group:
        await asyncio.sleep(delay)
        return await self._run_group(self._source.assignment(number), affinity)

    def _on_finished(self, running: asyncio.Task[Group]) -> None:
        number = self._running.pop(running)
        self._changed.set()
        try:
            group = running.result()
        except BaseException as error:
            self._error = RolloutError(f"a group was ended from outside the stream: {error!r}")
            return
        if self._closed:
            return
        entry = self._admitted[number]
        entry.is_settled = True
        if reason := self._reason_to_drop(group):
            del self._admitted[number]
            self._source.drop(number, reason)
            self._newly_dropped.append(Dropped(reason, group))
        else:
            spans = (span for episode in group for row in episode.rows for span in row.version_spans)
            entry.group, entry.versions = group, tuple({span.version for span in spans})
        self._error = self._error or self._failures.finish(number, group)
        self._admit()

    def _reason_to_drop(self, group: Group) -> str | None:
        rewards = {episode.reward for episode in group if episode.status == "ok"}
        if not rewards:
            return "failed"
        if len(rewards) == 1 and None not in rewards and self._refills_left:
            self._refills_left -= 1
            return "equal_rewards"
        return None

    async def _finished_step(self) -> dict[int, Group]:
        """Waits for the oldest groups. It lists them again only once all on its list have finished or been dropped."""
        unsettled: list[_Admitted] = []
        while not self._closed:
            if self._error:
                raise self._error
            while unsettled and unsettled[-1].is_settled:
                unsettled.pop()
            if unsettled or (self._is_admitting and len(self._admitted) < self._groups_per_step):
                self._changed.clear()
                await self._changed.wait()
                continue
            oldest = dict(itertools.islice(self._admitted.items(), self._groups_per_step))
            if not oldest and not self._source.delivered and (error := self._failures.if_all_failed()):
                raise error
            unsettled = [entry for entry in oldest.values() if not entry.is_settled] or self._rerun_stale(oldest)
            if not unsettled:
                return {number: entry.group for number, entry in oldest.items() if entry.group}
        return {}

    def _rerun_stale(self, step: dict[int, _Admitted]) -> list[_Admitted]:
        now = self._current_version()
        mixes = {entry.versions for entry in step.values()}
        too_old = {mix for mix in mixes if not all(0 <= now - version <= self._max_staleness for version in mix)}
        stale = {number: entry for number, entry in step.items() if entry.versions in too_old}
        for number in stale:
            self._rerun(number)
        if stale:
            self._admit()
        return list(stale.values())

    def _rerun(self, number: int) -> None:
        """Runs a stale group again, so that the bound also holds for a consumer whose versions outrun its steps."""
        entry = self._admitted[number]
        advice = "raise the version by one for each step, before asking for the next, and let nobody else change it"
        if entry.reruns == MAX_RERUNS:
            raise RolloutError(f"a group was too old for max_staleness each time that it ran: {advice}")
        if not self._has_warned:
            self._has_warned = True
            log.warning("Groups became too old for max_staleness, and are run again: %s", advice)
        entry.reruns += 1
        entry.group, entry.is_settled = None, False
        self._to_rerun.append(number)
