"""The built-in trainer in Ray actors with their own resources."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import cloudpickle
import msgspec
import torch

from rollout.errors import LaunchError, RolloutError, require
from rollout.fleet import collective_interfaces, gpu_lock
from rollout.model import read_model_config
from rollout.runtime.scratch import locked_folder
from rollout.transformers_models import require_trust
from trainer_bridge.algorithms.objective import Advantage, PolicyLoss
from trainer_bridge.batch import Batch
from trainer_bridge.ppo.trainer import PPOTrainer
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult

PLACEMENT_SECONDS = 30.0
# After one worker has failed, the others have this long to finish. Any longer, and they are waiting for it.
STRAGGLER_SECONDS = 10.0


class _Code(NamedTuple):
    """The user's functions, which can be unpickled only once their modules can be found."""

    functions: bytes
    import_path: list[str]


class _Worker:
    def assigned_gpus(self) -> list[str]:
        import ray

        return list(ray.get_runtime_context().get_accelerator_ids().get("GPU", []))

    def start(
        self, spec: TrainerSpec, rank: int, gpu_ids: list[str], interfaces: dict[str, str], rendezvous: str, code: _Code
    ) -> None:
        import ray

        # Each worker sees all the workers' GPUs, so that NCCL can connect them directly.
        os.environ.update(interfaces, CUDA_VISIBLE_DEVICES=",".join(gpu_ids))
        # The first locks for all: it and the others wait for each other before and after loading.
        with gpu_lock(ray.get_runtime_context(), [] if rank else gpu_ids):
            self._load(spec, rank, rendezvous, code)

    def _load(self, spec: TrainerSpec, rank: int, rendezvous: str, code: _Code) -> None:
        torch.set_num_threads(spec.threads or 1)
        if on_gpu := torch.cuda.is_available():
            torch.cuda.set_device(rank)
        if spec.workers > 1:
            # Through a file, because a rendezvous port would listen on every interface.
            torch.distributed.init_process_group(
                "nccl" if on_gpu else "gloo", rendezvous, world_size=spec.workers, rank=rank
            )
            torch.distributed.barrier()
        sys.path += code.import_path
        self._trainer = PPOTrainer(spec, **cloudpickle.loads(code.functions))
        if spec.workers > 1:
            torch.distributed.barrier()

    def run(self, function: Callable[..., object], *arguments: object) -> object:
        return function(self._trainer, *arguments)


def _first_workers_result(trainer: PPOTrainer, method: str, *arguments: object) -> object:
    result = getattr(trainer, method)(*arguments)
    return None if trainer._worker_group.rank else result


