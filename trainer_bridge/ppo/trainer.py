"""The built-in trainer, with one code path for every algorithm and any number of workers."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rollout.errors import require
from rollout.model import load_tokenizer, model_files, read_model_config
from trainer_bridge.algorithms.balance import balance_for
from trainer_bridge.algorithms.objective import Advantage, Objective, PolicyLoss
from trainer_bridge.batch import Batch
from trainer_bridge.ppo.learner import Learner
from trainer_bridge.ppo.lora import Adapter
from trainer_bridge.ppo.optimizer import Optimizer
from trainer_bridge.ppo.policy import Policy, Sample
from trainer_bridge.ppo.storage.export import Exporter
from trainer_bridge.ppo.storage.optimizer_files import read_optimizer, save_optimizer
from trainer_bridge.ppo.storage.policy_files import VALUE_HEAD_FILE, PolicyFiles
from trainer_bridge.ppo.storage.sharded_model import ShardedModel
from trainer_bridge.ppo.worker_group import WorkerGroup
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import StepResult

STATE_FILE = "trainer/state.json"


def weight_files(folder: Path) -> list[Path]:
    """What `load_weights` reads."""
    return [*model_files(folder), *folder.glob(VALUE_HEAD_FILE)]


def checkpoint_files(folder: Path) -> list[Path]:
    """What `load_checkpoint` reads."""
    return [*weight_files(folder), *filter(Path.is_file, (folder / STATE_FILE).parent.rglob("*"))]


def require_no_checkpoint(folder: Path) -> None:
    """Shards of two checkpoints would mix."""
    require(not (folder / STATE_FILE).parent.is_dir(), f"{folder} already holds a checkpoint: choose a new folder")


class PPOTrainer:
    """Trains in this process, on a GPU if it sees one. `RayTrainer` runs it in one actor or several.

    `advantage(batch)` replaces the spec's `algorithm`, and `policy_loss(tokens)` the clipped loss.
    """

    def __init__(
        self, spec: TrainerSpec, *, advantage: Advantage | None = None, policy_loss: PolicyLoss | None = None
    ) -> None:
        transformers.logging.disable_progress_bar()
        self.spec = spec
        self.fixed_settings = {"advantage": advantage, "policy_loss": policy_loss}
        require(
            spec.lora_rank or not read_model_config(spec.model).get("quantization_config"),
            f"{spec.model} is quantized, so trained weights would not fit the engines that started on it: "
            "start from a copy in bfloat16",
        )
        on_gpu = torch.cuda.is_available() and spec.gpus != 0
        self._worker_group = WorkerGroup(spec.workers, torch.device("cuda" if on_gpu else "cpu"))
        dtype = getattr(torch, spec.dtype if spec.dtype != "auto" else "bfloat16" if on_gpu else "float32")
        self._idle_device = torch.device("cpu") if spec.offload else self._worker_group.device
        self._reference = None
        # First, and offloaded at once: beside engines that are awake, there is room for only one model.
        if (spec.kl_coef or spec.track_kl) and not spec.lora_rank:
            self._reference = self._read_reference(dtype)
            if spec.offload:
                self._reference.to(self._idle_device)
        sharded = ShardedModel(spec.model, spec.trust_remote_code, self._worker_group)
        model, towers = sharded.model, sharded.remove_towers()
        with sharded.running():
            self.policy = Policy(model, dtype, spec.packing, spec.share_prefixes, balance_for(model.config))
        adapter = Adapter(model, spec) if spec.lora_rank else None
        writer = adapter or Exporter(spec.model, model, towers, self._worker_group)
        if spec.gradient_checkpointing:
            self.policy.checkpoint_layers()
        self._worker_group.place(self.policy, sharded.filled_layers(), dtype)
        self._optimizer = Optimizer(self.policy, spec)
        tokenizer = load_tokenizer(spec.model, spec.trust_remote_code)
        self._files = PolicyFiles(self.policy, writer, tokenizer, self._worker_group, spec.trust_remote_code)
        objective = Objective(spec, advantage, policy_loss)
        self._learner = Learner(
            spec, self.policy, objective, self._optimizer, self._worker_group, self._reference or adapter
        )
        self._offload()

    def step(self, batch: Batch) -> StepResult:
        with self._loaded():
            return self._learner.step(batch)

    @torch.no_grad()
    def logprobs(self, token_ids: Sequence[int], temperature: float = 1.0) -> list[float]:
        sample = Sample.all_sampled(np.array(token_ids, np.int64), temperature)
        return list(self.policy({0: sample}).per_token[0].tolist())

    def named_weights(self, matrix_dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields the model's tensors as `save_weights` writes them, whole and on the device, a layer at a time.

        Every worker must iterate to the end, in step. A tensor may be the live weight: copy it to keep it.
        Floating tensors of two or more dimensions are cast to `matrix_dtype`.
        """
        yield from self._files.named_weights(matrix_dtype)
        self._offload()

    def save_weights(self, folder: Path) -> None:
        self._files.save(Path(folder))
        self._offload()

    def load_weights(self, folder: Path) -> None:
        self._files.load(Path(folder))
        self._offload()

    def save_checkpoint(self, folder: Path) -> None:
        require_no_checkpoint(Path(folder))
        # The collectives come first: a worker that fails to write its shard must not be waited for.
        self.save_weights(folder)
        names = save_optimizer(Path(folder), self._optimizer.state(), self._worker_group)
        if not self._worker_group.rank:
            Path(folder, STATE_FILE).write_text(json.dumps(self._learner.state() | {"optimizer": names}))

    def load_checkpoint(self, folder: Path) -> None:
        for name in (VALUE_HEAD_FILE, STATE_FILE):
            require(Path(folder, name).is_file(), f"the checkpoint {folder} lacks {name}: restore it")
        state = json.loads(Path(folder, STATE_FILE).read_text())
        self._files.load(Path(folder))
        moments = read_optimizer(Path(folder), state.pop("optimizer", None), self._optimizer.weights)
        self._optimizer.load_state(moments, self._idle_device)
        self._offload()
        self._learner.load_state(state)

    def _read_reference(self, dtype: torch.dtype) -> Policy:
        sharded = ShardedModel(self.spec.model, self.spec.trust_remote_code, self._worker_group)
        sharded.remove_towers()
        with sharded.running():
            reference = Policy(sharded.model, dtype, self.spec.packing, self.spec.share_prefixes)
        self._worker_group.place(reference.requires_grad_(False), sharded.filled_layers(), dtype)
        return reference

    @property
    def _rank(self) -> int:
        return self._worker_group.rank

    def _on_workers(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """As `RayTrainer`'s, for a trainer that is its own only worker."""
        return [function(self, *arguments)]

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        if self.spec.offload:
            self._move_idle_state(self._worker_group.device)
        try:
            yield
        finally:
            self._offload()

    def _offload(self) -> None:
        """Moves the optimizer state and the reference model off the GPU, if the spec asks for that.

        The weights stay: updates are checked against them while the engines are awake.
        """
        if self.spec.offload:
            self._move_idle_state(self._idle_device)
            torch.cuda.empty_cache()

    def _move_idle_state(self, device: torch.device) -> None:
        self._optimizer.move_to(device)
        if self._reference:
            self._reference.to(device)
