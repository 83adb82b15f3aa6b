"""The rows of a batch that go through the model together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer_bridge.batch import Batch
from trainer_bridge.policy import Policy


class MicroBatch:
    """Its results are flat: one entry for each sampled token, in row order."""

    def __init__(self, rows: list[int], selection: Batch, device: torch.device) -> None:
        self.rows = rows
        self._selection = selection
        self._device = device
        row, self._positions = selection.loss_mask.nonzero(as_tuple=True)
        self._batch_rows = torch.tensor(rows)[row]
        self.sampled_tokens = len(row)

    def run(self, policy: Policy) -> Tensor:
        """Logprobs and values, stacked."""
        part = self._selection.to(self._device)
        return torch.stack(policy(part.token_ids, part.loss_mask, part.temperatures))

    def gather(self, per_token: Tensor) -> Tensor:
        return per_token[self._batch_rows, self._positions].to(self._device)

    def scatter(self, results: Tensor, per_token: Tensor) -> None:
        per_token[..., self._batch_rows, self._positions] = results.cpu()


def split_by_tokens(batch: Batch, rows: Sequence[int], budget: int) -> list[list[int]]:
    """Sets of `rows` that each take at most `budget` positions with padding. A longer row goes alone."""
    lengths = batch.attention_mask.sum(1).tolist()
    parts: list[list[int]] = []
    for row in sorted(rows, key=lambda row: -lengths[row]):
        if parts and (len(parts[-1]) + 1) * lengths[parts[-1][0]] <= budget:
            parts[-1].append(row)
        else:
            parts.append([row])
    return parts
