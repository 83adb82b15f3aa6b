"""The built-in trainer in a Ray actor with its own resources."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import msgspec
import torch

from rollout.errors import LaunchError, RolloutError, require
from rollout.model import read_model_config
from trainer_bridge.batch import Batch
from trainer_bridge.ppo import PPOTrainer
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult

PLACEMENT_SECONDS = 30.0


class _TrainerActor:
    def start(self, spec: TrainerSpec) -> None:
        torch.set_num_threads(spec.threads or 1)
        self._trainer = PPOTrainer(spec)

    def call(self, method: str, *arguments: object) -> object:
        return getattr(self._trainer, method)(*arguments)


class RayTrainer:
    """A `Trainer`. Use it with `with`, inside `launch()` or `ray_cluster()`. It loads in the background."""

    def __init__(self, spec: TrainerSpec) -> None:
        self._spec = spec
        self._actor: Any = None

    def __enter__(self) -> Self:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        require(ray.is_initialized(), "RayTrainer needs Ray: open it inside launch() or ray_cluster()")
        read_model_config(self._spec.model)
        node_id = ray.get_runtime_context().get_node_id()
        total = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
        spec = _resolve(self._spec, total)
        self._group = _reserve(spec, node_id, total)
        self._actor = ray.remote(
            num_cpus=spec.cpus,
            num_gpus=spec.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group),
        )(_TrainerActor).remote()
        self._started = self._actor.start.remote(spec)
        return self

    def __exit__(self, *_: object) -> None:
        import ray

        actor, self._actor = self._actor, None
        if ray.is_initialized():
            ray.kill(actor)
            ray.util.remove_placement_group(self._group)

    def step(self, batch: Batch) -> StepResult:
        return cast(StepResult, self._call("step", batch))

    def logprobs(self, token_ids: Sequence[int], temperature: float = 1.0) -> list[float]:
        return cast(list[float], self._call("logprobs", token_ids, temperature))

    def save_weights(self, folder: Path) -> None:
        self._call("save_weights", Path(folder).resolve())

    def load_weights(self, folder: Path) -> None:
        self._call("load_weights", Path(folder).resolve())

    def save_checkpoint(self, folder: Path) -> None:
        self._call("save_checkpoint", Path(folder).resolve())

    def load_checkpoint(self, folder: Path) -> None:
        self._call("load_checkpoint", Path(folder).resolve())

    def _call(self, method: str, *arguments: object) -> object:
        import ray

        require(self._actor is not None, "the trainer is not running: use it inside `with RayTrainer(...)`")
        try:
            ray.get(self._started)
            return ray.get(self._actor.call.remote(method, *arguments))
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, RolloutError):
                raise error.cause from None
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise RolloutError(
                f"the trainer's process died. If memory ran out, lower micro_batch_tokens. Ray says: {error}"
            ) from None


def _resolve(spec: TrainerSpec, total: Mapping[str, float]) -> TrainerSpec:
    return msgspec.structs.replace(
        spec,
        model=str(Path(spec.model).resolve()) if Path(spec.model).is_dir() else spec.model,
        gpus=min(1, total.get("GPU", 0)) if spec.gpus is None else spec.gpus,
        threads=spec.threads or max(1, min(int(total.get("CPU", 1)), os.cpu_count() or 1)),
    )


def _reserve(spec: TrainerSpec, node_id: str, total: Mapping[str, float]) -> Any:
    import ray

    needed = {"CPU": spec.cpus, **({"GPU": spec.gpus} if spec.gpus else {})}
    if all(amount <= total.get(name, 0) for name, amount in needed.items()):
        # Weights travel as files, so the trainer belongs on the driver's node.
        group = ray.util.placement_group([needed], bundle_label_selector=[{"ray.io/node-id": node_id}])
        if group.wait(PLACEMENT_SECONDS):
            return group
        ray.util.remove_placement_group(group)
    free = ray.available_resources()
    raise LaunchError(
        f"the trainer needs {spec.cpus:g} CPUs and {spec.gpus:g} GPUs, but this Ray node has "
        f"{total.get('CPU', 0):g} CPUs and {total.get('GPU', 0):g} GPUs, with {free.get('CPU', 0):g} and "
        f"{free.get('GPU', 0):g} free. Lower cpus or gpus, for the trainer or the engines: 0.5 shares a GPU. "
        "The trainer runs on the driver's node, so on a cluster start the driver on a node that has room for it"
    )
