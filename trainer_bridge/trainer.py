"""What the training loop needs from a trainer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rollout.errors import require
from trainer_bridge.batch import Batch, Ragged


@dataclass(frozen=True, eq=False)
class StepResult:
    """What `Trainer.step` returns.

    `logprobs` are the trainer's from before the step, shaped like the batch's, at its temperatures.
    """

    logprobs: Tensor
    metrics: Mapping[str, float] = field(default_factory=dict)


class _RaggedResult(StepResult):
    """A result that holds the logprobs of the sampled tokens, and pads them only when `logprobs` is first read."""

    _sampled: list[np.ndarray]
    _masks: list[np.ndarray]
    _shape: tuple[int, ...]

    @cached_property
    def logprobs(self) -> Tensor:
        padded = torch.zeros(self._shape)
        for index, line in enumerate(padded):
            self._fill(line, index)
        return padded

    def _fill(self, line: Tensor, index: int) -> Tensor:
        mask = self._masks[index]
        line.numpy()[: len(mask)][mask] = self._sampled[index]
        return line


def ragged_result(rows: Ragged, logprobs: Tensor, metrics: Mapping[str, float]) -> StepResult:
    """A step's result, from the flat `logprobs` of its sampled tokens."""
    result = object.__new__(_RaggedResult)
    sampled = [logprobs.numpy()[rows.span(index)] for index in range(len(rows.masks))]
    vars(result).update(metrics=metrics, _sampled=sampled, _masks=rows.masks, _shape=rows.shape)
    return result


def logprob_rows(result: StepResult, rows: Ragged) -> Iterator[Tensor]:
    """Yields each row of `result.logprobs`, on the CPU and at least as long as its mask in `rows`."""
    ragged = result if isinstance(result, _RaggedResult) and "logprobs" not in vars(result) else None
    shape = ragged._shape if ragged else tuple(result.logprobs.shape)
    require(
        shape == rows.shape,
        f"StepResult.logprobs has shape {shape}: it must be unshifted, with the batch's shape {rows.shape}",
    )
    if ragged:
        # A trainer that wraps ours may have given it other masks.
        lengths = (max(len(theirs), len(ours)) for theirs, ours in zip(ragged._masks, rows.masks, strict=True))
        return (ragged._fill(torch.zeros(length), index) for index, length in enumerate(lengths))
    return (line.float() for line in result.logprobs.detach().cpu())


class WeightSource(Protocol):
    """The part of a trainer that verified weight updates need.

    With `named_weights()` as well, updates need no files. It yields the name and the whole tensor of each weight that
    `save_weights` would write, and is called from another thread.
    """

    def logprobs(self, token_ids: Sequence[int], temperature: float) -> Sequence[float]:
        """The logprob of each token after the first, under the current weights. Called from another thread."""
        ...

    def save_weights(self, folder: Path) -> None:
        """Writes the current weights to a new Hugging Face folder, or peft's for an adapter, as safetensors."""
        ...

    def load_weights(self, folder: Path) -> None:
        """Loads the weights in such a folder. The loop uses it once, to prove that updates reach the engines."""
        ...


class Trainer(WeightSource, Protocol):
    """The interface between the training loop and a trainer.

    It may also have `fixed_settings`, a dict of the settings that must stay the same for a run to resume.
    """

    def step(self, batch: Batch) -> StepResult:
        """Learns from one batch."""
        ...

    def save_checkpoint(self, folder: Path) -> None:
        """Writes the weights to a new folder, with all else that later steps depend on."""
        ...

    def load_checkpoint(self, folder: Path) -> None:
        """Resumes from a folder that `save_checkpoint` wrote."""
        ...
