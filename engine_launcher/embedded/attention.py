"""Attention over the engine's caches, which also hold the states of recurrent layers.

A forward pass is a prefill of one prompt, shaped [1, tokens], or a decode step, shaped [requests, 1].
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollout.transformers_models import AttentionRule, Window

# A recurrent layer's tensors, each with an entry for every row of the pass.
State = tuple[Tensor, ...]
CAPACITY_STEP = 128


@dataclass
class PromptCache:
    """What each layer keeps of one sequence. Tensors are replaced and never written to, so prompts can share them."""

    # Of shape [heads, tokens, head size].
    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    states: dict[int, State] = field(default_factory=dict)

    def prefix(self, length: int) -> "PromptCache":
        """The cache of the first tokens. With states, which cannot be rewound, those must be all of its tokens."""
        layers = self.keys_and_values.items()
        return PromptCache({layer: (k[:, :length], v[:, :length]) for layer, (k, v) in layers}, dict(self.states))


def _visible(positions: Tensor, length: int, window: Window | None) -> Tensor:
    """Which of the first `length` positions a token at each of `positions` attends to."""
    queries, keys = positions[:, None], torch.arange(length, device=positions.device)
    return keys <= queries if window is None else (keys <= queries) & window.reaches(queries, keys)


class PrefillAttention:
    """Attention for one chunk of a prompt. `cache` holds the tokens before `positions`, and is extended by these."""

    def __init__(self, cache: PromptCache, positions: Tensor) -> None:
        self.positions = positions[None]
        self._cache = cache

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        keys, values = key[0], value[0]
        if earlier := self._cache.keys_and_values.get(rule.layer):
            keys, values = torch.cat([earlier[0], keys], 1), torch.cat([earlier[1], values], 1)
        self._cache.keys_and_values[rule.layer] = keys, values
        return rule.attend(query, keys[None], values[None], _visible(self.positions[0], keys.shape[1], rule.window))

    def read_state(self, layer: int) -> State | None:
        return self._cache.states.get(layer)

    def write_state(self, layer: int, state: State) -> None:
        self._cache.states[layer] = state


class BatchCache:
    """The cache of running requests. They fill the first slots, so a decode step needs no gather."""

    def __init__(self) -> None:
        # For each layer, keys and values of shape [slots, heads, capacity, head size].
        self._layers: dict[int, list[Tensor]] = {}
        # For each recurrent layer, tensors with an entry for each slot.
        self._states: dict[int, list[Tensor]] = {}
        self._slots = 0
        self._capacity = 0

    def release(self) -> None:
        self._layers, self._states, self._slots, self._capacity = {}, {}, 0, 0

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
        for tensors in self._states.values():
            for index, old in enumerate(tensors):
                tensors[index] = self._allocate_state(old)
                tensors[index][:kept_slots] = old[:kept_slots]

    def fill(self, slot: int, prompt: PromptCache) -> None:
        for layer, sources in prompt.keys_and_values.items():
            if layer not in self._layers:
                self._layers[layer] = [self._allocate(source) for source in sources]
            for tensor, source in zip(self._layers[layer], sources, strict=True):
                tensor[slot, :, : source.shape[1]] = source
                # A mask does not hide a NaN that the slot's last request left.
                tensor[slot, :, source.shape[1] :] = 0
        for layer, state in prompt.states.items():
            if layer not in self._states:
                self._states[layer] = [self._allocate_state(source) for source in state]
            for tensor, source in zip(self._states[layer], state, strict=True):
                tensor[slot] = source[0]

    def move(self, source: int, target: int) -> None:
        for tensors in (*self._layers.values(), *self._states.values()):
            for tensor in tensors:
                tensor[target] = tensor[source]

    def decode_attention(self, positions: Tensor, longest: int) -> "DecodeAttention":
        """Attention for one new token in each of the first slots, at `positions`."""
        return DecodeAttention(self._layers, self._states, positions, longest)

    def _allocate(self, like: Tensor) -> Tensor:
        heads, _, head_size = like.shape
        return like.new_zeros(self._slots, heads, self._capacity, head_size)

    def _allocate_state(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._slots, *like.shape[1:])


class DecodeAttention:
    def __init__(
        self, layers: dict[int, list[Tensor]], states: dict[int, list[Tensor]], positions: Tensor, longest: int
    ) -> None:
        self.positions = positions[:, None]
        self._layers = layers
        self._states = states
        self._slots = torch.arange(len(positions), device=positions.device)
        self._longest = longest
        self._masks: dict[Window | None, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        count, query_heads, _, head_size = query.shape
        positions = self.positions[:, 0]
        keys, values = (tensor[:count, :, : self._longest] for tensor in self._layers[rule.layer])
        keys[self._slots, :, positions] = key[:, :, 0]
        values[self._slots, :, positions] = value[:, :, 0]
        if rule.window not in self._masks:
            self._masks[rule.window] = _visible(positions, self._longest, rule.window)[:, None, None]
        # Query heads that share a key head are laid out as its queries, so the cache is never repeated.
        grouped = query.reshape(count, key.shape[1], -1, head_size)
        if rule.sinks is not None:
            rule = rule._replace(sinks=rule.sinks.reshape(key.shape[1], -1, 1))
        return rule.attend(grouped, keys, values, self._masks[rule.window]).reshape(count, query_heads, 1, -1)

    def read_state(self, layer: int) -> State:
        return tuple(tensor[: len(self._slots)] for tensor in self._states[layer])

    def write_state(self, layer: int, state: State) -> None:
        for tensor, source in zip(self.read_state(layer), state, strict=True):
            tensor.copy_(source)
