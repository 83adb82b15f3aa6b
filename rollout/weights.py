"""Weight updates, checked by their effect: an engine has the new weights when its logprobs say so."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.engine import Engine
from rollout.errors import EngineError, InputError, RolloutError, WeightUpdateError
from rollout.generation import Generation
from rollout.records import Completion, TokenIds
from rollout.sampling import Sampling

Check = Callable[[list[int]], Any | Awaitable[Any]]

# Longer than the 128-token blocks in which vLLM's CPU build caches prefixes.
PROBE_PROMPT_TOKENS = 136
PROBE_TOKENS = 16
PROBE_TRIES = 3
DRAIN_GRACE = 2.0
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.15


@dataclass(frozen=True)
class WeightUpdate:
    """`probe_gap` is the largest mean absolute logprob difference on any engine, or None without a check."""

    version: int
    probe_gap: float | None

    @property
    def verified(self) -> bool:
        return self.probe_gap is not None


def tolerance_for(dtype: str | None) -> float:
    """The mean absolute logprob difference that rounding can explain."""
    return FLOAT32_TOLERANCE if dtype == "float32" else HALF_PRECISION_TOLERANCE


def probe_prompt(width: int, context_length: int | None) -> TokenIds:
    """Unrelated ordinary tokens. Unlike prose, they leave the next token open, so its logprob is telling."""
    length = min(PROBE_PROMPT_TOKENS, max(1, (context_length or 2**31) - PROBE_TOKENS))
    # Special tokens lie at the ends of a vocabulary.
    return np.random.default_rng(0).integers(width // 16, width // 4 + 1, length, dtype=np.int32)


@dataclass(frozen=True)
class Probe:
    """Samples from an engine, and compares its logprobs with those that `check` gives the same tokens."""

    prompt: TokenIds
    check: Check
    temperature: float
    tolerance: float | None
    seed: int | None
    timeout: float

    async def fill_cache(self, engine: Engine) -> None:
        """Caches the prompt under the old weights, so that a cache that survives the update shows."""
        # Weights too broken to sample from are a reason to update, not an obstacle.
        with contextlib.suppress(EngineError):
            await self._sample(engine, 1)

    async def measure(self, engine: Engine, checking: asyncio.Lock) -> float:
        completion = await self._sample(engine, PROBE_TOKENS)
        # A trainer's model is not made for several callers at once.
        async with checking:
            expected = await self._expected([*self.prompt.tolist(), *completion.token_ids.tolist()])
        gap = float(np.abs(expected[-len(completion.logprobs) :] - completion.logprobs).mean())
        tolerance = tolerance_for(engine.endpoint.dtype) if self.tolerance is None else self.tolerance
        if not gap <= tolerance:
            raise WeightUpdateError(
                f"its logprobs differ from the trainer's by {gap:.3g} on average, over the tolerance of "
                f"{tolerance:g}. {self._likely_causes()}"
            )
        return gap

    async def _sample(self, engine: Engine, tokens: int) -> Completion:
        sampling = Sampling(max_tokens=tokens, temperature=self.temperature, ignore_eos=True)
        fault = EngineError("it aborted the probe")
        for _ in range(PROBE_TRIES):
            generation = Generation(self.prompt, sampling, tokens, self.seed)
            try:
                await engine.run_try(generation, self.timeout)
            except EngineError as error:
                fault = error
            if generation.finish_reason:
                return generation.without_text()
        raise fault

    async def _expected(self, token_ids: list[int]) -> np.ndarray:
        result = await asyncio.to_thread(self.check, token_ids)
        if inspect.isawaitable(result):
            result = await result
        # tolist reads a tensor on any device and in any precision.
        expected = np.asarray(result.tolist() if hasattr(result, "tolist") else result, np.float64)
        if expected.shape not in ((len(token_ids) - 1,), (len(token_ids),)):
            raise InputError(
                f"check returned shape {expected.shape} for {len(token_ids)} token ids: "
                f"return the logprob of each token after the first, {len(token_ids) - 1} in all"
            )
        return expected

    def _likely_causes(self) -> str:
        causes = [
            "it kept old weights (vLLM can keep a tied output head: give it an untied copy, as launch() does)",
            "it kept its prefix cache",
            "the trainer computes in lower precision (raise the tolerance)",
        ]
        if self.temperature != 1:
            causes.insert(0, "its logprobs leave out temperature (use --logprobs-mode processed_logprobs)")
        return f"Likely causes: {'; '.join(causes)}"


async def update_engines(
    engines: Sequence[Engine], paths: Sequence[str], version: int, probe: Probe | None
) -> WeightUpdate:
    """Updates all engines at once, while the caller holds requests. One that fails is left in doubt."""
    checking = asyncio.Lock()

    async def update(engine: Engine, path: str) -> float | None:
        await engine.dialect.pause()
        await engine.drain(DRAIN_GRACE)
        # Only now, when the probe has no queue to wait in. An engine in doubt may be unable to sample.
        if probe and engine.doubt is None:
            await engine.dialect.resume()
            await probe.fill_cache(engine)
            await engine.dialect.pause()
        await engine.dialect.load_weights(path, version)
        await engine.dialect.resume()
        engine.expect_version(version)
        return await probe.measure(engine, checking) if probe else None

    outcomes: list[float | BaseException | None] = [asyncio.CancelledError()] * len(engines)
    try:
        updates = [update(engine, path) for engine, path in zip(engines, paths, strict=True)]
        outcomes = await asyncio.gather(*updates, return_exceptions=True)
    finally:
        for engine, outcome in zip(engines, outcomes, strict=True):
            engine.doubt = None
            if isinstance(outcome, BaseException):
                reason = str(outcome) or type(outcome).__name__
                engine.doubt = f"Engine {engine.endpoint.url} did not take version {version}: {reason}."

    for outcome in outcomes:
        if isinstance(outcome, BaseException) and not isinstance(outcome, RolloutError):
            raise outcome
    if doubts := [engine.doubt for engine in engines if engine.doubt]:
        raise WeightUpdateError(" ".join(doubts))
    return WeightUpdate(version, max((gap for gap in outcomes if isinstance(gap, float)), default=None))
