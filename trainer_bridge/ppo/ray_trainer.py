"""The built-in trainer in Ray actors with their own resources."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import cloudpickle
import msgspec
import torch

from rollout.errors import InputError, RolloutError, require
from rollout.fleet import gpu_lock
from rollout.model import WEIGHT_FILES, local_folder, model_files, read_model_config
from rollout.transformers_models import require_trust
from trainer_bridge.algorithms.objective import Advantage, PolicyLoss
from trainer_bridge.batch import Batch
from trainer_bridge.ppo.cluster.allocator import return_freed_memory
from trainer_bridge.ppo.cluster.meeting import Meeting, Place, Seat
from trainer_bridge.ppo.cluster.placement import reserve
from trainer_bridge.ppo.cluster.shipping import NodeFiles, Shipper
from trainer_bridge.ppo.trainer import PPOTrainer, checkpoint_files, require_no_checkpoint, weight_files
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult

# After one worker has failed, the others have this long to finish. Any longer, and they are waiting for it.
STRAGGLER_SECONDS = 10.0
NOT_STARTED = "the trainer is not running: use it inside `with RayTrainer(...)`"


class _Code(NamedTuple):
    """The user's functions, which can be unpickled only once their modules can be found."""

    functions: bytes
    import_path: list[str]

    def load(self) -> dict[str, Any]:
        sys.path += self.import_path
        try:
            return dict(cloudpickle.loads(self.functions))
        except ImportError as error:
            raise InputError(
                f"a worker of the trainer cannot import your advantage or policy_loss ({error}): install that on "
                "every node, or put it in the Ray job's working directory"
            ) from None


class _Worker(NodeFiles):
    def place(self) -> Place:
        import ray

        context = ray.get_runtime_context()
        gpu_ids = list(context.get_accelerator_ids().get("GPU", []))
        cores = min(int(_node_resources().get("CPU", 1)), os.cpu_count() or 1)
        return Place(context.get_node_id(), ray.util.get_node_ip_address(), gpu_ids, cores)

    def commit_of(self, model: str) -> str:
        """Downloads the model first, since workers that have joined their group time out on one that lags."""
        return local_folder(model, ["config.json", *WEIGHT_FILES]).name

    def start(self, spec: TrainerSpec, local_rank: int, gpu_ids: list[str], seat: Seat | None, code: _Code) -> None:
        import ray

        # Each worker sees the GPUs of all its node's workers, so that NCCL can connect them directly.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        functions = code.load()
        # A node's first locks for all: it and the others wait for each other before and after loading.
        with gpu_lock(ray.get_runtime_context(), [] if local_rank else gpu_ids):
            torch.set_num_threads(spec.threads or 1)
            if on_gpu := torch.cuda.is_available():
                torch.cuda.set_device(local_rank)
            if seat:
                return_freed_memory()
                seat.join("nccl" if on_gpu else "gloo")
            self._trainer = PPOTrainer(spec, **functions)
            if seat:
                torch.distributed.barrier()

    def run(self, function: Callable[..., object], *arguments: object) -> object:
        return function(self._trainer, *arguments)


def _first_workers_result(trainer: PPOTrainer, method: str, *arguments: object) -> object:
    result = getattr(trainer, method)(*arguments)
    return None if trainer._worker_group.rank else result


def _with_own_folder(trainer: PPOTrainer, method: str, folders: Sequence[Path]) -> None:
    getattr(trainer, method)(folders[trainer._worker_group.rank])


