"""Learns from trajectories: batches, PPO, and the training loop."""

import importlib
from typing import TYPE_CHECKING, Any

from trainer_bridge.schedule import Schedule
from trainer_bridge.spec import TrainerSpec

if TYPE_CHECKING:
    from trainer_bridge.batch import Batch, collate
    from trainer_bridge.loop import train
    from trainer_bridge.ppo import PPOTrainer
    from trainer_bridge.ray_trainer import RayTrainer
    from trainer_bridge.reward_model import RewardModel
    from trainer_bridge.trainer import StepResult, Trainer

__all__ = [
    "Batch",
    "PPOTrainer",
    "RayTrainer",
    "RewardModel",
    "Schedule",
    "StepResult",
    "Trainer",
    "TrainerSpec",
    "collate",
    "train",
]

# These import torch, which takes seconds that checking a config should not.
_MODULES = {
    "Batch": "batch",
    "collate": "batch",
    "train": "loop",
    "PPOTrainer": "ppo",
    "RayTrainer": "ray_trainer",
    "RewardModel": "reward_model",
    "StepResult": "trainer",
    "Trainer": "trainer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
