"""Runs the linear-attention layers of hybrid models, such as Qwen3.5, on each request's own state.

The layer does its own arithmetic. For one call, it is lent a transformers cache with the states of that pass's rows.
"""

from typing import Any

from torch import nn
from transformers.cache_utils import Cache, LinearAttentionLayer

from rollout.transformers_models import PLAIN_LAYER_TYPES, layer_types

# Layers whose whole state is one convolution window and one recurrent matrix.
KNOWN_LAYERS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def attach_states(model: Any) -> bool:
    """Connects a model's recurrent layers to the `attention_backend` of each pass. False if it is no known hybrid."""
    layers = [module for module in model.modules() if type(module).__name__ in KNOWN_LAYERS]
    if not (layers and layer_types(model) - PLAIN_LAYER_TYPES == {"linear_attention"}):
        return False
    for layer in layers:
        layer.register_forward_pre_hook(_lend_state, with_kwargs=True)
        layer.register_forward_hook(_keep_state, with_kwargs=True)
    return True


def _cache_argument(options: dict[str, Any]) -> str:
    # Its name depends on the release of transformers.
    return "cache" if "cache" in options else "cache_params"


def _lend_state(layer: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    index = layer.layer_idx
    # Only the entry at the layer's own index is used.
    cache = Cache(layers=[LinearAttentionLayer()] * (index + 1))
    if state := options["attention_backend"].read_state(index):
        # Both copy, so the layer cannot write to a cached prompt's state.
        cache.update_conv_state(state[0], index)
        cache.update_recurrent_state(state[1], index)
    return inputs, options | {_cache_argument(options): cache}


def _keep_state(layer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any], output: object) -> None:
    entry = options[_cache_argument(options)].layers[layer.layer_idx]
    options["attention_backend"].write_state(layer.layer_idx, (entry.conv_states[0], entry.recurrent_states[0]))
