"""Loads a run's agent, and says what identifies the code and the template that it uses."""

import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rollout import load_reward, rewards, single_turn
from rollout.errors import require
from rollout.model import read_chat_template
from rollout.rewards.names import load_function
from rollout.rewards.values import Reward
from rollout.session import Agent


def api_key() -> str | None:
    return os.environ.get("ROLLOUT_API_KEY") or None


def with_file(function: str, change: Callable[[str], object]) -> str:
    """A function's name with another path for its file, if it names one."""
    match = re.fullmatch(r"(?!regex=)(trl=|verl=|)(.+\.py):(.*)", function)
    return f"{match[1]}{change(match[2])}:{match[3]}" if match else function


def without_folder(function: str | None) -> str | None:
    """For a run's identity: the checkout may have moved, and each Ray job has its own copy."""
    return function and with_file(function, lambda file: Path(file).name)


def template_fingerprint(template: str | Path | None) -> str | None:
    return hashlib.sha256(read_chat_template(template).encode()).hexdigest()[:16] if template else None


class Play(NamedTuple):
    """What is done with a task: the user's `agent`, or else one turn that `reward` scores."""

    agent: str | None
    reward: str | None
    reward_timeout: float | None
    prompt_field: str | None
    system: str | None

    def load_agent(self) -> Agent:
        if self.agent:
            unused = [name for name, value in self._asdict().items() if name != "agent" and value is not None]
            require(not unused, f"an agent makes its own prompts and returns its own reward: unset {', '.join(unused)}")
            return load_function(self.agent, "agent", ("session", "task"))
        return single_turn(self._load_reward(), prompt_field=self.prompt_field, system=self.system)

    def identity(self) -> dict[str, str | None]:
        code = {"agent": without_folder(self.agent), "reward": without_folder(self.reward)}
        return {**code, "prompt_field": self.prompt_field, "system": self.system}

    def _load_reward(self) -> Reward | None:
        if not self.reward:
            return None
        if self.reward.startswith("model="):
            require(not self.reward_timeout, "a reward model runs in this process: unset reward_timeout")
            from trainer_bridge import RewardModel

            model, _, label = self.reward.removeprefix("model=").partition("#")
            return RewardModel(model, label=label or None, prompt_field=self.prompt_field)
        reward = load_reward(self.reward, prompt_field=self.prompt_field)
        return rewards.isolated(reward, timeout=self.reward_timeout) if self.reward_timeout is not None else reward
