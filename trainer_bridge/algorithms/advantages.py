"""Advantage estimators: GAE, GRPO and RLOO, as pure functions of tensors."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

EPSILON = 1e-6


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and value targets for one row.

    All four have an entry for each sampled token. Other tokens are not steps: they are neither valued nor
    discounted over.
    """
    value = values.numpy().astype(np.float64)
    sums = rewards.numpy() - value
    sums[:-1] += gamma * value[1:]
    # Each pass doubles how many later steps a sum covers, so a row of 100,000 takes 17.
    covered, decay = 1, gamma * lam
    while covered < len(sums):
        sums[:-covered] += decay * sums[covered:]
        covered, decay = 2 * covered, decay * decay
    advantages = torch.from_numpy(sums).to(values.dtype)
    return advantages, advantages + values


def whitening(parts: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """The function that gives all of `parts` together mean 0 and standard deviation 1. It holds one at a time."""
    first, count, total, squares = None, 0, 0.0, 0.0
    for part in filter(len, parts):
        # As in `_centre`.
        first = float(part[0]) if first is None else first
        offsets = part.double() - first
        count, total, squares = count + len(part), total + float(offsets.sum()), squares + float(offsets @ offsets)
    mean = total / max(1, count)
    deviation = math.sqrt(abs(squares - total * mean) / max(1, count - 1))
    return lambda values: ((values.double() - (first or 0) - mean) / (deviation + EPSILON)).to(values.dtype)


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
