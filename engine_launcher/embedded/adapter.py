"""A LoRA adapter in peft's format, applied beside the model's own layers.

Not merged into them, where half precision would round small updates away. And not through peft, which cannot wrap
the layers that oneDNN has laid out.
"""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.hooks import RemovableHandle

from rollout.errors import InputError, require
from rollout.model import ADAPTER_CONFIG, ADAPTER_WEIGHTS

VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "target_parameters")
_WEIGHT_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


class LowRank(nn.Module):
    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down = nn.Buffer(down)
        self.up = nn.Buffer(up)

    def add_to(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + linear(linear(inputs[0], self.down), self.up)


class Adapter(nn.Module):
    """A LoRA adapter that is attached through forward hooks. `shapes` are those of the model's weights."""

    def __init__(self, folder: Path, shapes: Mapping[str, torch.Size], dtype: torch.dtype) -> None:
        super().__init__()
        try:
            config, weights = json.loads((folder / ADAPTER_CONFIG).read_bytes()), load_file(folder / ADAPTER_WEIGHTS)
            scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"{folder} is not a LoRA adapter in peft's format: {error!r}") from None
        layers = {name: match[1] for name in weights if (match := _WEIGHT_NAME.fullmatch(name))}
        unusual = [name for name in VARIANTS if config.get(name)] + sorted(weights.keys() - layers.keys())
        require(not unusual, f"only plain LoRA on linear layers is served, and {folder} has {unusual[:1]}: merge it")
        self._layers = sorted(set(layers.values()))
        self.parts = nn.ModuleList()
        for layer in self._layers:
            down, up = (weights.get(f"base_model.model.{layer}.lora_{half}.weight") for half in "AB")
            # GPT-2 stores its layers transposed.
            sides = sorted(shapes.get(f"{layer}.weight", ()))
            if down is None or up is None or sorted([down.shape[1], len(up)]) != sides or len(down) != up.shape[1]:
                raise InputError(f"{folder} is not an adapter of the running model: {layer} does not fit")
            self.parts.append(LowRank(down.to(dtype, copy=True), (scale * up.float()).to(dtype)))
        self._hooks: list[RemovableHandle] = []

    def attach(self, model: nn.Module) -> None:
        for layer, part in zip(self._layers, self.parts, strict=True):
            assert isinstance(part, LowRank)
            self._hooks.append(model.get_submodule(layer).register_forward_hook(part.add_to))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