class RayTrainer:
    """Runs `PPOTrainer` in Ray actors. Use it with `with`, inside `launch()` or `ray_cluster()`.

    It is a `Trainer`, and loads in the background. With `gpu_ids`, such as a launched fleet's, its workers are
    colocated on those GPUs and reserve none themselves. `advantage` and `policy_loss` are those of `PPOTrainer`.
    """

    def __init__(
        self,
        spec: TrainerSpec,
        *,
        advantage: Advantage | None = None,
        policy_loss: PolicyLoss | None = None,
        gpu_ids: Sequence[str] = (),
    ) -> None:
        require(
            not gpu_ids or len(set(gpu_ids)) >= spec.workers,
            f"{spec.workers} workers need a GPU each, and the engines have {len(set(gpu_ids))} on this node: "
            "lower workers, or launch more engines",
        )
        self.spec = self._spec = spec
        self.fixed_settings = {"advantage": advantage, "policy_loss": policy_loss}
        functions = cloudpickle.dumps({"advantage": advantage, "policy_loss": policy_loss})
        self._code = _Code(functions, [str(Path(entry).absolute()) for entry in sys.path])
        self._borrowed = list(dict.fromkeys(gpu_ids))[: spec.workers]
        self._workers: list[Any] = []
        # Calls from two threads could reach two workers in different orders.
        self._calling = threading.Lock()

    def __enter__(self) -> Self:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        require(ray.is_initialized(), "RayTrainer needs Ray: open it inside launch() or ray_cluster()")
        require_trust(self._spec.model, read_model_config(self._spec.model), self._spec.trust_remote_code)
        node_id = ray.get_runtime_context().get_node_id()
        total = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
        spec = _resolve(self._spec, total, bool(self._borrowed))
        gpus = 0 if self._borrowed else spec.gpus or 0
        with ExitStack() as stack:
            rendezvous = (stack.enter_context(locked_folder()) / "store").as_uri()
            group = _reserve(spec, gpus, node_id, total)
            stack.callback(self._release, group)
            for rank in range(spec.workers):
                strategy = PlacementGroupSchedulingStrategy(group, rank)
                options = {"num_cpus": spec.cpus, "num_gpus": gpus, "scheduling_strategy": strategy}
                self._workers.append(ray.remote(**options)(_Worker).remote())
            assigned = self._wait([worker.assigned_gpus.remote() for worker in self._workers]) if gpus else []
            self._gpu_ids = self._borrowed or [ids[0] for ids in assigned]
            self._starts = [
                worker.start.remote(
                    spec, rank, self._gpu_ids, collective_interfaces(os.environ), rendezvous, self._code
                )
                for rank, worker in enumerate(self._workers)
            ]
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def step(self, batch: Batch) -> StepResult:
        # Its arrays lie in Ray's object store, which the result may outlive.
        return copy.deepcopy(cast(StepResult, self._call("step", batch, allocates=True)))

    def logprobs(self, token_ids: Sequence[int], temperature: float = 1.0) -> list[float]:
        return cast(list[float], self._call("logprobs", token_ids, temperature))

    def save_weights(self, folder: Path) -> None:
        self._call("save_weights", Path(folder).resolve())

    def load_weights(self, folder: Path) -> None:
        self._call("load_weights", Path(folder).resolve())

    def save_checkpoint(self, folder: Path) -> None:
        self._call("save_checkpoint", Path(folder).resolve())

    def load_checkpoint(self, folder: Path) -> None:
        self._call("load_checkpoint", Path(folder).resolve(), allocates=True)

    def _call(self, method: str, *arguments: object, allocates: bool = False) -> object:
        return self._on_workers(_first_workers_result, method, *arguments, allocates=allocates)[0]

    def _on_workers(self, function: Callable[..., Any], *arguments: object, allocates: bool = False) -> list[Any]:
        """Runs `function(trainer, *arguments)` on every worker, and returns their results by rank.

        A call that `allocates` much GPU memory never overlaps an engine's start.
        """
        import ray

        with self._calling:
            require(self._workers, "the trainer is not running: use it inside `with RayTrainer(...)`")
            self._wait(self._starts)
            stored = [ray.put(argument) for argument in arguments]
            with gpu_lock(ray.get_runtime_context(), self._gpu_ids if allocates else []):
                return self._wait([worker.run.remote(function, *stored) for worker in self._workers])

    def _wait(self, calls: list[Any]) -> list[Any]:
        import ray

        pending = calls
        try:
            while pending:
                done, pending = ray.wait(pending)
                ray.get(done)
            return list(ray.get(calls))
        except ray.exceptions.RayTaskError as error:
            self._wait_for_stragglers(pending)
            if isinstance(error.cause, RolloutError):
                raise error.cause from None
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise self._death(error) from None

    def _wait_for_stragglers(self, pending: list[Any]) -> None:
        """After a worker's error. It may only be the broken connection to one that died, which is then the cause."""
        import ray

        done, waiting = ray.wait(pending, num_returns=len(pending), timeout=STRAGGLER_SECONDS)
        for call in done:
            try:
                ray.get(call)
            except ray.exceptions.RayTaskError:
                continue
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                raise self._death(error) from None
        if waiting:
            self._end_workers()

    def _death(self, error: Exception) -> RolloutError:
        self._end_workers()
        return RolloutError(
            f"the trainer's process died. If memory ran out, lower micro_batch_tokens. Ray says: {error}"
        )

    def _end_workers(self) -> None:
        import ray

        while self._workers:
            ray.kill(self._workers.pop())

    def _release(self, group: Any) -> None:
        import ray

        if ray.is_initialized():
            self._end_workers()
            ray.util.remove_placement_group(group)
        self._workers = []


def _resolve(spec: TrainerSpec, total: Mapping[str, float], borrows_gpus: bool) -> TrainerSpec:
    cores = min(int(total.get("CPU", 1)), os.cpu_count() or 1)
    gpus = min(1, total.get("GPU", 0)) if spec.gpus is None else spec.gpus
    return msgspec.structs.replace(
        spec,
        model=str(Path(spec.model).resolve()) if Path(spec.model).is_dir() else spec.model,
        gpus=1 if borrows_gpus else gpus,
        threads=spec.threads or max(1, cores // spec.workers),
    )


def _reserve(spec: TrainerSpec, gpus: float, node_id: str, total: Mapping[str, float]) -> Any:
    import ray

    each = {"CPU": spec.cpus, **({"GPU": gpus} if gpus else {})}
    if all(spec.workers * amount <= total.get(name, 0) for name, amount in each.items()):
        # Weights travel as files, so the trainer belongs on the driver's node.
        labels = [{"ray.io/node-id": node_id}] * spec.workers
        group = ray.util.placement_group([each] * spec.workers, bundle_label_selector=labels)
        if group.wait(PLACEMENT_SECONDS):
            return group
        ray.util.remove_placement_group(group)
    free = ray.available_resources()
    raise LaunchError(
        f"the trainer needs {spec.workers * spec.cpus:g} CPUs and {spec.workers * gpus:g} GPUs, but this Ray node has "
        f"{total.get('CPU', 0):g} CPUs and {total.get('GPU', 0):g} GPUs. The cluster has {free.get('CPU', 0):g} and "
        f"{free.get('GPU', 0):g} free. Lower workers, cpus or gpus, for the trainer or the engines: 0.5 shares a GPU, "
        "and so does take_turns. The trainer runs on the driver's node, so on a cluster start the driver on a node "
        "that has room for it"
    )
