"""A model's structure, read without its weights."""

from typing import Any


def skeleton_of(model: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))


def linear_layer_names(model: str) -> list[str]:
    """The last part of each one's name, without the output head's."""
    from torch.nn import Linear
    from transformers import Conv1D

    layers = skeleton_of(model).base_model.named_modules()
    return sorted({name.rpartition(".")[2] for name, layer in layers if isinstance(layer, Linear | Conv1D)})
