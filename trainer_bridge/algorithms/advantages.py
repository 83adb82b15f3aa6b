"""Advantage estimators: GAE, GRPO and RLOO, as pure functions of tensors."""

from collections.abc import Callable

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
    token_rewards = torch.zeros_like(values) if turn_rewards is None else turn_rewards
    future_value = rewards.to(values.dtype) - token_rewards.sum(1)
    future_advantage = torch.zeros_like(future_value)
    for position in reversed(mask.any(0).nonzero()[:, 0].tolist()):
        sampled, value = mask[:, position], values[:, position]
        advantage = token_rewards[:, position] + future_value - value + future_advantage
        advantages[:, position] = advantage.where(sampled, 0)
        future_value = (gamma * value).where(sampled, future_value)
        future_advantage = (gamma * lam * advantage).where(sampled, future_advantage)
    return advantages, (advantages + values).where(mask, 0)


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Normalises `advantages` to mean 0 and standard deviation 1 over `mask`. They are 0 outside it."""
    whitened = torch.zeros_like(advantages)
    whitened[mask] = _standardise(advantages[mask])
    return whitened


def grpo(rewards: Tensor, group_index: Tensor, episode_index: Tensor) -> Tensor:
    """For each row, its episode's reward standardised among the episodes of its group."""
    return _within_groups(_standardise, rewards, group_index, episode_index)


def grpo_unnormalized(rewards: Tensor, group_index: Tensor, episode_index: Tensor) -> Tensor:
    """For each row, its episode's reward minus the mean of its group."""
    return _within_groups(_centre, rewards, group_index, episode_index)


def leave_one_out(rewards: Tensor, group_index: Tensor, episode_index: Tensor) -> Tensor:
    """For each row, its episode's reward minus the mean of the group's other episodes."""
    return _within_groups(
        lambda group: _centre(group) * len(group) / max(1, len(group) - 1), rewards, group_index, episode_index
    )


def _within_groups(
    compare: Callable[[Tensor], Tensor], rewards: Tensor, group_index: Tensor, episode_index: Tensor
) -> Tensor:
    """Applies `compare` to each group's episode rewards. An episode counts once, however many rows it has."""
    advantages = torch.zeros_like(rewards)
    for group in group_index.unique():
        rows = group_index == group
        episodes, episode_of_row = episode_index[rows].unique(return_inverse=True)
        episode_rewards = rewards.new_zeros(len(episodes)).scatter(0, episode_of_row, rewards[rows])
        advantages[rows] = compare(episode_rewards)[episode_of_row]
    return advantages


def _centre(values: Tensor) -> Tensor:
    # Taken from the first value, so that equal ones give exactly 0, and no rounding error to be scaled up.
    offsets = values.double() - values[0]
    return (offsets - offsets.mean()).to(values.dtype)


def _standardise(values: Tensor) -> Tensor:
    centred = _centre(values.double())
    return (centred / (centred.std(correction=min(1, len(values) - 1)) + EPSILON)).to(values.dtype)
