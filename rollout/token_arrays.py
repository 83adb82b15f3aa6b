"""The one gate that ids and logprobs pass on their way from any reply into arrays."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rollout.errors import ReplyError
from rollout.records import Logprobs, TokenIds

# vLLM sends this in place of -inf, NaN or a missing entry.
LOGPROB_SENTINEL = -9999.0


def read_ids(values: Iterable[int], count: int, width: int, field: str) -> TokenIds:
    """An int32 array of `values`, which a typed decoder has already shown to be 32-bit integers."""
    return checked_ids(np.fromiter(values, np.int32, count), width, field)


def read_logprobs(values: Iterable[float], count: int, field: str) -> Logprobs:
    # Checked at full width: float32 would round a tiny positive value to a valid zero.
    return checked_logprobs(np.fromiter(values, np.float64, count), field)


def checked_ids(ids: TokenIds, width: int, field: str) -> TokenIds:
    # As unsigned numbers, negative ids are huge, so one comparison covers both ends.
    unsigned = ids.view(np.uint32)
    if len(ids) and unsigned.item(unsigned.argmax()) >= width:
        position = int(np.argmax(unsigned >= width))
        hint = (
            "vLLM sends such placeholders when --async-scheduling meets speculative decoding: turn one off"
            if ids[position] < 0
            else "check that the client and the engine have the same model"
        )
        raise ReplyError(
            f"{field}[{position}] has token id {ids[position]}, outside the model's {width} outputs; {hint}"
        )
    return ids


def checked_logprobs(logprobs: NDArray[np.floating], field: str) -> Logprobs:
    # argmax finds a NaN first, and costs a fraction of max on short arrays.
    item = logprobs.item
    if len(logprobs) and not (item(logprobs.argmax()) <= 0 and item(logprobs.argmin()) > LOGPROB_SENTINEL):
        position = int(np.argmin((logprobs <= 0) & (logprobs > LOGPROB_SENTINEL)))
        raise ReplyError(f"{field}[{position}] has logprob {logprobs[position]}, which is not a probability")
    return logprobs.astype(np.float32, copy=False)


def require_same_length(first: NDArray[np.generic], second: NDArray[np.generic], fields: str) -> None:
    if len(first) != len(second):
        raise ReplyError(
            f"{fields} have unequal lengths, {len(first)} and {len(second)}: "
            f"position {min(len(first), len(second))} is in only one"
        )


def require_same(first: TokenIds | Logprobs, second: TokenIds | Logprobs, fields: str, tolerance: float = 0) -> None:
    if first is second:
        return
    require_same_length(first, second, fields)
    differs = np.abs(first - second) > tolerance
    if differs.any():
        position = int(np.argmax(differs))
        raise ReplyError(f"{fields} disagree at position {position}: {first[position]} and {second[position]}")
