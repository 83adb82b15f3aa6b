"""What the training loop needs from a trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from torch import Tensor

from trainer_bridge.batch import Batch


@dataclass(frozen=True, eq=False)
class StepResult:
    """What `Trainer.step` returns.

    `logprobs` are the trainer's from before the step, shaped like the batch's, at its temperatures.
    """

    logprobs: Tensor
    metrics: Mapping[str, float] = field(default_factory=dict)


class WeightSource(Protocol):
    """The part of a trainer that verified weight updates need."""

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
