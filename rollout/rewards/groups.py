"""Rewards that see a whole group at once."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollout.errors import RewardError, require
from rollout.records import Completion, Task
from rollout.rewards.values import Reward
from rollout.threads import call_reward


@dataclass(frozen=True, eq=False)
class PerGroup:
    function: Callable[..., Any]

    def __call__(self, task: Task, completions: Any) -> Any:
        return self.function(task, completions)


def per_group(reward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks `reward(task, completions)`, which returns a score for each. Episodes that failed are not among them."""
    require(callable(reward), f"reward must be a function, not {reward!r}")
    return reward if isinstance(reward, PerGroup) else PerGroup(reward)


Grade = Callable[[list[Completion]], Awaitable[Any]]


class GroupBarrier:
    """Holds a group's episodes until every running one has arrived, then calls the group reward once."""

    def __init__(self, size: int, timeout: float) -> None:
        self._timeout = timeout
        self._running = size
        self._waiting: dict[int, tuple[Completion, asyncio.Future[Any]]] = {}
        self._grade: Grade | None = None
        self._grading: set[asyncio.Task[None]] = set()

    async def call(self, reward: Reward, task: Task, completion: Completion, sample: int) -> Any:
        """Runs a per-episode or per-group reward for one episode."""
        if not isinstance(reward, PerGroup):
            return await call_reward(reward, task, completion)
        return await self._score(
            sample, completion, lambda completions: call_reward(reward.function, task, completions)
        )

    async def _score(self, sample: int, completion: Completion, grade: Grade) -> Any:
        require(sample not in self._waiting, "an episode can wait for only one group reward at a time")
        result = asyncio.get_running_loop().create_future()
        self._waiting[sample], self._grade = (completion, result), grade
        self._grade_if_complete()
        try:
            return await result
        finally:
            self._waiting.pop(sample, None)

    def leave(self) -> None:
        self._running -= 1
        self._grade_if_complete()
        if not self._running:
            for task in self._grading:
                task.cancel()

    def _grade_if_complete(self) -> None:
        if self._grade and self._waiting and len(self._waiting) >= self._running:
            waiting, self._waiting = self._waiting, {}
            task = asyncio.create_task(self._grade_group([waiting[sample] for sample in sorted(waiting)], self._grade))
            self._grading.add(task)
            task.add_done_callback(self._grading.discard)

    async def _grade_group(self, entries: list[tuple[Completion, asyncio.Future[Any]]], grade: Grade) -> None:
        scores: list[Any] = []
        failure = None
        try:
            # The episodes' deadlines are paused while they wait.
            async with asyncio.timeout(self._timeout):
                returned = await grade([completion for completion, _ in entries])
            scores = [] if isinstance(returned, Mapping | str) or not hasattr(returned, "__iter__") else list(returned)
            if len(scores) != len(entries):
                raise RewardError(f"a group reward must return a list of {len(entries)} scores, not {returned!r:.200}")
        except BaseException as error:
            failure = error
        for index, (_, result) in enumerate(entries):
            if result.done():
                continue
            if failure:
                episode_error = RewardError(f"the group's reward raised {failure!r}")
                episode_error.__cause__ = failure
                result.set_exception(episode_error)
            else:
                result.set_result(scores[index])
