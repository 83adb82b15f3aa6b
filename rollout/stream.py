"""Delivers groups one training step at a time, and keeps generating while the consumer trains.

Groups are delivered in the order in which they were admitted, and admitted at most `max_staleness` steps
ahead of the one that was last asked for. So a long episode delays its step, and is never too old for it.
"""

import asyncio
import functools
import itertools
import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from rollout.client import DEFAULT_SAMPLING, Client
from rollout.episodes import EPISODE_TIMEOUT, GroupRunner, list_tasks, seed_or_fresh
from rollout.errors import RolloutError, require
from rollout.failure_budget import FailureBudget
from rollout.lanes import Lane
from rollout.records import Group, Task
from rollout.sampling import Sampling
from rollout.session import Agent
from rollout.task_order import Position, TaskOrder

MAX_REPLAYS = 3
# While the oldest group runs, its successors may be replaced this many times over. Then they wait for it.
MAX_TURNOVER = 4
# Starting groups keeps the interpreter busy. So each later step waits this much longer, and the consumer's
# hand-over to its trainer, or the step that it is waiting for, goes first.
HEAD_START_SECONDS = 0.02

log = logging.getLogger(__name__)


class Dropped(NamedTuple):
    """`reason` is "failed", if every episode did, or "equal_rewards"."""

    reason: str
    group: Group


@dataclass(eq=False)
class _Place:
    playing: asyncio.Task[Group]
    lane: Lane
    group: Group | None = None
    replays: int = 0


