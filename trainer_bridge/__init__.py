"""Learns from trajectories: batches, PPO, and the training loop."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer_bridge.schedule import Schedule
from trainer_bridge.spec import TrainerSpec

if TYPE_CHECKING:
    from trainer_bridge.batch import Batch, collate
    from trainer_bridge.exports import to_openrlhf, to_slime, to_verl
    from trainer_bridge.loop import train
    from trainer_bridge.objective import SampledTokens
    from trainer_bridge.ppo import PPOTrainer
    from trainer_bridge.ray_trainer import RayTrainer
    from trainer_bridge.reward_model import RewardModel
    from trainer_bridge.trainer import StepResult, Trainer
    from trainer_bridge.trl_rollouts import TrlRollouts

__all__ = [
    "Batch",
    "PPOTrainer",
    "RayTrainer",
    "RewardModel",
    "SampledTokens",
    "Schedule",
    "StepResult",
    "Trainer",
    "TrainerSpec",
    "TrlRollouts",
    "collate",
    "to_openrlhf",
    "to_slime",
    "to_verl",
    "train",
]

# These import torch, which takes seconds that checking a config should not.
_MODULES = {
    "Batch": "batch",
    "collate": "batch",
    "to_openrlhf": "exports",
    "to_slime": "exports",
    "to_verl": "exports",
    "train": "loop",
    "PPOTrainer": "ppo",
    "RayTrainer": "ray_trainer",
    "RewardModel": "reward_model",
    "SampledTokens": "objective",
    "StepResult": "trainer",
    "Trainer": "trainer",
    "TrlRollouts": "trl_rollouts",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
