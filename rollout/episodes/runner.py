"""Runs agents on tasks. An episode's failure stays in that episode, and no episode outlives the call."""

import asyncio
import itertools
import secrets
import traceback
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from rollout.client.affinity import Affinity
from rollout.client.client import Client
from rollout.client.core import ClientCore, core_of
from rollout.episodes.endpoint.server import ChatEndpoint
from rollout.episodes.recording import Recording
from rollout.episodes.session import Agent, Session
from rollout.errors import ContextFullError, InputError, RolloutError, require, require_finite
from rollout.records import Group, Row, Task, Trajectory
from rollout.rewards.groups import GroupBarrier
from rollout.rewards.values import Score, read_score
from rollout.sampling import DEFAULT_SAMPLING, Sampling, derive_seed
from rollout.tasks.order import Assignment

MAX_EPISODES = 16384
EPISODE_TIMEOUT = 7200.0

_endpoints: weakref.WeakKeyDictionary[ClientCore, ChatEndpoint] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class GroupRunner:
    """Runs `group_size` episodes of one task at once."""

    client: Client
    agent: Agent
    group_size: int
    sampling: Sampling
    seed: int
    episode_timeout: float

    def __post_init__(self) -> None:
        require(isinstance(self.client, Client), "pass a Client; a BlockingClient has methods for this")
        require(callable(self.agent), "agent must be `async def agent(session, task)`, or single_turn(reward)")
        require_finite({"group_size": self.group_size})
        require(self.group_size >= 1, f"group_size must be at least 1, not {self.group_size}")
        require(self.episode_timeout > 0, f"episode_timeout must be above 0, not {self.episode_timeout}")

    async def in_order(self, assignments: Iterable[Assignment]) -> list[Group]:
        async with aclosing(self.as_finished(assignments)) as finished:
            groups = {position: group async for position, group in finished}
        return [groups[position] for position in sorted(groups)]

    async def as_finished(self, assignments: Iterable[Assignment]) -> AsyncGenerator[tuple[int, Group]]:
        """Yields each group with its assignment's position, and keeps a bounded number of them running."""
        core_of(self.client)
        waiting = enumerate(assignments)
        capacity = max(1, MAX_EPISODES // self.group_size)
        running: dict[asyncio.Task[Group], int] = {}
        finished: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        try:
            while True:
                for position, assignment in itertools.islice(waiting, capacity - len(running)):
                    task = asyncio.create_task(self.run_group(assignment, Affinity()))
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

    async def run_group(self, assignment: Assignment, affinity: Affinity) -> Group:
        group_id, barrier = secrets.token_hex(8), GroupBarrier(self.group_size, self.episode_timeout)
        async with asyncio.TaskGroup() as running:
            episodes = [
                running.create_task(self._run_episode(assignment, group_id, sample, Affinity(affinity), barrier))
                for sample in range(self.group_size)
            ]
        return [episode.result() for episode in episodes]

    async def _run_episode(
        self, assignment: Assignment, group_id: str, sample: int, affinity: Affinity, barrier: GroupBarrier
    ) -> Trajectory:
        epoch, task_id, task = assignment
        try:
            endpoint = _endpoint_of(core_of(self.client))
        # The client was closed before this episode's turn came.
        except RolloutError:
            barrier.leave()
            return Trajectory(group_id, sample, task_id, task, (), error=traceback.format_exc(), epoch=epoch)
        recording, seed = Recording(), derive_seed(self.seed, epoch, task_id, sample)
        session = Session(self.client, endpoint, recording, affinity, barrier, sample, self.sampling, seed)
        reward, error = None, None
        parts: dict[str, float] = {}
        try:
            # Agents append to a task's messages, which its other episodes must not see.
            score = await self._run_agent(session, copy_containers(dict(task)))
            if not (error := recording.failure):
                reward, parts = total_reward(score, session.rows)
        except (Exception, SystemExit, asyncio.CancelledError):
            # A CancelledError that was not meant for this episode comes from a task that the agent awaited.
            if (current := asyncio.current_task()) and current.cancelling():
                raise
            error = traceback.format_exc()
            if recording.hidden_failure and recording.hidden_failure.splitlines()[-1] not in error:
                error += f"\nBefore that:\n{recording.hidden_failure}"
        finally:
            recording.has_ended = True
            barrier.leave()
            endpoint.revoke(recording)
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
            recording.tools,
            recording.seconds_by_phase(),
        )

    async def _run_agent(self, session: Session, task: Task) -> Score | None:
        try:
            async with session.timeout(self.episode_timeout) as timeout:
                return await self.agent(session, task)
        except TimeoutError as error:
            if not timeout.expired():
                raise
            session.stop_reason = "episode_timeout"
            message = f"the episode ran past its episode_timeout of {self.episode_timeout:g} s"
            raise RolloutError(message) from error.__cause__
        except Exception as error:
            # Another client's prompt may not have fitted, or the agent may have gone on to a fault of its own.
            if not (session._recording.has_filled_context and _is_refused_prompt(error)):
                raise
            # Its turns' rewards are all that it earned. Without any, a reward would have to be made up.
            if not turn_rewards(session.rows):
                raise
            return None


def _is_refused_prompt(error: BaseException | None) -> bool:
    """Whether it is a full context's error, an SDK's form of the endpoint's reply, or raised `from` one of those."""
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        if isinstance(error, BaseExceptionGroup):
            return all(map(_is_refused_prompt, error.exceptions))
        # Not with getattr: aiohttp's errors have a deprecated property of that name.
        code = vars(error).get("code")
        if isinstance(error, ContextFullError) or code == ContextFullError.code:
            return True
        # An HTTP library that does not read the reply's error code still has its status.
        holders = (error, getattr(error, "response", None))
        statuses = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
        if HTTPStatus.BAD_REQUEST in statuses and code in (None, HTTPStatus.BAD_REQUEST):
            return True
        error = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
    return False


def _endpoint_of(core: ClientCore) -> ChatEndpoint:
    """The endpoint that all runners of a client share, so that agents keep one URL until the client closes."""
    if core not in _endpoints:
        _endpoints[core] = ChatEndpoint(core.options.agent_host, core.model.name)
        core.on_close.push_async_callback(_endpoints[core].close)
    return _endpoints[core]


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
    """Runs every task `group_size` times, and returns one group per task, in the tasks' order.

    The same `seed` gives the same requests; without one, every call samples afresh.
    """
    runner = GroupRunner(client, agent, group_size, sampling, seed_or_fresh(seed), episode_timeout)
    return await runner.in_order(Assignment(0, *numbered) for numbered in enumerate(list_tasks(tasks)))