class Stream:
    """An async iterator of steps, each a list of `groups_per_step` groups. The last step may have fewer.

    Load weights, one version higher, before asking for the next step.

    Args:
        group_size: Episodes for each task.
        groups_per_step: Tasks in a step.
        max_staleness: No delivered token is more versions older than the client's. With 0, generation
            waits for training.
        epochs: Each task is played once per epoch. None goes on for ever.
        steps: Ends the stream once this many have been delivered, those before `start` included.
        drop_equal_rewards: Replaces groups whose rewards are all equal, since they teach nothing.
        max_refills: Such groups dropped per step, at most; the rest are delivered. By default, four steps' worth.
        max_failed_share: Raises when more than this share of the latest episodes have failed.
        episode_timeout: Seconds until an episode fails, without its time in the client's queue.
        start: The `position` of an earlier stream of the same tasks, to go on from.

    Attributes:
        dropped: The groups that were dropped between the last two deliveries.
        position: Where the stream stood at the last delivery. Save it with the weights that learned from that.
    """

    def __init__(
        self,
        client: Client,
        agent: Agent,
        tasks: Iterable[Task],
        *,
        group_size: int,
        groups_per_step: int,
        max_staleness: int = 0,
        sampling: Sampling = DEFAULT_SAMPLING,
        epochs: int | None = 1,
        steps: int | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_equal_rewards: bool = False,
        max_refills: int | None = None,
        max_failed_share: float = 0.5,
        episode_timeout: float = EPISODE_TIMEOUT,
        start: Position | None = None,
    ) -> None:
        check_stream_settings(group_size, groups_per_step, max_staleness, drop_equal_rewards, max_refills)
        require(steps is None or steps >= 1, f"steps must be at least 1, or None, not {steps}")
        seed = seed_or_fresh(start.seed if start and seed is None else seed)
        self._order = TaskOrder(list_tasks(tasks), epochs, shuffle, seed, start)
        self._runner = GroupRunner(client, agent, group_size, sampling, seed, episode_timeout)
        self._failures = FailureBudget(max_failed_share, group_size * groups_per_step)
        self._groups_per_step = groups_per_step
        self._max_staleness = max_staleness
        self._max_groups = math.inf if steps is None else steps * groups_per_step
        self._max_refills = 0
        if drop_equal_rewards:
            self._max_refills = 4 * groups_per_step if max_refills is None else max_refills
        self._refills_left = 0
        self._max_uncounted = (max_staleness + 1) * (MAX_TURNOVER * groups_per_step + self._max_refills)
        # By the number that the order gave each task. A dict keeps the order of admission.
        self._places: dict[int, _Place] = {}
        self._capacity = 0
        self._newly_dropped: list[Dropped] = []
        self._changed = asyncio.Event()
        self._error: BaseException | None = None
        self._closed = self._asking = self._has_warned = False
        self.dropped: list[Dropped] = []
        self.position = self._order.position()

    @property
    def live_position(self) -> Position:
        """Where the stream stands now: issued = delivered + pending + dropped."""
        return self._order.position()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closed = True
        self._changed.set()
        places, self._places = self._places.values(), {}
        for place in places:
            place.playing.cancel()
        await asyncio.gather(*(place.playing for place in places), return_exceptions=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        require(not self._asking, "a stream has one consumer, and another call is waiting for its next step")
        self._runner.client._require_open()
        self._asking = True
        self._capacity = (self._max_staleness + 1) * self._groups_per_step
        self._refills_left = self._max_refills
        try:
            self._admit()
            while (step := self._finished_step()) is None:
                self._changed.clear()
                await self._changed.wait()
        except RolloutError:
            self.dropped = self._newly_dropped
            await self.__aexit__()
            raise
        finally:
            self._asking = False
        for number in step:
            del self._places[number]
            self._order.deliver(number)
        self._capacity -= self._groups_per_step
        self.dropped, self._newly_dropped = self._newly_dropped, []
        self.position = self._order.position()
        if not step:
            raise StopAsyncIteration
        _warn_if_flat(step.values())
        return list(step.values())

    def _admit(self) -> None:
        capacity = min(self._capacity, self._max_groups - self._order.delivered)
        while len(self._places) < capacity and not (self._closed or self._error):
            if self._failures.uncounted >= self._max_uncounted or (number := self._order.issue()) is None:
                return
            self._failures.start(number)
            lane = Lane()
            delay = HEAD_START_SECONDS * (len(self._places) // self._groups_per_step)
            self._places[number] = _Place(self._play(number, lane, delay), lane)

    def _play(self, number: int, lane: Lane, delay: float = 0) -> asyncio.Task[Group]:
        async def play() -> Group:
            await asyncio.sleep(delay)
            return await self._runner.run_group(self._order.assignment(number), lane)

        playing = asyncio.create_task(play())
        playing.add_done_callback(functools.partial(self._on_finished, number))
        return playing

    def _on_finished(self, number: int, playing: asyncio.Task[Group]) -> None:
        self._changed.set()
        if self._closed:
            return
        try:
            group = playing.result()
        except BaseException as error:
            self._error = RolloutError(f"a group was ended from outside the stream: {error!r}")
            return
        if reason := self._reason_to_drop(group):
            del self._places[number]
            self._order.drop(number, reason)
            self._newly_dropped.append(Dropped(reason, group))
        else:
            self._places[number].group = group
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

    def _finished_step(self) -> dict[int, Group] | None:
        if self._closed:
            return {}
        if self._error:
            raise self._error
        places = dict(itertools.islice(self._places.items(), self._groups_per_step))
        if not places and not self._order.delivered and (error := self._failures.if_all_failed()):
            raise error
        step = {number: place.group for number, place in places.items() if place.group}
        if len(step) < len(places):
            return None
        too_old = [number for number, group in step.items() if not self._is_fresh(group)]
        for number in too_old:
            self._replay(number)
        return None if too_old else step

    def _is_fresh(self, group: Group) -> bool:
        now = self._runner.client.version
        spans = (span for episode in group for row in episode.rows for span in row.version_spans)
        return all(0 <= now - span.version <= self._max_staleness for span in spans)

    def _replay(self, number: int) -> None:
        """The bound also holds for a consumer whose versions outrun its steps, at the price of the work."""
        place = self._places[number]
        advice = "raise the version by one for each step, before asking for the next, and let nobody else change it"
        if place.replays == MAX_REPLAYS:
            raise RolloutError(f"a group was too old for max_staleness each time that it was played: {advice}")
        if not self._has_warned:
            self._has_warned = True
            log.warning("Groups became too old for max_staleness, and are played again: %s", advice)
        place.replays += 1
        place.group, place.playing = None, self._play(number, place.lane)


def _warn_if_flat(groups: Iterable[Group]) -> None:
    rewards = [episode.reward for group in groups for episode in group if episode.reward is not None]
    if len(rewards) > 1 and len(set(rewards)) == 1:
        log.warning(
            "All %d episodes of a step scored %g, which teaches nothing: check the reward", len(rewards), rewards[0]
        )


def check_stream_settings(
    group_size: int, groups_per_step: int, max_staleness: int, drop_equal_rewards: bool, max_refills: int | None
) -> None:
    require(group_size >= 1, f"group_size must be at least 1, not {group_size}")
    require(groups_per_step >= 1, f"groups_per_step must be at least 1, not {groups_per_step}")
    require(max_staleness >= 0, f"max_staleness must be 0 or more, not {max_staleness}")
    require(max_refills is None or max_refills >= 0, f"max_refills must be 0 or more, not {max_refills}")
    require(group_size > 1 or not drop_equal_rewards, "drop_equal_rewards needs a group_size of 2 or more")
