"""Trajectories as tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.errors import require
from rollout.records import Group, Row, Trajectory
from rollout.token_arrays import TOKEN_ARRAYS, arrays_of, as_keywords


@dataclass(frozen=True, eq=False)
class Batch:
    """One row for each training row, padded on the right and unshifted.

    Position t of every per-token tensor is about token t. Where `loss_mask` is false, `logprobs` holds 0 and
    `versions` -1: these are padding, not values.
    """

    # [rows, tokens]
    token_ids: Tensor
    attention_mask: Tensor
    loss_mask: Tensor
    logprobs: Tensor
    versions: Tensor
    # Each turn's own reward, at its last token.
    turn_rewards: Tensor
    # [rows]. The rows of an episode share its total reward and its index.
    rewards: Tensor
    # Without the rewards of turns that came before the row's first.
    rewards_to_go: Tensor
    temperatures: Tensor
    group_index: Tensor
    episode_index: Tensor
    # [rows, tokens], if the episodes had a teacher.
    teacher_logprobs: Tensor | None = None
    # [rows, tokens]: the rows' further per-token arrays, by name.
    arrays: Mapping[str, Tensor] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.token_ids)

    def to(self, device: torch.device | str) -> "Batch":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved, arrays={name: tensor.to(device) for name, tensor in self.arrays.items()})


def _reward_to_go(episode: Trajectory, row: Row) -> float:
    turns = (turn for other in episode.rows for turn in zip(other.turn_numbers, other.turn_rewards, strict=True))
    return float(
        (episode.reward or 0) - sum(reward for number, reward in turns if reward and number < row.turn_numbers[0])
    )


def trainable_episodes(groups: Iterable[Group]) -> list[Trajectory]:
    episodes = [episode for group in groups for episode in group if episode.status == "ok" and episode.rows]
    require(episodes, "there is nothing to train on: every episode failed or sampled nothing")
    return episodes


def collate(groups: Iterable[Group], *, pad_id: int = 0) -> Batch:
    """The rows of every episode that did not fail. Masks come from who produced a token, not from its id."""
    episodes = trainable_episodes(groups)
    owners = [index for index, episode in enumerate(episodes) for _ in episode.rows]
    rows = [row for episode in episodes for row in episode.rows]
    row_arrays = [arrays_of(row) for row in rows]
    names = [name for name in TOKEN_ARRAYS if any(name in arrays for arrays in row_arrays)]
    for name in names:
        require(all(name in arrays for arrays in row_arrays), f"only some of the episodes have {name}")
    unrewarded = sum(episode.reward is None for episode in episodes)
    # With a teacher alone, every reward is the same 0, which gives no advantage.
    require(
        not unrewarded or ("teacher_logprobs" in names and unrewarded == len(episodes)),
        "an episode has no reward: the agent must return one",
    )
    group_ids = {name: index for index, name in enumerate(dict.fromkeys(e.group_id for e in episodes))}

    lengths = np.array([len(row.token_ids) for row in rows])
    attention_mask = np.arange(lengths.max()) < lengths[:, None]

    def padded(values: list[np.ndarray], padding: int, dtype: type[np.generic]) -> Tensor:
        array = np.full(attention_mask.shape, padding, dtype)
        array[attention_mask] = np.concatenate(values)
        return torch.from_numpy(array)

    versions = padded([row.versions for row in rows], -1, np.int32)
    loss_mask = versions >= 0
    turn_rewards = torch.zeros(attention_mask.shape)
    for index, row in enumerate(rows):
        for end, reward in zip(row.turn_ends, row.turn_rewards, strict=True):
            if reward:
                turn_rewards[index, end - 1] = reward
    optional = {
        name: padded([arrays[name] for arrays in row_arrays], 0, TOKEN_ARRAYS[name].dtype).masked_fill_(~loss_mask, 0)
        for name in names
    }
    return Batch(
        token_ids=padded([row.token_ids for row in rows], pad_id, np.int64),
        attention_mask=torch.from_numpy(attention_mask),
        loss_mask=loss_mask,
        logprobs=padded([row.logprobs for row in rows], 0, np.float32).masked_fill_(~loss_mask, 0),
        versions=versions,
        turn_rewards=turn_rewards,
        rewards=torch.tensor([episodes[owner].reward or 0 for owner in owners], dtype=torch.float32),
        rewards_to_go=torch.tensor([_reward_to_go(episode, row) for episode in episodes for row in episode.rows]),
        temperatures=torch.tensor([row.temperature for row in rows], dtype=torch.float32),
        group_index=torch.tensor([group_ids[episodes[owner].group_id] for owner in owners]),
        episode_index=torch.tensor(owners),
        **as_keywords(optional),
    )
