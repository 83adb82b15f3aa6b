"""What makes a training run the same run. Everything else may change when it is continued."""

from collections.abc import Sequence
from typing import Any

import msgspec

from rollout.records import Task
from rollout.sampling import Sampling
from rollout.task_order import fingerprint
from trainer_bridge.evaluation import Evaluation
from trainer_bridge.schedule import Schedule

FIXED = ("seed", "group_size", "groups_per_step", "max_staleness", "drop_equal_rewards", "max_refills", "eval_samples")


def run_identity(
    model: str, schedule: Schedule, sampling: Sampling, tasks: Sequence[Task], evaluation: Evaluation
) -> dict[str, Any]:
    sets = [(f"{name}: " if name else "") + fingerprint(own) for name, own in evaluation.sets.items()]
    return {
        "kind of run": "train",
        "model": model,
        "tasks": fingerprint(tasks),
        "held-out tasks": "; ".join(sets) or None,
        **{name: getattr(schedule, name) for name in FIXED},
        **{f"sampling.{name}": value for name, value in msgspec.to_builtins(sampling).items()},
        **{f"eval_sampling.{name}": value for name, value in msgspec.to_builtins(evaluation.sampling).items()},
    }
