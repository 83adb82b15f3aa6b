"""Reads a model so that each worker keeps only its shard of every layer.

transformers does the reading, with all its conversions. As it hands each weight to its module, the worker keeps its
shard, and leaves a placeholder that takes no memory. That is all NaN, so it cannot pass for a weight.
"""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from rollout.model import read_model_config
from rollout.transformers_models import layers_of, remove_towers
from trainer_bridge.ppo.policy import read_model
from trainer_bridge.ppo.worker_group import WorkerGroup

log = logging.getLogger(__name__)


class ShardedModel:
    """A transformers `model` in host memory, whose layers hold placeholders until they are filled.

    Filling is a collective. What lies outside the layers is whole, as it is in each of FSDP's passes.
    """

    def __init__(self, source: str | Path, trust_remote_code: bool, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self._shards: dict[Tensor, Tensor] = {}
        shards = worker_group.size > 1
        if shards and read_model_config(str(source)).get("quantization_config"):
            log.warning("%s is quantized, so each worker reads all of it before it keeps its shard", source)
            shards = False
        with self._sharding_layers() if shards else nullcontext():
            self.model = read_model(source, trust_remote_code)
        if shards and not (self._shards and layers_of(self.model)):
            log.warning("%s names no layers, so each worker holds all of it during a pass", type(self.model).__name__)

    def weights(self) -> dict[str, Tensor]:
        """The state dict, with a shard in place of each placeholder."""
        own = self.model.state_dict(keep_vars=True)
        return {name: self._shards.get(weight, weight).detach() for name, weight in own.items()}

    def remove_towers(self) -> dict[str, Tensor]:
        weights = self.weights()
        return {name: weights[name] for name in remove_towers(self.model)}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside the block the model can run, without gradients: each layer is filled for its own part of a pass."""
        layers = layers_of(self.model)
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        self._fill(weight for weight in self.model.parameters() if weight not in in_layers)
        inner = {module for layer in layers for module in layer.modules() if module is not layer}
        with ExitStack() as hooks:
            for layer in (layer for layer in layers if layer not in inner):
                hooks.enter_context(layer.register_forward_pre_hook(lambda own, _: self._fill(own.parameters())))
                hooks.enter_context(
                    layer.register_forward_hook(lambda own, *_: self._empty(own.parameters()), always_call=True)
                )
            yield

    def filled_layers(self) -> Iterator[nn.Module]:
        """Fills each layer for good, and lets go of its shards. FSDP shards it before it asks for the next."""
        for layer in layers_of(self.model):
            weights = list(layer.parameters())
            self._fill(weights)
            while weights:
                self._shards.pop(weights.pop(), None)
            yield layer

    def _fill(self, weights: Iterable[Tensor]) -> None:
        for weight in filter(self._shards.__contains__, weights):
            weight.data = self._worker_group.whole(self._shards[weight]).cpu()

    def _empty(self, weights: Iterable[Tensor]) -> None:
        for weight in filter(self._shards.__contains__, weights):
            weight.data = weight.new_full((), torch.nan).expand(weight.shape)

    @contextmanager
    def _sharding_layers(self) -> Iterator[None]:
        # Not the embeddings and the head, which transformers compares to decide whether they are tied.
        in_lists: set[nn.Module] = set()

        def note_module(parent: nn.Module, _: str, module: nn.Module | None) -> None:
            if module is not None and isinstance(parent, nn.ModuleList | nn.ModuleDict):
                in_lists.update(module.modules())

        def keep_shard(module: nn.Module, _: str, weight: Tensor) -> None:
            was_read = getattr(weight, "_is_hf_initialized", False)
            if was_read and module in in_lists and weight.is_floating_point() and weight not in self._shards:
                self._shards[weight] = self._worker_group.shard(weight.detach())
                self._empty([weight])

        with (
            register_module_module_registration_hook(note_module),
            register_module_parameter_registration_hook(keep_shard),
            # Otherwise its threads read ahead without limit.
            mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
            mock.patch("transformers.modeling_utils.safe_open", _open_unmapped, create=True),
        ):
            yield


def _open_unmapped(*arguments: Any, **options: Any) -> Any:
    """All that was read from a mapped file stays resident until the end, and transformers has no setting for this."""
    return safe_open(*arguments, **options | ({"backend": "pread"} if "backend" in options else {}))
