"""Parses an engine's scores of given tokens (prompt logprobs) into arrays."""

from collections.abc import Sequence

import msgspec
import numpy as np

from rollout.dialects.reply import LOGPROB_SENTINEL, Int32, checked_ids, checked_logprobs, decode_body
from rollout.errors import ReplyError
from rollout.records import Scores


class _Entry(msgspec.Struct, gc=False):
    logprob: float


class _Choice(msgspec.Struct):
    prompt_logprobs: list[dict[Int32, _Entry] | None] | None = None


class _Body(_Choice):
    choices: list[_Choice] = []


class _Packed(msgspec.Struct):
    logprobs: bytearray
    top_token_ids: bytearray
    top_logprobs: bytearray


_DECODER = msgspec.json.Decoder(_Body)
_PACKED_DECODER = msgspec.json.Decoder(_Packed)


def parse_prompt_logprobs(body: bytes, token_ids: Sequence[int], top_k: int) -> Scores:
    """Parses vLLM's `prompt_logprobs`: top-level on the generate route, and in the choice on completions."""
    reply = decode_body(body, _DECODER)
    positions = next((part.prompt_logprobs for part in [reply, *reply.choices] if part.prompt_logprobs), [])
    if len(positions) != len(token_ids):
        raise ReplyError(f"prompt_logprobs has {len(positions)} positions for {len(token_ids)} tokens")
    logprobs, alternatives = [], []
    for token_id, entries in zip(token_ids[1:], positions[1:], strict=True):
        values = {candidate: entry.logprob for candidate, entry in (entries or {}).items()}
        logprobs.append(values.get(token_id))
        # The given token is listed too, even when it is not among the best.
        alternatives.append(sorted(values.items(), key=lambda pair: -pair[1])[:top_k])
    return build_scores(logprobs, alternatives, top_k)


def parse_packed_scores(body: bytes, count: int, top_k: int) -> Scores:
    packed = decode_body(body, _PACKED_DECODER)
    try:
        return Scores(
            np.frombuffer(packed.logprobs, "<f4").reshape(count),
            np.frombuffer(packed.top_token_ids, "<i4").reshape(count, top_k),
            np.frombuffer(packed.top_logprobs, "<f4").reshape(count, top_k),
        )
    except ValueError as error:
        raise ReplyError(f"the scores do not cover {count} positions with top_k {top_k}: {error}") from None


def build_scores(
    logprobs: Sequence[float | None], alternatives: Sequence[Sequence[tuple[int, float]]], top_k: int
) -> Scores:
    if None in logprobs:
        raise ReplyError(f"the token at position {logprobs.index(None) + 1} has no logprob")
    if top_k and [len(pairs) for pairs in alternatives] != [top_k] * len(logprobs):
        raise ReplyError(f"not every position has {top_k} alternatives")
    top = np.array(alternatives if top_k else [], np.float64).reshape(len(logprobs), top_k, 2)
    top_logprobs = np.where(top[..., 1] <= LOGPROB_SENTINEL, -np.inf, top[..., 1])
    given = checked_logprobs(np.array(logprobs, np.float64), "scores")
    return Scores(given, top[..., 0].astype(np.int32), top_logprobs.astype(np.float32))


def check_scores(scores: Scores, count: int, top_k: int, vocab_size: int) -> None:
    """Validates any dialect's scores. A top-k alternative, unlike a given token, may have a logprob of -inf."""
    found = [(array.shape, array.dtype.name) for array in (scores.logprobs, scores.top_token_ids, scores.top_logprobs)]
    if found != [((count,), "float32"), ((count, top_k), "int32"), ((count, top_k), "float32")]:
        raise ReplyError(f"the scores of {count} positions with top_k {top_k} have shapes and types {found}")
    checked_logprobs(scores.logprobs, "scores")
    checked_ids(scores.top_token_ids.ravel(), vocab_size, "top_token_ids")
    if not (scores.top_logprobs <= 0).all():
        position = int(np.argmin((scores.top_logprobs <= 0).all(axis=1)))
        raise ReplyError(f"top_logprobs[{position}] has a value that is not a logprob")
