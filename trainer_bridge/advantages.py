"""How much better each sampled token was than expected. Pure functions of tensors."""

import torch
from torch import Tensor

EPSILON = 1e-6


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float, turn_rewards: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and value targets, both shaped like `values` and 0 outside `mask`.

    Of a row's reward, `turn_rewards` arrive at their tokens, and the rest with its last sampled token. Tokens
    outside `mask` are not steps: they are neither valued nor discounted over.
    """
    advantages = torch.zeros_like(values)
    # After the last token, the reward stands where the discounted value of the next state would.
    on_the_way = torch.zeros_like(values) if turn_rewards is None else turn_rewards
    future_value = rewards.to(values.dtype) - on_the_way.sum(1)
    future_advantage = torch.zeros_like(future_value)
    for position in reversed(mask.any(0).nonzero()[:, 0].tolist()):
        sampled, value = mask[:, position], values[:, position]
        advantage = on_the_way[:, position] + future_value - value + future_advantage
        advantages[:, position] = advantage.where(sampled, 0)
        future_value = (gamma * value).where(sampled, future_value)
        future_advantage = (gamma * lam * advantage).where(sampled, future_advantage)
    return advantages, (advantages + values).where(mask, 0)


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and standard deviation 1 over `mask`, and 0 outside it."""
    whitened = torch.zeros_like(advantages)
    whitened[mask] = _standardise(advantages[mask])
    return whitened


def grpo(rewards: Tensor, group_index: Tensor, episode_index: Tensor) -> Tensor:
    """For each row, its episode's reward standardised among the episodes of its group."""
    advantages = torch.zeros_like(rewards)
    for group in group_index.unique():
        rows = group_index == group
        episodes, episode_of_row = episode_index[rows].unique(return_inverse=True)
        episode_rewards = rewards.new_zeros(len(episodes)).scatter(0, episode_of_row, rewards[rows])
        advantages[rows] = _standardise(episode_rewards)[episode_of_row]
    return advantages


def _standardise(values: Tensor) -> Tensor:
    # Equal values are found by comparing them: their computed deviation is rounding error, not always 0.
    if (values == values[0]).all():
        return torch.zeros_like(values)
    wide = values.double()
    return ((wide - wide.mean()) / (wide.std() + EPSILON)).to(values.dtype)
