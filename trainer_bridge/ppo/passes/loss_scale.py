"""Dynamic loss scaling, which keeps gradients within the narrow range of float16."""

from collections.abc import Mapping
from typing import Any

# The loss is a mean, so the first scale grows with the tokens. A fixed one would let a large batch's gradients vanish.
FIRST_SCALE_PER_TOKEN = 256
# Zero gradients never overflow, so the growth needs a bound.
MAX_SCALE = 2**40
# A doubling that overflows costs one more pass over a minibatch, so this bounds that cost at 2%.
GROWTH_INTERVAL = 50


class LossScale:
    """The largest power of two that has lately given finite gradients."""

    def __init__(self) -> None:
        self._scale: int | None = None
        self._steady_steps = 0

    def candidates(self, tokens: int) -> list[int]:
        """The scales to try in turn on a minibatch with so many sampled tokens: each half the last, down to 1."""
        first = self._scale or FIRST_SCALE_PER_TOKEN * max(1, tokens)
        return [2**power for power in reversed(range(first.bit_length()))]

    def accept(self, scale: int) -> None:
        """Notes that `scale` gave finite gradients. A minibatch that no scale suits must not change it."""
        self._steady_steps = self._steady_steps + 1 if scale == self._scale else 1
        self._scale = scale
        if self._steady_steps >= GROWTH_INTERVAL:
            self._scale, self._steady_steps = min(2 * scale, MAX_SCALE), 0

    def state(self) -> dict[str, Any]:
        return {"scale": self._scale, "steady_steps": self._steady_steps}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._scale, self._steady_steps = state.get("scale"), state.get("steady_steps", 0)
