"""Brings the trainer's weights to the engines, and proves that they arrive."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rollout.blocking import BlockingClient
from rollout.client.core import core_of
from rollout.client.weights.update import WeightUpdate
from rollout.client.weights.verify import HALF_PRECISION_TOLERANCE, probe_prompt
from rollout.errors import WeightUpdateError
from rollout.runs.atomic import writing
from rollout.runs.folder import EXPORT_PREFIX
from trainer_bridge.trainer import WeightSource

# Noise as a share of each weight's spread. The first that moves logprobs clearly is used: more would make a trained
# model amplify rounding, until a sound engine fails the check.
NOISE_LEVELS = tuple(0.05 * 2**doublings for doublings in range(8))
# For weights that are constant.
MIN_SPREAD = 0.01
CLEAR_CHANGE = 5 * HALF_PRECISION_TOLERANCE
COMPARED_TOKENS = 32


class WeightSync:
    """Exports the trainer's weights to a folder, and loads that into the engines with a check.

    The latest export stays for engines that restart: under `parent`, unless the fleet has a faster place.
    """

    def __init__(
        self,
        client: BlockingClient,
        trainer: WeightSource,
        parent: Path,
        temperature: float,
        tolerance: float | None,
    ) -> None:
        self._client = client
        self._trainer = trainer
        self._parent = parent
        self._temperature = temperature
        self._tolerance = tolerance
        self._latest: tempfile.TemporaryDirectory[str] | None = None
        self._size = 0

    def publish(self, version: int) -> WeightUpdate:
        with self._new_export() as export:
            self._trainer.save_weights(export)
            return self._load(export, version)

    def prove(self, version: int) -> WeightUpdate:
        """Sends clearly changed weights and then the real ones, as `version`.

        One training step can move logprobs less than bfloat16 rounding does, so its probe would pass an engine
        that ignored the update.
        """
        core = core_of(self._client)
        # An engine that is down is checked when it comes.
        absent = {replica.state.fault for replica in core.pool.replicas if not replica.is_reachable}
        with self._new_export() as original:
            changed = original.with_name("changed")
            self._trainer.save_weights(original)
            try:
                load_noisy_weights(self._trainer, original, changed, core.model.vocab_size, self._tolerance)
                proof = self._load(changed, version)
            finally:
                self._trainer.load_weights(original)
                restored = self._load(original, version)
                shutil.rmtree(changed, ignore_errors=True)
            if faults := [fault for fault in proof.left_out if fault not in absent]:
                raise WeightUpdateError(" ".join(faults))
            return restored

    def close(self) -> None:
        if self._latest:
            self._latest.cleanup()

    @contextmanager
    def _new_export(self) -> Iterator[Path]:
        # The first export tells how much room one needs.
        parent = (self._size and core_of(self._client).options.fleet.room_for_weights(self._size)) or self._parent
        with writing(parent):
            scratch = tempfile.TemporaryDirectory(prefix=EXPORT_PREFIX, dir=parent)
            try:
                yield (export := Path(scratch.name, "weights"))
                self._size = sum(file.stat().st_size for file in export.iterdir())
            except BaseException:
                scratch.cleanup()
                raise
        self.close()
        self._latest = scratch

    def _load(self, folder: Path, version: int) -> WeightUpdate:
        return self._client.load_weights(
            folder,
            version,
            check=lambda token_ids: self._trainer.logprobs(token_ids, self._temperature),
            temperature=self._temperature,
            tolerance=self._tolerance,
        )


def load_noisy_weights(
    trainer: WeightSource, original: Path, changed: Path, vocab_size: int, tolerance: float | None
) -> None:
    """Leaves in the trainer, and in `changed`, the least noisy weights that a check clearly tells from `original`."""
    token_ids = probe_prompt(vocab_size, None)[:COMPARED_TOKENS].tolist()
    before = torch.as_tensor(trainer.logprobs(token_ids, 1.0))
    for level in NOISE_LEVELS:
        write_noisy_copy(original, changed, level)
        trainer.load_weights(changed)
        after = torch.as_tensor(trainer.logprobs(token_ids, 1.0))
        if (after - before).abs().mean() > max(CLEAR_CHANGE, 3 * (tolerance or 0)):
            return
    raise WeightUpdateError(
        "the trainer's logprobs stayed within the tolerance when it was given other weights, so updates "
        "cannot be checked: fix its load_weights, or lower the tolerance"
    )


def write_noisy_copy(source: Path, target: Path, level: float) -> None:
    """Changes every floating-point weight, so that any single one that an engine misses has an effect."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    generator = torch.Generator().manual_seed(0)
    for file in sorted(source.glob("*.safetensors")):
        weights = load_file(file)
        for name, weight in weights.items():
            if weight.is_floating_point() and weight.numel() > 1:
                noise = torch.randn(weight.shape, generator=generator)
                weights[name] = noise.mul_(level * max(float(weight.std()), MIN_SPREAD)).add_(weight).to(weight.dtype)
        save_file(weights, target / file.name, {"format": "pt"})
