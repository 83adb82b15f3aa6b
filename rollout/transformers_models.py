"""Helpers for transformers models that the launcher and the trainer share.

The client never calls them, and they import torch only when called.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from rollout.errors import InputError, require


def read_causal_model(model: str | Path, **options: Any) -> Any:
    """Loads a model in eval mode: with dropout, logprobs would differ from one pass to the next."""
    from transformers import AutoModelForCausalLM

    loaded, report = AutoModelForCausalLM.from_pretrained(model, output_loading_info=True, **options)
    # transformers would fill them with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{model} lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return loaded.eval()


def skeleton_of(model: str) -> Any:
    """A model's modules on the meta device, without its weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))


def attention_kernels() -> AbstractContextManager[None]:
    """Restricts SDPA to kernels that suit changing shapes. cuDNN's plans anew for every shape."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def has_plain_attention(model: Any) -> bool:
    """Whether tokens meet only in attention layers that can be replaced."""
    layer_types = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return model.is_backend_compatible() and layer_types <= {"full_attention", "sliding_attention"}


def register_attention(name: str, function: Callable[..., Any]) -> None:
    """Registers an attention function, which gets its layer's sliding window, or None, in place of a mask.

    Only the masks tell which layers have one: a config may hold a window that its model ignores.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, lambda local_size=None, **_: local_size)


def require_plain_scores(options: Mapping[str, Any]) -> None:
    """Refuses soft-capping and sinks among the `options` that a layer passes to its attention function."""
    require(
        options.get("softcap") is None and options.get("s_aux") is None,
        "the model has capped attention or attention sinks, which this attention lacks: use vLLM",
    )


def steady_rope_length(config: Any) -> int | None:
    """The length past which a model changes its rotary frequencies for a whole batch at once, or None."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return int(config.max_position_embeddings) if rope.get("rope_type") == "dynamic" else None


def linear_layer_names(model: Any) -> list[str]:
    """The short names of the linear layers, such as q_proj, without the output head."""
    layers = model.base_model.named_modules()
    return sorted({name.rpartition(".")[2] for name, layer in layers if type(layer).__name__ in ("Linear", "Conv1D")})


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
