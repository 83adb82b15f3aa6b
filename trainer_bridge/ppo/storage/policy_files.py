"""Saves and loads a policy as a Hugging Face folder, for any number of workers."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollout.errors import InputError, require
from rollout.model import is_adapter
from rollout.transformers_models import body_names
from trainer_bridge.ppo.lora import Adapter
from trainer_bridge.ppo.policy import Policy, text_only_name
from trainer_bridge.ppo.storage.export import Exporter
from trainer_bridge.ppo.storage.sharded_model import ShardedModel
from trainer_bridge.ppo.worker_group import WorkerGroup, shard_like

# In a folder of its own, because engines load every safetensors file that lies beside the model's.
VALUE_HEAD_FILE = "value_head/weights.safetensors"


class PolicyFiles:
    """Saves and loads the policy. With an adapter, the folder holds only that, and names its base model."""

    def __init__(
        self,
        policy: Policy,
        writer: Adapter | Exporter,
        tokenizer: Any,
        worker_group: WorkerGroup,
        trust_remote_code: bool,
    ) -> None:
        self._policy = policy
        self._writer = writer
        self._adapter = writer if isinstance(writer, Adapter) else None
        self._trust_remote_code = trust_remote_code
        self._tokenizer = tokenizer
        self._worker_group = worker_group

    def named_weights(self, matrix_dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        if isinstance(self._writer, Exporter):
            return self._writer.tensors(self._weights(), matrix_dtype)
        return ((name, self._worker_group.whole(weight, matrix_dtype)) for name, weight in self._weights().items())

    def save(self, folder: Path) -> None:
        """The first worker writes each tensor as it is gathered."""
        value_head = {name: self._worker_group.whole(weight).cpu() for name, weight in self._value_head().items()}
        tensors = self.named_weights()
        try:
            if not self._worker_group.rank:
                self._write(tensors, value_head, folder)
        finally:
            # Also after a failure to write, or the others would wait for the first.
            for _ in tensors:
                pass

    def _write(self, tensors: Iterator[tuple[str, Tensor]], value_head: dict[str, Tensor], folder: Path) -> None:
        self._writer.write(tensors, folder)
        self._tokenizer.save_pretrained(folder)
        (folder / VALUE_HEAD_FILE).parent.mkdir(exist_ok=True)
        save_file(value_head, folder / VALUE_HEAD_FILE)

    def load(self, folder: Path) -> None:
        if self._adapter:
            _assign(self._weights(), self._adapter.read(folder), folder)
        else:
            self._load_model(folder)
        if (folder / VALUE_HEAD_FILE).exists():
            _assign(self._value_head(), load_file(folder / VALUE_HEAD_FILE), folder)

    def _load_model(self, folder: Path) -> None:
        if is_adapter(folder):
            raise InputError(f"{folder} holds another model, a LoRA adapter: set lora_rank to train it")
        saved = ShardedModel(folder, self._trust_remote_code, self._worker_group)
        weights, own_config = self._weights(), self._policy.model.config
        if saved.model.config.model_type == own_config.get_text_config().model_type != own_config.model_type:
            # What it lacks belongs to the vision tower, which is never trained.
            language_model = (f"{body_names(self._policy.model)[-1]}.", "lm_head.")
            weights = {text_only_name(name): own for name, own in weights.items() if name.startswith(language_model)}
        _assign(weights, saved.weights(), folder)

    def _weights(self) -> dict[str, Tensor]:
        if self._adapter:
            return self._adapter.weights()
        # A tied weight goes by the first of its names.
        model = self._policy.model
        first_names = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
        return {name: weight for name, weight in model.state_dict().items() if name in first_names}

    def _value_head(self) -> dict[str, Tensor]:
        return dict(self._policy.value_head.named_parameters())


@torch.no_grad()
def _assign(weights: Mapping[str, Tensor], saved: Mapping[str, Tensor], folder: Path) -> None:
    for name, weight in weights.items():
        require(name in saved and saved[name].shape == weight.shape, f"{folder} holds another model: {name} differs")
    for name, weight in weights.items():
        weight.copy_(shard_like(saved[name], weight))