class RayTrainer:
    """Runs `PPOTrainer` in Ray actors, on one node or several. Use it with `with`, in `launch()` or `ray_cluster()`.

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
        # By rank. The first is on the driver's node, and those of one node are next to each other.
        self._places: list[Place] = []
        self._why_ended = NOT_STARTED
        # Calls from two threads could reach two workers in different orders.
        self._calling = threading.RLock()

    def __enter__(self) -> Self:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        require(ray.is_initialized(), "RayTrainer needs Ray: open it inside launch() or ray_cluster()")
        require_trust(self._spec.model, read_model_config(self._spec.model), self._spec.trust_remote_code)
        spec = _resolve(self._spec, _node_resources(), bool(self._borrowed))
        gpus = 0 if self._borrowed else spec.gpus or 0
        with ExitStack() as stack:
            group = reserve(spec.workers, {"CPU": spec.cpus} | ({"GPU": gpus} if gpus else {}), not self._borrowed)
            stack.callback(self._release, group)
            for bundle in range(spec.workers):
                strategy = PlacementGroupSchedulingStrategy(group, bundle)
                options = {"num_cpus": spec.cpus, "num_gpus": gpus, "scheduling_strategy": strategy}
                self._workers.append(ray.remote(**options)(_Worker).remote())
            self._rank_by_node()
            self._start(spec)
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
        folder = Path(folder).resolve()
        with self._running(), self._shipper.sending(folder, weight_files) as copies:
            self._on_workers(_with_own_folder, "load_weights", self._folders(folder, copies))

    def save_checkpoint(self, folder: Path) -> None:
        require_no_checkpoint(folder := Path(folder).resolve())
        with self._running(), self._shipper.fetching(folder) as copies:
            self._on_workers(_with_own_folder, "save_checkpoint", self._folders(folder, copies))

    def load_checkpoint(self, folder: Path) -> None:
        folder = Path(folder).resolve()
        with self._running(), self._shipper.sending(folder, checkpoint_files) as copies:
            self._on_workers(_with_own_folder, "load_checkpoint", self._folders(folder, copies), allocates=True)

    def _folders(self, folder: Path, copies: Mapping[str, Path]) -> list[Path]:
        return [copies.get(place.node, folder) for place in self._places]

    def _rank_by_node(self) -> None:
        """Gives a node's workers consecutive ranks, so that a ring crosses the network once for each node."""
        places = self._wait([worker.place.remote() for worker in self._workers])
        nodes = [place.node for place in places]
        order = sorted(range(len(places)), key=lambda bundle: nodes.index(nodes[bundle]))
        self._workers, self._places = [self._workers[bundle] for bundle in order], [places[bundle] for bundle in order]

    def _start(self, spec: TrainerSpec) -> None:
        nodes = [place.node for place in self._places]
        firsts = {node: self._workers[nodes.index(node)] for node in nodes}
        self._shipper = Shipper({node: firsts[node] for node in firsts if node != nodes[0]}, self._wait)
        if len(firsts) > 1 and not Path(spec.model).is_dir():
            commits = set(self._wait([worker.commit_of.remote(spec.model) for worker in firsts.values()]))
            require(
                len(commits) == 1,
                f"the trainer's nodes have different revisions of {spec.model}, {' and '.join(sorted(commits))}: "
                "download the same one on each, or give the model as a folder",
            )
        gpu_ids = {
            node: self._borrowed or [gpu for place in self._places if place.node == node for gpu in place.gpu_ids]
            for node in firsts
        }
        # Only there can an engine share a worker's GPU.
        self._gpu_ids = gpu_ids[nodes[0]]
        self._meeting = Meeting(self._places) if spec.workers > 1 else None
        self._starts = []
        with self._shipper.sending(Path(spec.model), model_files) as copies:
            for rank, (worker, place) in enumerate(zip(self._workers, self._places, strict=True)):
                own = msgspec.structs.replace(
                    spec,
                    model=str(copies.get(place.node, spec.model)),
                    threads=spec.threads or max(1, place.cores // nodes.count(place.node)),
                )
                seat, local_rank = self._meeting and self._meeting.seats[rank], rank - nodes.index(place.node)
                self._starts.append(worker.start.remote(own, local_rank, gpu_ids[place.node], seat, self._code))

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Has the workers, once they have loaded, for this thread alone."""
        with self._calling:
            require(self._workers, self._why_ended)
            self._wait(self._starts)
            yield

    def _call(self, method: str, *arguments: object, allocates: bool = False) -> object:
        return self._on_workers(_first_workers_result, method, *arguments, allocates=allocates)[0]

    def _on_workers(self, function: Callable[..., Any], *arguments: object, allocates: bool = False) -> list[Any]:
        """Runs `function(trainer, *arguments)` on every worker, and returns their results by rank.

        A call that `allocates` much GPU memory never overlaps an engine's start.
        """
        import ray

        with self._running():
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
            self._wait_for_stragglers(pending, error.cause)
            if isinstance(error.cause, RolloutError):
                raise error.cause from None
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise self._death(error) from None

    def _wait_for_stragglers(self, pending: list[Any], cause: BaseException) -> None:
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
            self._end_workers(f"the trainer has ended, because its workers waited for one that failed with {cause!r}")

    def _death(self, error: Exception) -> RolloutError:
        message = f"the trainer's process died. If memory ran out, lower micro_batch_tokens. Ray says: {error}"
        self._end_workers(message)
        return RolloutError(message)

    def _end_workers(self, why: str) -> None:
        import ray

        self._why_ended = why
        while self._workers:
            ray.kill(self._workers.pop())

    def _release(self, group: Any) -> None:
        import ray

        if ray.is_initialized():
            self._end_workers(NOT_STARTED)
            ray.util.remove_placement_group(group)
        self._workers, self._meeting = [], None


def _node_resources() -> Mapping[str, float]:
    import ray

    here = ray.get_runtime_context().get_node_id()
    return dict(next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here))


def _resolve(spec: TrainerSpec, total: Mapping[str, float], borrows_gpus: bool) -> TrainerSpec:
    gpus = min(1, total.get("GPU", 0)) if spec.gpus is None else spec.gpus
    return msgspec.structs.replace(
        spec,
        model=str(Path(spec.model).resolve()) if Path(spec.model).is_dir() else spec.model,
        gpus=1 if borrows_gpus else gpus,
    )
