"""The optional per-token arrays, each declared once.

Ids, logprobs and versions are always there. Any other array is declared in `TOKEN_ARRAYS`, and then travels by its
name, with no code of its own: from a dialect's `Reply.arrays` through continuations to `Completion.arrays`, through
turns to `Row.arrays`, and from there to a Parquet column and to `Batch.arrays`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rollout.errors import RolloutError

T = TypeVar("T")
Arrays = Mapping[str, NDArray[Any]]


class TokenArray(NamedTuple):
    """A dense array with one number for each sampled token.

    Attributes:
        fill: What a row holds where the model did not sample. Parquet has null there, and a batch 0.
        is_field: It is a field of `Row` and `Batch`, and no entry of their `arrays`. Only for released names.
    """

    dtype: type[np.generic]
    fill: float
    is_field: bool = False


TOKEN_ARRAYS = {
    "teacher_logprobs": TokenArray(np.float32, math.nan, is_field=True),
}


def arrays_of(record: Any) -> dict[str, Any]:
    """Every declared array that a `Row` or a `Batch` has."""
    fields = {name: getattr(record, name) for name, declared in TOKEN_ARRAYS.items() if declared.is_field}
    return {**{name: array for name, array in fields.items() if array is not None}, **record.arrays}


def as_keywords(arrays: Mapping[str, T]) -> dict[str, Any]:
    """The arguments that give a new `Row` these arrays."""
    fields = {name: array for name, array in arrays.items() if TOKEN_ARRAYS[name].is_field}
    return {**fields, "arrays": {name: array for name, array in arrays.items() if name not in fields}}


def after_unsampled(count: int, arrays: Arrays) -> Arrays:
    """`arrays`, each after `count` positions that the model did not sample."""
    return {
        name: np.concatenate([np.full(count, TOKEN_ARRAYS[name].fill, array.dtype), array])
        for name, array in arrays.items()
    }


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """Joins the arrays of consecutive runs of tokens. No value is made up for a run that lacks an array."""
    names = dict.fromkeys(name for part in parts for name in part)
    for name in names:
        if not all(name in part for part in parts):
            raise RolloutError(f"only some replies of one sequence have {name}: start all engines in the same way")
    return {name: np.concatenate([part[name] for part in parts]) for name in names}
