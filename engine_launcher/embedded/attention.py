"""Attention over the engine's KV caches, plugged into transformers' attention interface.

A forward pass is a prefill of one prompt, shaped [1, tokens], or a decode step, shaped [requests, 1].
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollout.transformers_models import require_plain_scores

# For each layer, keys and values of shape [heads, tokens, head size].
PromptCache = dict[int, tuple[Tensor, Tensor]]
CAPACITY_STEP = 128


class AttentionBackend(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor: ...


def cached_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    *,
    attention_backend: AttentionBackend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    require_plain_scores(options)
    return attention_backend.attend(module.layer_idx, query, key, value, scaling, window).transpose(1, 2), None


def _visible(positions: Tensor, length: int, window: int | None) -> Tensor:
    """Which of the first `length` positions a token at each of `positions` attends to."""
    distance = positions[:, None] - torch.arange(length, device=positions.device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


class PrefillAttention:
    """Attention for one chunk of a prompt. `cache` holds the tokens before `positions`, and is extended by these."""

    def __init__(self, cache: PromptCache, positions: Tensor) -> None:
        self._cache = cache
        self._positions = positions

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        keys, values = key[0], value[0]
        if earlier := self._cache.get(layer):
            keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
        self._cache[layer] = keys, values
        mask = _visible(self._positions, keys.shape[1], window)
        return scaled_dot_product_attention(query, keys[None], values[None], mask, scale=scale, enable_gqa=True)


class BatchCache:
    """The KV cache of running requests. They fill the first slots, so a decode step needs no gather."""

    def __init__(self) -> None:
        # For each layer, keys and values of shape [slots, heads, capacity, head size].
        self._layers: dict[int, list[Tensor]] = {}
        self._slots = 0
        self._capacity = 0

    def release(self) -> None:
        self._layers, self._slots, self._capacity = {}, 0, 0

    def reserve(self, slots: int, tokens: int) -> None:
        """Grows the cache to `slots` requests of `tokens` each, or shrinks it if it is far larger than that."""
        needed = -(-tokens // CAPACITY_STEP) * CAPACITY_STEP
        fits = slots <= self._slots and tokens <= self._capacity
        if fits and self._slots * self._capacity <= 4 * slots * needed:
            return
        kept_slots, kept_tokens = min(slots, self._slots), min(needed, self._capacity)
        self._slots, self._capacity = 1 << (slots - 1).bit_length(), needed
        for tensors in self._layers.values():
            for index, old in enumerate(tensors):
                tensors[index] = self._allocate(old[0])
                tensors[index][:kept_slots, :, :kept_tokens] = old[:kept_slots, :, :kept_tokens]

    def fill(self, slot: int, prompt: PromptCache) -> None:
        for layer, sources in prompt.items():
            if layer not in self._layers:
                self._layers[layer] = [self._allocate(source) for source in sources]
            for tensor, source in zip(self._layers[layer], sources, strict=True):
                tensor[slot, :, : source.shape[1]] = source
                # A mask does not hide a NaN that the slot's last request left.
                tensor[slot, :, source.shape[1] :] = 0

    def move(self, source: int, target: int) -> None:
        for tensors in self._layers.values():
            for tensor in tensors:
                tensor[target] = tensor[source]

    def decode_attention(self, positions: Tensor, longest: int) -> AttentionBackend:
        """Attention for one new token in each of the first slots, at `positions`."""
        return _DecodeAttention(self._layers, positions, longest)

    def _allocate(self, like: Tensor) -> Tensor:
        heads, _, head_size = like.shape
        return like.new_zeros(self._slots, heads, self._capacity, head_size)


class _DecodeAttention:
    def __init__(self, layers: dict[int, list[Tensor]], positions: Tensor, longest: int) -> None:
        self._layers = layers
        self._positions = positions
        self._slots = torch.arange(len(positions), device=positions.device)
        self._longest = longest
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        count, query_heads, _, head_size = query.shape
        keys, values = (tensor[:count, :, : self._longest] for tensor in self._layers[layer])
        keys[self._slots, :, self._positions] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        if window not in self._masks:
            self._masks[window] = _visible(self._positions, self._longest, window)[:, None, None]
        # Query heads that share a key head are laid out as its queries, so the cache is never repeated.
        grouped = query.reshape(count, key.shape[1], -1, head_size)
        output = scaled_dot_product_attention(grouped, keys, values, self._masks[window], scale=scale)
        return output.reshape(count, query_heads, 1, -1)
