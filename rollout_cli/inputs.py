"""Loads a run's tasks, and checks that they fit its reward before anything starts."""

from pathlib import Path

from rollout import Task, read_tasks, rewards
from rollout.agents import Reward
from rollout.tasks import find_prompt


def load_tasks(path: str | Path, prompt_field: str | None, reward: Reward | None) -> list[Task]:
    def check(task: Task) -> None:
        find_prompt(task, prompt_field)
        if reward is rewards.math:
            rewards.expected_number(task)

    return read_tasks(path, check=check)


def reward_identity(name: str | None) -> str | None:
    """Without a file's folder, which differs in each Ray job."""
    return name and Path(name).name
