"""A LoRA adapter, through peft."""

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollout.errors import InputError, require, require_package
from rollout.model import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from rollout.transformers_models import body_names, linear_layer_names
from trainer_bridge.ppo.policy import text_only_name
from trainer_bridge.spec import TrainerSpec

NAME = "default"


def _default_targets(model: Any) -> list[str]:
    """The linear layers. Not peft's "all-linear", which also adapts experts, in a form that engines cannot serve."""
    names = linear_layer_names(model)
    if not any(name.rpartition(".")[2] in names for name, _ in model.named_parameters()):
        return names
    # peft takes a bare down_proj to mean the routed experts' weight of that name too, so each gets its parent's name.
    paths = (name.split(".") for name, _ in model.named_modules())
    return sorted({".".join(path[-2:]) for path in paths if path[-1] in names})


class Adapter:
    """Adds an adapter to `model`, and freezes the rest of it."""

    def __init__(self, model: Any, spec: TrainerSpec) -> None:
        require_package("peft", "LoRA")
        import peft

        is_composite = model.config.get_text_config() is not model.config
        # A vision tower's layers have the same short names as the language model's.
        self._outside = rf"(?!{re.escape(body_names(model)[-1])}\.).*" if is_composite else None
        config = peft.LoraConfig(
            r=spec.lora_rank,
            lora_alpha=spec.lora_alpha or 2 * (spec.lora_rank or 0),
            target_modules=list(spec.lora_targets) or _default_targets(model),
            exclude_modules=self._outside,
            task_type="CAUSAL_LM",
        )
        # Every worker must start from the same adapter.
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(spec.seed)
            try:
                self._wrapper = peft.get_peft_model(model, config).eval()
            except ValueError as error:
                raise InputError(f"lora_targets do not fit {spec.model}: {error}") from None
        self._layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.LoraLayer)]
        require(
            not {model.get_input_embeddings(), model.get_output_embeddings()} & set(self._layers),
            "lora_targets cannot name the embeddings or the output head: engines adapt only the layers",
        )

    def weights(self) -> dict[str, Tensor]:
        """The adapter's weights, by their names in peft's files."""
        trained = ((name, weight) for name, weight in self._wrapper.named_parameters() if weight.requires_grad)
        return {name.replace(f".{NAME}.", "."): weight for name, weight in trained}

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        config = copy.copy(self._wrapper.peft_config[NAME])
        config.inference_mode = True
        config.save_pretrained(folder)
        save_file({name: tensor.cpu() for name, tensor in tensors}, folder / ADAPTER_WEIGHTS, {"format": "pt"})

    def read(self, folder: Path) -> dict[str, Tensor]:
        require((folder / ADAPTER_WEIGHTS).is_file(), f"{folder} holds no adapter: unset lora_rank to train it")
        saved, config = json.loads((folder / ADAPTER_CONFIG).read_bytes()), self._wrapper.peft_config[NAME]
        require(
            (saved["r"], saved["lora_alpha"]) == (config.r, config.lora_alpha),
            f"{folder} needs lora_rank={saved['r']} and lora_alpha={saved['lora_alpha']}",
        )
        own_names = {text_only_name(name): name for name in self.weights()}
        weights = {own_names.get(name, name): weight for name, weight in load_file(folder / ADAPTER_WEIGHTS).items()}
        if self._outside:
            # Older checkpoints also adapt the tower, where text gives no gradient.
            towers = re.compile(rf"base_model\.model\.{self._outside}")
            weights = {name: weight for name, weight in weights.items() if not towers.match(name)}
        require(weights.keys() == self.weights().keys(), f"{folder} needs lora_targets={saved['target_modules']}")
        return weights

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Disables the adapter inside the block, which leaves the reference model.

        peft's own switch changes `requires_grad`, which FSDP reads only once.
        """
        try:
            for layer in self._layers:
                layer.set_scale(NAME, 0)
            yield
        finally:
            for layer in self._layers:
                layer.set_scale(NAME, 1)
