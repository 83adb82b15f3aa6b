"""The public stream of training steps: a scheduler over a list of tasks and an agent."""

import logging
import math
from collections.abc import Iterable
from typing import Self

from rollout.client.client import Client
from rollout.client.core import core_of
from rollout.episodes.failure_budget import FailureBudget
from rollout.episodes.runner import EPISODE_TIMEOUT, GroupRunner, list_tasks, seed_or_fresh
from rollout.episodes.scheduler import Dropped, Scheduler
from rollout.episodes.session import Agent
from rollout.errors import require, require_finite
from rollout.records import Group, Task
from rollout.sampling import DEFAULT_SAMPLING, Sampling
from rollout.tasks.order import Position, TaskOrder

log = logging.getLogger(__name__)


class Stream:
    """An async iterator of steps, each a list of `groups_per_step` groups. The last step may have fewer.

    It keeps generating while the consumer trains. Load weights, one version higher, before asking for
    the next step.

    Args:
        group_size: Episodes for each task.
        groups_per_step: Tasks in a step.
        max_staleness: No delivered token is more versions older than the client's. With 0, generation
            waits for training.
        epochs: Each task is run once per epoch. None repeats for ever.
        steps: Ends the stream once this many have been delivered, those before `start` included.
        drop_equal_rewards: Replaces groups whose rewards are all equal, since they teach nothing.
        max_refills: Such groups dropped per step, at most; the rest are delivered. By default, four steps' worth.
        max_failed_share: Raises when more than this share of the latest episodes have failed.
        episode_timeout: Seconds until an episode fails, without its time in the client's queue.
        start: The `position` of an earlier stream of the same tasks, to resume from.

    Attributes:
        dropped: The groups that were dropped between the last two deliveries.
        position: Where the stream stood at the last delivery. Save it with the weights that learned from that.
    """

    dropped: list[Dropped]
    position: Position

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
        self._client = client
        if max_refills is None:
            max_refills = 4 * groups_per_step
        self._scheduler = Scheduler(
            self._order,
            GroupRunner(client, agent, group_size, sampling, seed, episode_timeout).run_group,
            lambda: client.version,
            FailureBudget(max_failed_share, group_size * groups_per_step),
            groups_per_step=groups_per_step,
            max_staleness=max_staleness,
            max_refills=max_refills if drop_equal_rewards else 0,
            max_groups=math.inf if steps is None else steps * groups_per_step,
        )
        self.dropped = []
        self.position = self._order.position()

    @property
    def live_position(self) -> Position:
        """Where the stream stands now: issued = delivered + pending + dropped."""
        return self._order.position()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._scheduler.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        core_of(self._client)
        try:
            groups = await self._scheduler.next_step()
        finally:
            self.dropped = self._scheduler.dropped
        self.position = self._order.position()
        if not groups:
            raise StopAsyncIteration
        _warn_if_flat(groups)
        return groups


def _warn_if_flat(groups: Iterable[Group]) -> None:
    rewards = [episode.reward for group in groups for episode in group if episode.reward is not None]
    if len(rewards) > 1 and len(set(rewards)) == 1:
        log.warning(
            "All %d episodes of a step scored %g, which teaches nothing: check the reward", len(rewards), rewards[0]
        )


def check_stream_settings(
    group_size: int, groups_per_step: int, max_staleness: int, drop_equal_rewards: bool, max_refills: int | None
) -> None:
    require_finite({"group_size": group_size, "groups_per_step": groups_per_step, "max_staleness": max_staleness})
    require(group_size >= 1, f"group_size must be at least 1, not {group_size}")
    require(groups_per_step >= 1, f"groups_per_step must be at least 1, not {groups_per_step}")
    require(max_staleness >= 0, f"max_staleness must be 0 or more, not {max_staleness}")
    require(max_refills is None or max_refills >= 0, f"max_refills must be 0 or more, not {max_refills}")
    require(group_size > 1 or not drop_equal_rewards, "drop_equal_rewards needs a group_size of 2 or more")
