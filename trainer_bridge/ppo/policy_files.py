"""Saves and loads a policy as a Hugging Face folder, for any number of workers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollout.errors import require
from trainer_bridge.ppo.lora import Adapter
from trainer_bridge.ppo.policy import Policy, read_model
from trainer_bridge.ppo.worker_group import WorkerGroup, shard_like

# In a folder of its own, because engines load every safetensors file that lies beside the model's.
VALUE_HEAD_FILE = "value_head/weights.safetensors"


class PolicyFiles:
    """Saves and loads the policy. With an adapter, the folder holds only that, and names its base model."""

    def __init__(self, policy: Policy, adapter: Adapter | None, tokenizer: Any, worker_group: WorkerGroup) -> None:
        self._policy = policy
        self._adapter = adapter
        self._tokenizer = tokenizer
        self._worker_group = worker_group

    def save(self, folder: Path) -> None:
        weights, value_head = self._worker_group.gather(self._weights()), self._worker_group.gather(self._value_head())
        if weights is None or value_head is None:
            return
        if self._adapter:
            self._adapter.write(weights, folder)
        else:
            self._policy.model.save_pretrained(folder, state_dict=weights)
        self._tokenizer.save_pretrained(folder)
        (folder / VALUE_HEAD_FILE).parent.mkdir(exist_ok=True)
        save_file(value_head, folder / VALUE_HEAD_FILE)

    def load(self, folder: Path) -> None:
        saved = self._adapter.read(folder) if self._adapter else read_model(folder).state_dict()
        _assign(self._weights(), saved, folder)
        if (folder / VALUE_HEAD_FILE).exists():
            _assign(self._value_head(), load_file(folder / VALUE_HEAD_FILE), folder)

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
