"""Checks every replica after an update, at a cost to the trainer that does not grow with the fleet.

The trainer scores a few replicas' samples, and one of those becomes the reference. Each other replica must score the
reference alike, which proves its weights, and its own sample as it sampled it, which proves its cache. Only the
trainer fails a replica: any doubt goes to it.
"""

import asyncio
import contextlib

import numpy as np

from rollout.client.replica import Replica, answer_within
from rollout.client.weights.calibration import CalibratedCheck, Calibration
from rollout.client.weights.verify import (
    FLOAT32_TOLERANCE,
    PROBE_ATTEMPTS,
    PROBE_TOKENS,
    SHORT_PROBE_TOKENS,
    Check,
    Probe,
    ReferenceScores,
    Sample,
    gap_to_scores,
    mean_gap,
)
from rollout.errors import EngineError, RolloutError, WeightUpdateError

TRAINER_CHECKS = 2


class CheckFailed(Exception):
    """The caller's `check` raised this error's cause, which is no engine's fault."""


class FleetCheck:
    """One round of an update. A replica that takes over `patience` seconds to compare itself goes to the trainer.

    Attributes:
        sampled: The replicas that have done their part. Any further wait of theirs is ours.
    """

    def __init__(self, probe: Probe, patience: float, calibration: Calibration | None = None) -> None:
        self._reference: ReferenceScores | None = None
        self.sampled: set[Replica] = set()
        self._probe = probe
        self._patience = patience
        # A trainer's model is not made for several callers at once.
        self._trainer = asyncio.Lock()
        self._trainer_error: Exception | None = None
        # Engines that are alike draw the same sample from one seed.
        self._expected: dict[tuple[int, ...], np.ndarray] = {}
        self._passed = 0
        # How far the probe's temperature moves the reference's logprobs.
        self._temperature_effect = 0.0
        self._calibration = calibration
        self._calibrated = calibration and CalibratedCheck(calibration, probe.prompt, self._raw_scores, probe.timeout)

    async def measure(self, replica: Replica) -> float:
        """The replica's mean logprob difference. Raises if that is over the tolerance, or the calibrated one."""
        is_exact = self._probe.tolerance_of(replica) <= FLOAT32_TOLERANCE
        calibrated = self._calibrated if replica.can_score and not is_exact else None
        gap = None
        if self._calibration and self._calibration.is_settled and (is_exact or calibrated):
            # A few tokens may be over the tolerance by chance, so only the full sample fails a replica.
            with contextlib.suppress(WeightUpdateError):
                gap = await self._measure_sample(replica, SHORT_PROBE_TOKENS)
        if gap is None:
            gap = await self._measure_sample(replica, PROBE_TOKENS)
        if calibrated:
            await calibrated.require_agreement(replica)
        return gap

    def finish(self) -> ReferenceScores | None:
        """Ends a round that some replica has passed. Returns what those that recover must agree with."""
        if self._calibrated:
            self._calibrated.finish()
        return (self._calibrated and self._calibrated.reference) or self._reference

    async def _measure_sample(self, replica: Replica, tokens: int) -> float:
        sample = await self._probe.sample(replica, self._probe.temperature, tokens)
        self.sampled.add(replica)
        async with self._trainer:
            reference = self._reference if self._passed >= TRAINER_CHECKS and replica.can_score else None
            if reference is None or tuple(sample.token_ids) in self._expected:
                return await self._compare_with_trainer(replica, sample)
        with contextlib.suppress(RolloutError):
            async with answer_within(self._patience):
                if (gap := await self._compare_with_reference(replica, sample, reference)) is not None:
                    return gap
        async with self._trainer:
            return await self._compare_with_trainer(replica, sample)

    async def _compare_with_trainer(self, replica: Replica, sample: Sample) -> float:
        expected = await self._trainer_logprobs(sample)
        gap = mean_gap(expected, sample.logprobs)
        self._probe.require_within_tolerance(replica, gap)
        self._passed += 1
        if not self._reference and replica.can_score:
            raw = expected if self._probe.temperature == 1 else await self._raw_logprobs(replica, sample)
            if raw is not None:
                self._reference = ReferenceScores(sample.token_ids, raw, self._probe.tolerance_of(replica))
                self._temperature_effect = mean_gap(expected, raw)
        return gap

    async def _compare_with_reference(
        self, replica: Replica, sample: Sample, reference: ReferenceScores
    ) -> float | None:
        """The replica's largest difference, or None if that leaves a doubt."""
        probe, tolerance = self._probe, self._probe.tolerance_of(replica)
        # Scores are at temperature 1. This comes before any, since scoring may refresh a stale cache.
        untempered = sample if probe.temperature == 1 else await probe.sample(replica, 1.0, len(sample.logprobs))
        gaps = [
            await gap_to_scores(replica, known.token_ids, known.logprobs, probe.timeout)
            for known in (reference, untempered)
        ]
        if self._temperature_effect > tolerance:
            effect = await gap_to_scores(replica, sample.token_ids, sample.logprobs, probe.timeout)
            if not effect > max(tolerance, self._temperature_effect / 4):
                return None
        return max(gaps) if all(gap <= tolerance for gap in gaps) else None

    async def _trainer_logprobs(self, sample: Sample) -> np.ndarray:
        key = tuple(sample.token_ids)
        if key not in self._expected or self._trainer_error:
            self._expected[key] = (await self._ask_trainer(list(key), self._probe.check))[-len(sample.logprobs) :]
        return self._expected[key]

    async def _raw_scores(self, token_ids: list[int]) -> np.ndarray:
        assert self._calibration
        async with self._trainer:
            return await self._ask_trainer(token_ids, self._calibration.raw_check)

    async def _ask_trainer(self, token_ids: list[int], check: Check) -> np.ndarray:
        if not self._trainer_error:
            try:
                return await self._probe.trainer_logprobs(token_ids, check)
            except Exception as error:
                self._trainer_error = error
        raise CheckFailed(f"the check raised {self._trainer_error!r}") from self._trainer_error

    async def _raw_logprobs(self, replica: Replica, sample: Sample) -> np.ndarray | None:
        """The sample's logprobs at temperature 1, from the replica that has just passed with it."""
        with contextlib.suppress(RolloutError):
            async with answer_within(self._probe.timeout):
                for _ in range(PROBE_ATTEMPTS):
                    with contextlib.suppress(EngineError):
                        scores = await replica.score(sample.token_ids, 0, self._probe.timeout)
                        return scores.logprobs[-len(sample.logprobs) :]
        return None
