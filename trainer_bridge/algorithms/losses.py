"""Per-token losses. The caller sums them, with weights that are worked out for the whole minibatch."""

import math

import torch
from torch import Tensor


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def importance_weights(old_logprobs: Tensor, engine_logprobs: Tensor, correction: str, limit: float) -> Tensor:
    """Each token's importance weight: the trainer's probability over that of the engine that sampled it.

    "truncate" caps that at `limit`, and "mask" gives 0 to tokens beyond `limit` in either direction.
    """
    log_ratio = old_logprobs - engine_logprobs
    if correction == "none":
        return torch.ones_like(log_ratio)
    weights = log_ratio.clamp(max=math.log(limit)).exp()
    return weights.where(log_ratio.abs() <= math.log(limit), 0) if correction == "mask" else weights


def row_weights(sampled_tokens: Tensor, episode_index: Tensor, average: str) -> Tensor:
    """The loss weight of each row's tokens: equal for all tokens, or such that all episodes weigh the same."""
    if average == "token":
        return torch.ones(len(sampled_tokens)) / sampled_tokens.sum()
    episodes, episode_of_row = episode_index.unique(return_inverse=True)
    episode_tokens = sampled_tokens.new_zeros(len(episodes)).scatter_add(0, episode_of_row, sampled_tokens)
    return 1 / (len(episodes) * episode_tokens[episode_of_row])


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimator: never negative, and its mean over the policy's own samples is KL(policy || reference)."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.expm1() - log_ratio
