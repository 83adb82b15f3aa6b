"""Per-token losses. The caller sums them, and divides by the tokens of the whole minibatch."""

import torch
from torch import Tensor


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Never negative, and its mean over the policy's own samples is KL(policy || reference)."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
