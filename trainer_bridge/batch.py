"""Trajectories as tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from rollout.errors import require
from rollout.records import Group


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
    # [rows]. The rows of an episode share its reward and its index.
    rewards: Tensor
    temperatures: Tensor
    group_index: Tensor
    episode_index: Tensor

    def __len__(self) -> int:
        return len(self.token_ids)

    def select(self, rows: Sequence[int]) -> "Batch":
        """These rows, without the padding that only other rows needed."""
        index = torch.as_tensor(rows)
        length = int(self.attention_mask[index].sum(1).max())
        tensors = (getattr(self, field.name)[index] for field in fields(self))
        return Batch(*(tensor[:, :length] if tensor.ndim == 2 else tensor for tensor in tensors))

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(*(getattr(self, field.name).to(device) for field in fields(self)))


def collate(groups: Iterable[Group], *, pad_id: int = 0) -> Batch:
    """The rows of every episode that did not fail. Masks come from who produced a token, not from its id."""
    episodes = [episode for group in groups for episode in group if episode.status == "ok" and episode.rows]
    require(episodes, "there is nothing to train on: every episode failed or sampled nothing")
    require(
        all(episode.reward is not None for episode in episodes),
        "an episode has no reward: the agent must return one",
    )
    owners = [index for index, episode in enumerate(episodes) for _ in episode.rows]
    rows = [row for episode in episodes for row in episode.rows]
    group_ids = {name: index for index, name in enumerate(dict.fromkeys(e.group_id for e in episodes))}

    lengths = np.array([len(row.token_ids) for row in rows])
    attention_mask = np.arange(lengths.max()) < lengths[:, None]

    def padded(values: list[np.ndarray], padding: int, dtype: type[np.generic]) -> Tensor:
        array = np.full(attention_mask.shape, padding, dtype)
        array[attention_mask] = np.concatenate(values)
        return torch.from_numpy(array)

    versions = padded([row.versions for row in rows], -1, np.int32)
    loss_mask = versions >= 0
    return Batch(
        token_ids=padded([row.token_ids for row in rows], pad_id, np.int64),
        attention_mask=torch.from_numpy(attention_mask),
        loss_mask=loss_mask,
        logprobs=padded([row.logprobs for row in rows], 0, np.float32).masked_fill_(~loss_mask, 0),
        versions=versions,
        rewards=torch.tensor([episodes[owner].reward for owner in owners], dtype=torch.float32),
        temperatures=torch.tensor([row.temperature for row in rows], dtype=torch.float32),
        group_index=torch.tensor([group_ids[episodes[owner].group_id] for owner in owners]),
        episode_index=torch.tensor(owners),
    )
