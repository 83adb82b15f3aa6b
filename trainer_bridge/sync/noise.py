"""Changes a trainer's weights clearly for a while, so that an engine that ignores an update is found out."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollout.client.weights.verify import HALF_PRECISION_TOLERANCE, probe_prompt
from rollout.errors import WeightUpdateError
from rollout.runs.atomic import writing
from rollout.runs.folder import EXPORT_PREFIX
from trainer_bridge.sync.workers import built_in_workers, trains_adapter
from trainer_bridge.trainer import WeightSource

# Noise as a share of each weight's spread. The first that moves logprobs clearly is used: more would make a trained
# model amplify rounding, until a sound engine fails the check.
NOISE_LEVELS = tuple(0.05 * 2**doublings for doublings in range(8))
# For weights that are constant, such as new norms. With less, bfloat16 would round their noise away.
MIN_SPREAD, MIN_SPREAD_OF_MEAN = 0.01, 0.25
CLEAR_CHANGE = 5 * HALF_PRECISION_TOLERANCE
COMPARED_TOKENS = 32


@contextmanager
def noisy_weights(trainer: WeightSource, parent: Path, vocab_size: int, tolerance: float | None) -> Iterator[None]:
    """Gives the trainer, inside the block, the least noisy weights that a check clearly tells from its own.

    Every floating-point weight changes, so that any single one that an engine misses has an effect.
    """
    token_ids = probe_prompt(vocab_size, None)[:COMPARED_TOKENS].tolist()
    before = torch.as_tensor(trainer.logprobs(token_ids, 1.0))
    with _noise_setter(trainer, parent) as set_noise:
        for level in NOISE_LEVELS:
            set_noise(level)
            after = torch.as_tensor(trainer.logprobs(token_ids, 1.0))
            if (after - before).abs().mean() > max(CLEAR_CHANGE, 3 * (tolerance or 0)):
                yield
                return
    raise WeightUpdateError(
        "the trainer's logprobs stayed within the tolerance when it was given other weights, so updates "
        "cannot be checked: fix its load_weights, or lower the tolerance"
    )


@contextmanager
def _noise_setter(trainer: WeightSource, parent: Path) -> Iterator[Callable[[float], object]]:
    if (workers := built_in_workers(trainer)) and not trains_adapter(trainer):
        try:
            yield lambda level: workers(_set_noise, level)
        finally:
            workers(_remove_noise)
        return
    with writing(parent), tempfile.TemporaryDirectory(prefix=EXPORT_PREFIX, dir=parent) as scratch:
        original, changed = Path(scratch, "original"), Path(scratch, "changed")

        def load_noisy_copy(level: float) -> None:
            _write_noisy_copy(original, changed, level)
            trainer.load_weights(changed)

        trainer.save_weights(original)
        try:
            yield load_noisy_copy
        finally:
            trainer.load_weights(original)


def _write_noisy_copy(source: Path, target: Path, level: float) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    generator = torch.Generator().manual_seed(0)
    for file in sorted(source.glob("*.safetensors")):
        weights = {name: _with_noise(weight, level, generator) for name, weight in load_file(file).items()}
        save_file(weights, target / file.name, {"format": "pt"})


def _with_noise(weight: Tensor, level: float, generator: torch.Generator) -> Tensor:
    if not weight.is_floating_point() or weight.numel() < 2:
        return weight
    noise = torch.randn(weight.shape, generator=generator, device=weight.device)
    spread = max(float(weight.std()), MIN_SPREAD, MIN_SPREAD_OF_MEAN * abs(float(weight.mean())))
    return noise.mul_(level * spread).add_(weight).to(weight.dtype)


def _own_parts(worker: Any) -> Iterator[tuple[Tensor, bool]]:
    """Yields the worker's part of each weight, and whether that is a shard."""
    for weight in dict.fromkeys(worker.policy.model.state_dict(keep_vars=True).values()):
        is_shard = hasattr(weight, "to_local")
        yield weight.detach().to_local() if is_shard else weight.detach(), is_shard


def _set_noise(worker: Any, level: float) -> None:
    if "_without_noise" not in vars(worker):
        worker._without_noise = [part.to("cpu", copy=True) for part, _ in _own_parts(worker)]
    for index, ((part, is_shard), original) in enumerate(zip(_own_parts(worker), worker._without_noise, strict=True)):
        # What every worker has whole must stay alike.
        generator = torch.Generator(part.device).manual_seed(index + is_shard * (worker._rank << 20))
        part.copy_(_with_noise(original.to(part.device), level, generator))


def _remove_noise(worker: Any) -> None:
    for (part, _), original in zip(_own_parts(worker), vars(worker).pop("_without_noise", ()), strict=False):
        part.copy_(original)
