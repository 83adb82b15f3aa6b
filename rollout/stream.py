"""Delivers groups one training step at a time."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from rollout.client import DEFAULT_SAMPLING, Client
from rollout.episodes import Assignment, GroupRunner, list_tasks, seed_or_fresh
from rollout.errors import require
from rollout.records import Group, Task
from rollout.sampling import Sampling, derive_seed
from rollout.session import Agent


class Stream:
    """An async iterator of steps, each a list of `groups_per_step` groups. The last step may have fewer.

    A step starts when it is asked for, so it is sampled from the weights that the engines hold by then.
    Each task is played once per epoch; `epochs=None` goes on for ever.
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
        shuffle: bool = False,
        seed: int | None = None,
    ) -> None:
        check_stream_settings(group_size, groups_per_step, max_staleness)
        require(epochs is None or epochs >= 1, f"epochs must be at least 1, or None, not {epochs}")
        listed = list_tasks(tasks)
        require(listed, "there are no tasks")
        seed = seed_or_fresh(seed)
        self._runner = GroupRunner(client, agent, group_size, sampling, seed)
        self._assignments = _assign(listed, epochs, seed if shuffle else None)
        self._groups_per_step = groups_per_step
        self._next_step: list[Assignment] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._assignments, self._next_step = iter(()), []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        # Kept until it is delivered, so that a cancelled wait skips no task.
        self._next_step = self._next_step or list(itertools.islice(self._assignments, self._groups_per_step))
        if not self._next_step:
            raise StopAsyncIteration
        groups = await self._runner.in_order(self._next_step)
        self._next_step = []
        return groups


def check_stream_settings(group_size: int, groups_per_step: int, max_staleness: int) -> None:
    require(group_size >= 1, f"group_size must be at least 1, not {group_size}")
    require(groups_per_step >= 1, f"groups_per_step must be at least 1, not {groups_per_step}")
    require(max_staleness == 0, "max_staleness must be 0: generation and training take turns")


def _assign(tasks: Sequence[Task], epochs: int | None, shuffle_seed: int | None) -> Iterator[Assignment]:
    for epoch in itertools.islice(itertools.count(), epochs):
        order = list(range(len(tasks)))
        if shuffle_seed is not None:
            random.Random(derive_seed(shuffle_seed, "order", epoch)).shuffle(order)
        for task_id in order:
            yield Assignment(epoch, task_id, tasks[task_id])
