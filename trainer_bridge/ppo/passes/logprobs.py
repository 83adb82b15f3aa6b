"""Token logprobs from hidden states, a slice of the vocabulary at a time, forward and backward.

Slicing the vocabulary, not the positions, lets each slice write its part of the weight's gradient once.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# Logits in one slice: 32 MB in float32 on a CPU. A GPU has the room, and pays for each launch.
CPU_SLICE_LOGITS = 2**23
GPU_SLICE_LOGITS = 2**26


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    temperatures: Tensor,
    *,
    bias: Tensor | None = None,
    softcap: float | None = None,
    slice_logits: int | None = None,
) -> Tensor:
    """`log_softmax(linear(hidden, weight, bias) / temperatures)` at `token_ids`, in float32.

    `hidden` is [positions, size], and sets the precision of the products. With `softcap`, logits pass through
    `softcap * tanh(logits / softcap)` before the temperature.
    """
    slice_logits = slice_logits or (CPU_SLICE_LOGITS if hidden.device.type == "cpu" else GPU_SLICE_LOGITS)
    # A multiple of 64 keeps matrix products on their fast paths.
    slice_size = max(1, slice_logits // max(1, len(hidden)))
    slice_size -= slice_size % 64 if slice_size > 64 else 0
    with torch.autocast(hidden.device.type, enabled=False):
        logprobs: Tensor = _ChunkedLogprobs.apply(hidden, weight, bias, token_ids, temperatures, softcap, slice_size)
    return logprobs


def _slices(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None, slice_size: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each slice of the vocabulary, with its float32 logits before the temperature."""
    for start in range(0, len(weight), slice_size):
        part = slice(start, start + slice_size)
        part_bias = None if bias is None else bias[part].to(hidden.dtype)
        logits = torch.nn.functional.linear(hidden, weight[part].to(hidden.dtype), part_bias).float()
        yield part, logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def _targets(token_ids: Tensor, part: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's column in this slice, and whether its token is there at all."""
    columns = (token_ids - part.start)[:, None]
    inside = (columns >= 0) & (columns < logits.shape[1])
    return columns.where(inside, 0), inside


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token_ids: Tensor,
        temperatures: Tensor,
        softcap: float | None,
        slice_size: int,
    ) -> Tensor:
        chosen = hidden.new_full((len(hidden), 1), torch.nan, dtype=torch.float32)
        # In float64, because rounding would add up over many slices.
        normaliser = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float64)
        for part, logits in _slices(hidden, weight, bias, softcap, slice_size):
            logits /= temperatures[:, None]
            columns, inside = _targets(token_ids, part, logits)
            torch.where(inside, logits.gather(1, columns), chosen, out=chosen)
            torch.logaddexp(normaliser, logits.logsumexp(1).double(), out=normaliser)
        ctx.save_for_backward(hidden, weight, bias, token_ids, temperatures, normaliser.float())
        ctx.softcap, ctx.slice_size = softcap, slice_size
        return (chosen[:, 0] - normaliser).float()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, token_ids, temperatures, normaliser = ctx.saved_tensors
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for part, logits in _slices(hidden, weight, bias, ctx.softcap, ctx.slice_size):
            slope = 1 - (logits / ctx.softcap).square_() if ctx.softcap else None
            # The gradient of a logit is (is the token - probability) * upstream / temperature.
            grad = logits.div_(temperatures[:, None]).sub_(normaliser[:, None]).exp_().neg_()
            columns, inside = _targets(token_ids, part, grad)
            grad.scatter_add_(1, columns, inside.float()).mul_((upstream / temperatures)[:, None])
            if slope is not None:
                grad *= slope
            if bias_grad is not None:
                bias_grad[part] = grad.sum(0)
            grad = grad.to(hidden.dtype)
            hidden_grad += grad @ weight[part].to(hidden.dtype)
            if weight_grad is not None and weight.dtype == hidden.dtype:
                # Without a temporary, since this is a sharded worker's peak.
                torch.mm(grad.T, hidden, out=weight_grad[part])
            elif weight_grad is not None:
                weight_grad[part] = grad.T @ hidden
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None, None, None
