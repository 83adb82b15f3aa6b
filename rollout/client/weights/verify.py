"""Checks weights by their effect: an engine holds them when its logprobs say so."""

import asyncio
import contextlib
import inspect
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollout.client.generation import Generation
from rollout.client.replica import Replica
from rollout.errors import EngineError, InputError, WeightUpdateError
from rollout.records import Completion, TokenIds
from rollout.sampling import Sampling
from rollout.threads import in_daemon_thread

Check = Callable[[list[int]], Any | Awaitable[Any]]

# Longer than the 128-token blocks in which vLLM's CPU build caches prefixes.
PROBE_PROMPT_TOKENS = 136
PROBE_TOKENS = 16
# Decoding is most of a probe's time. This many tokens do where the weights have a sharper check beside the sample.
SHORT_PROBE_TOKENS = 4
PROBE_ATTEMPTS = 3
FLOAT32_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCE = 0.15


class Sample(NamedTuple):
    """A probe's prompt and reply, and the engine's logprobs of the reply."""

    token_ids: list[int]
    logprobs: np.ndarray


class ReferenceScores(NamedTuple):
    """Reference logprobs that stand in for the trainer's: in a large fleet, and after a restart or a sleep."""

    token_ids: list[int]
    logprobs: np.ndarray
    tolerance: float

    async def require_agreement(self, replica: Replica, timeout: float) -> None:
        gap = await gap_to_scores(replica, self.token_ids, self.logprobs, timeout)
        if not gap <= self.tolerance:
            raise WeightUpdateError(f"its logprobs differ from those of the checked weights by {gap:.3g} on average")


async def gap_to_scores(replica: Replica, token_ids: list[int], logprobs: np.ndarray, timeout: float) -> float:
    """How far a replica's scores for the last of `token_ids` are from `logprobs`."""
    scores = await replica.score(token_ids, 0, timeout)
    return mean_gap(scores.logprobs[-len(logprobs) :], logprobs)


def mean_gap(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first - second).mean())


def tolerance_for(dtype: str | None) -> float:
    """The mean absolute logprob difference that rounding can explain."""
    return FLOAT32_TOLERANCE if dtype == "float32" else HALF_PRECISION_TOLERANCE


def probe_prompt(vocab_size: int, context_length: int | None, *, fresh: bool = False) -> TokenIds:
    """A prompt of random tokens. Unlike prose, it leaves the next token open, so its logprob is informative."""
    # vLLM scores only what leaves room for another token.
    length = min(PROBE_PROMPT_TOKENS, max(1, (context_length or 2**31) - PROBE_TOKENS - 1))
    generator = np.random.default_rng(secrets.randbits(64) if fresh else 0)
    # Special tokens lie at the ends of a vocabulary.
    return generator.integers(vocab_size // 16, vocab_size // 4 + 1, length, dtype=np.int32)


async def sample_fixed_length(
    replica: Replica, prompt: list[int] | TokenIds, tokens: int, temperature: float, seed: int | None, timeout: float
) -> Completion:
    """Samples from this very replica, bypassing the queue."""
    sampling = Sampling(max_tokens=tokens, temperature=temperature, ignore_eos=True)
    fault = EngineError("it aborted the probe")
    deadline = asyncio.get_running_loop().time() + timeout
    for _ in range(PROBE_ATTEMPTS):
        generation, count = Generation(prompt, sampling, tokens, seed), -1
        try:
            while generation.finish_reason is None and generation.count > count:
                count = generation.count
                await replica.attempt(generation, timeout)
        except EngineError as error:
            fault = error
        if generation.finish_reason:
            return generation.without_text()
        if asyncio.get_running_loop().time() >= deadline:
            break
    raise fault


@dataclass(frozen=True)
class Probe:
    """A short sample from an engine, whose logprobs must match those that `check` gives the same tokens."""

    prompt: TokenIds
    check: Check
    temperature: float
    tolerance: float | None
    seed: int | None
    timeout: float
    tests_cache: bool

    async def fill_cache(self, replica: Replica) -> None:
        """Caches the prompt under the old weights, so that a cache that survives the update shows."""
        # Weights too broken to sample from are a reason to update, not an obstacle.
        with contextlib.suppress(EngineError):
            await self.sample(replica, self.temperature, tokens=1)

    async def sample(self, replica: Replica, temperature: float, tokens: int = PROBE_TOKENS) -> Sample:
        completion = await sample_fixed_length(replica, self.prompt, tokens, temperature, self.seed, self.timeout)
        return Sample([*self.prompt.tolist(), *completion.token_ids.tolist()], completion.logprobs)

    def tolerance_of(self, replica: Replica) -> float:
        return tolerance_for(replica.endpoint.dtype) if self.tolerance is None else self.tolerance

    def require_within_tolerance(self, replica: Replica, gap: float) -> None:
        if not gap <= self.tolerance_of(replica):
            raise WeightUpdateError(
                f"its logprobs differ from the trainer's by {gap:.3g} on average, over the tolerance of "
                f"{self.tolerance_of(replica):g}. {self._likely_causes()}"
            )

    async def trainer_logprobs(self, token_ids: list[int], check: Check) -> np.ndarray:
        result = await in_daemon_thread(lambda: check(token_ids))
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
