"""What generation produces: completions, and the trajectories that episodes make of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
Logprobs = NDArray[np.float32]
Task = Mapping[str, Any]
FinishReason = Literal["stop", "length"]


class VersionSpan(NamedTuple):
    """The tokens at positions `start` up to `end` were sampled from weights `version`."""

    version: int
    start: int
    end: int

    def shifted(self, offset: int) -> "VersionSpan":
        return VersionSpan(self.version, self.start + offset, self.end + offset)


def expand_versions(spans: Iterable[VersionSpan], length: int) -> NDArray[np.int32]:
    versions = np.full(length, -1, np.int32)
    for version, start, end in spans:
        versions[start:end] = version
    return versions


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """One generation. `token_ids` has every sampled token; `text` omits the end token and the stop string."""

    token_ids: TokenIds
    logprobs: Logprobs
    text: str
    finish_reason: FinishReason
    version_spans: tuple[VersionSpan, ...]

    @property
    def versions(self) -> NDArray[np.int32]:
        """The version of the weights that sampled each token."""
        return expand_versions(self.version_spans, len(self.token_ids))


@dataclass(frozen=True, slots=True, eq=False)
class Scores:
    """Logprobs of given tokens at temperature 1, and of the likeliest `top_k` tokens in their place, best first."""

    logprobs: Logprobs
    top_token_ids: TokenIds
    top_logprobs: Logprobs


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One sequence to train on, prompt included and unshifted.

    `version_spans` cover exactly the sampled tokens. Everywhere else, `logprobs` is NaN.
    """

    token_ids: TokenIds
    logprobs: Logprobs
    version_spans: tuple[VersionSpan, ...]
    temperature: float
    text: str
    finish_reason: FinishReason

    @classmethod
    def from_turn(cls, prompt_ids: TokenIds, completion: Completion, temperature: float) -> "Row":
        unsampled = np.full(len(prompt_ids), np.nan, np.float32)
        return cls(
            token_ids=np.concatenate([prompt_ids, completion.token_ids]),
            logprobs=np.concatenate([unsampled, completion.logprobs]),
            version_spans=tuple(span.shifted(len(prompt_ids)) for span in completion.version_spans),
            temperature=temperature,
            text=completion.text,
            finish_reason=completion.finish_reason,
        )

    @property
    def versions(self) -> NDArray[np.int32]:
        """The version of the weights that sampled each token, or -1 where the model did not sample it."""
        return expand_versions(self.version_spans, len(self.token_ids))

    @property
    def loss_mask(self) -> NDArray[np.bool_]:
        return self.versions >= 0

    @property
    def sampled_tokens(self) -> int:
        return sum(span.end - span.start for span in self.version_spans)


@dataclass(frozen=True, slots=True, eq=False)
class Trajectory:
    """One episode. A failed one has its traceback in `error`, no reward, and the rows that it got to."""

    group_id: str
    sample: int
    task_id: int
    task: Task
    rows: tuple[Row, ...]
    reward: float | None = None
    reward_parts: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    epoch: int = 0

    @property
    def status(self) -> Literal["ok", "failed"]:
        return "ok" if self.error is None else "failed"


Group = list[Trajectory]
