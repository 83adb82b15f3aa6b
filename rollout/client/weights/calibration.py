"""A tolerance for half precision that fits the model and the engines at hand.

How far rounding moves logprobs differs tenfold between models, so a fixed tolerance must be loose. This measures the
gap while updates are proven, on tokens that engines score in one pass, and then refuses one that is twice as large.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from rollout.client.replica import Replica
from rollout.client.weights.verify import FLOAT32_TOLERANCE, Check, ReferenceScores, gap_to_scores
from rollout.errors import WeightUpdateError
from rollout.records import TokenIds

# Every update scores the first. Only a doubt, or the calibration itself, needs the others.
SEQUENCE_TOKENS = (64, 128, 128)
DOUBT_RATIO = 1.5
ALARM_RATIO = 2.0
# How quickly the calibration follows a gap that training changes.
FOLLOWING_RATE = 0.2


class Calibration:
    """Lasts for a run. `raw_check` is a `Check` at temperature 1.

    Attributes:
        gap: The mean absolute logprob difference that sound weights show.
    """

    def __init__(self, raw_check: Check) -> None:
        self.raw_check = raw_check
        self.gap = FLOAT32_TOLERANCE / ALARM_RATIO
        self.is_settled = False
        self._follows = False
        self._least = self.gap

    def settle(self, *, follows: bool) -> None:
        """Ends the measuring. It `follows` later gaps only if something else would catch stale weights' slow drift."""
        self.is_settled, self._follows, self._least = True, follows, self.gap

    def observe(self, gap: float) -> None:
        """Takes the gap of an update that passed."""
        if not self.is_settled:
            self.gap = max(self.gap, gap)
        elif self._follows:
            self.gap = max(self._least, self.gap + FOLLOWING_RATE * (gap - self.gap))


class CalibratedCheck:
    """One round of an update. The trainer scores each sequence at most once, however many replicas there are."""

    def __init__(
        self,
        calibration: Calibration,
        prompt: TokenIds,
        trainer_scores: Callable[[list[int]], Awaitable[Any]],
        timeout: float,
    ) -> None:
        generator = np.random.default_rng(0)
        self._sequences = [generator.permutation(prompt)[:tokens].tolist() for tokens in SEQUENCE_TOKENS]
        self._calibration = calibration
        self._trainer_scores = trainer_scores
        self._timeout = timeout
        self._expected: dict[int, np.ndarray] = {}
        self._scoring = asyncio.Lock()
        self._gaps: list[float] = []

    @property
    def reference(self) -> ReferenceScores | None:
        """For replicas that recover. It has no second look, so it allows for chance."""
        tolerance = DOUBT_RATIO * ALARM_RATIO * max([self._calibration.gap, *self._gaps])
        return ReferenceScores(self._sequences[0], self._expected[0], tolerance) if self._gaps else None

    async def require_agreement(self, replica: Replica) -> None:
        calibration, gap = self._calibration, await self._gap(replica, 0)
        if not (calibration.is_settled and gap <= DOUBT_RATIO * calibration.gap):
            gaps = [gap, *[await self._gap(replica, index) for index in range(1, len(self._sequences))]]
            gap = float(np.average(gaps, weights=SEQUENCE_TOKENS))
        if not gap <= (ALARM_RATIO * calibration.gap if calibration.is_settled else np.inf):
            raise WeightUpdateError(
                f"its scores differ from the trainer's by {gap:.3g} on average, and by only {calibration.gap:.3g} when "
                "its weights were proven, so they are stale or damaged. To allow such a gap, set probe_tolerance"
            )
        self._gaps.append(gap)

    def finish(self) -> None:
        if self._gaps:
            self._calibration.observe(float(np.median(self._gaps)))

    async def _gap(self, replica: Replica, index: int) -> float:
        token_ids = self._sequences[index]
        async with self._scoring:
            if index not in self._expected:
                self._expected[index] = (await self._trainer_scores(token_ids))[1 - len(token_ids) :]
        return await gap_to_scores(replica, token_ids, self._expected[index], self._timeout)
