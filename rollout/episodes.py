"""Runs agents on tasks. An episode's failure stays in that episode, and no episode outlives the call."""

import asyncio
import itertools
import secrets
import traceback
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout.client import DEFAULT_SAMPLING, Client
from rollout.errors import ContextFullError, InputError, RolloutError, require
from rollout.lanes import Lane
from rollout.records import Group, Row, Task, Trajectory
from rollout.rewards.groups import Gathering
from rollout.rewards.values import Score, read_score
from rollout.sampling import Sampling, derive_seed
from rollout.session import Agent, Session

MAX_EPISODES = 16384
EPISODE_TIMEOUT = 7200.0


class Assignment(NamedTuple):
    """One task, to be played by one group. `task_id` is its position in the list of tasks."""

    epoch: int
    task_id: int
    task: Task


@dataclass(frozen=True)
class GroupRunner:
    client: Client
    agent: Agent
    group_size: int
    sampling: Sampling
    seed: int
    episode_timeout: float

    def __post_init__(self) -> None:
        require(isinstance(self.client, Client), "pass a Client; a BlockingClient has methods for this")
        require(callable(self.agent), "agent must be `async def agent(session, task)`, or single_turn(reward)")
        require(self.group_size >= 1, f"group_size must be at least 1, not {self.group_size}")
        require(self.episode_timeout > 0, f"episode_timeout must be above 0, not {self.episode_timeout}")

    async def in_order(self, assignments: Iterable[Assignment]) -> list[Group]:
        async with aclosing(self.as_finished(assignments)) as finished:
            groups = {position: group async for position, group in finished}
        return [groups[position] for position in sorted(groups)]

    async def as_finished(self, assignments: Iterable[Assignment]) -> AsyncGenerator[tuple[int, Group]]:
        """Yields each group with its assignment's position, and keeps a bounded number of them running."""
        self.client._require_open()
        waiting = enumerate(assignments)
        capacity = max(1, MAX_EPISODES // self.group_size)
        running: dict[asyncio.Task[Group], int] = {}
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        try:
            while True:
                for position, assignment in itertools.islice(waiting, capacity - len(running)):
                    task = asyncio.create_task(self.run_group(assignment, Lane()))
                    task.add_done_callback(finished.put_nowait)
                    running[task] = position
                if not running:
                    return
                task = await finished.get()
                yield running.pop(task), task.result()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def run_group(self, assignment: Assignment, lane: Lane) -> Group:
        group_id, gathering = secrets.token_hex(8), Gathering(self.group_size, self.episode_timeout)
        async with asyncio.TaskGroup() as episodes:
            samples = []
            for sample in range(self.group_size):
                seed = derive_seed(self.seed, assignment.epoch, assignment.task_id, sample)
                session = Session(self.client, self.sampling, seed, Lane(lane), gathering, sample)
                samples.append(episodes.create_task(self._run_episode(session, assignment, group_id, sample)))
        return [sample.result() for sample in samples]

    async def _run_episode(self, session: Session, assignment: Assignment, group_id: str, sample: int) -> Trajectory:
        epoch, task_id, task = assignment
        reward, error = None, None
        parts: dict[str, float] = {}
        try:
            # Agents append to a task's messages, which its other episodes must not see.
            score = await self._play(session, copy_containers(dict(task)))
            if not (error := session._failure()):
                reward, parts = total_reward(score, session.rows)
        except (Exception, SystemExit, asyncio.CancelledError):
            # A CancelledError that was not meant for this episode comes from a task that the agent awaited.
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            error = traceback.format_exc()
            if session._hidden_failure and session._hidden_failure.splitlines()[-1] not in error:
                error += f"\nBefore that:\n{session._hidden_failure}"
        finally:
            session._end()
        return Trajectory(
            group_id,
            sample,
            task_id,
            task,
            session.rows,
            reward,
            parts,
            error,
            epoch,
            session.stop_reason,
            session.messages,
            session._tools,
            session._time_spent(),
        )

    async def _play(self, session: Session, task: Task) -> Score | None:
        try:
            async with session._lane.deadline(self.episode_timeout) as deadline:
                return await self.agent(session, task)
        except TimeoutError as error:
            if not deadline.expired():
                raise
            session.stop_reason = "episode_timeout"
            message = f"the episode ran past its episode_timeout of {self.episode_timeout:g} s"
            raise RolloutError(message) from error.__cause__
        except Exception as error:
            # Through the endpoint, it comes as an SDK's own error.
            if not (isinstance(error, ContextFullError) or ContextFullError.code in str(error)):
                raise
            # Its turns' rewards are all that it earned. Without any, a reward would have to be made up.
            if not turn_rewards(session.rows):
                raise
            return None


def turn_rewards(rows: Iterable[Row]) -> list[float]:
    return [reward for row in rows for reward in row.turn_rewards if reward is not None]


def total_reward(score: Score | None, rows: Iterable[Row]) -> tuple[float | None, dict[str, float]]:
    reward, parts = (None, {}) if score is None else read_score(score)
    if not (of_turns := turn_rewards(rows)):
        return reward, parts
    parts = parts or ({} if reward is None else {"final": reward})
    return read_score({**parts, "turns": parts.get("turns", 0) + sum(of_turns)})


def copy_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: copy_containers(item) for key, item in value.items()}
    return [copy_containers(item) for item in value] if isinstance(value, list) else value


def list_tasks(tasks: Iterable[Task]) -> list[Task]:
    require(not isinstance(tasks, str | Mapping), "tasks must be a list of mappings: read_tasks reads a file")
    listed = list(tasks)
    for position, task in enumerate(listed):
        if not isinstance(task, Mapping):
            raise InputError(f"task {position} is a {type(task).__name__}: write it like {{'prompt': ...}}")
    return listed


def seed_or_fresh(seed: int | None) -> int:
    # Requests are seeded even then: replicas that started from one seed would give identical samples.
    return secrets.randbits(63) if seed is None else seed


async def collect(
    client: Client,
    agent: Agent,
    tasks: Iterable[Task],
    *,
    group_size: int = 1,
    sampling: Sampling = DEFAULT_SAMPLING,
    seed: int | None = None,
    episode_timeout: float = EPISODE_TIMEOUT,
) -> list[Group]:
    """Plays every task `group_size` times, and returns one group per task, in the tasks' order.

    The same `seed` gives the same requests; without one, every call samples afresh.
    """
    runner = GroupRunner(client, agent, group_size, sampling, seed_or_fresh(seed), episode_timeout)
    return await runner.in_order(Assignment(0, *numbered) for numbered in enumerate(list_tasks(tasks)))
