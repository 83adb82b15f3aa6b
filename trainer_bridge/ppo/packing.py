"""Lays rows out for forward passes, and deals them to the workers. A row here is the token ids that go in."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollout.transformers_models import shared_length

Rows = Mapping[int, np.ndarray]
# Attending to a shared prefix needs a mask, and so a slower kernel. A shorter prefix does not repay that.
MIN_SHARED = 0.25


class Pack(NamedTuple):
    """Rows in one sequence. `paths` has each row's places in it, whose first ones may be other rows' too."""

    token_ids: np.ndarray
    positions: np.ndarray
    paths: dict[int, np.ndarray]


class Pass(NamedTuple):
    """The rows that go through the model together, and the positions that they take, padding included."""

    rows: list[int]
    size: int


def pack(rows: Rows, share: bool) -> Pack:
    """With `share`, the sequence is a prefix tree in depth-first order."""
    token_ids, positions, paths = [], [], {}
    path, size = np.empty(0, np.int64), 0
    for row, shared in _by_prefix(rows, share):
        own = rows[row][shared:]
        path = paths[row] = np.concatenate([path[:shared], np.arange(size, size + len(own))])
        token_ids.append(own)
        positions.append(np.arange(shared, len(path)))
        size += len(own)
    return Pack(np.concatenate(token_ids), np.concatenate(positions), paths)


def split_packed(rows: Rows, budget: int, workers: int, share: bool) -> list[Pass]:
    """Passes of even size, and as few as keep each within `budget`. A longer row goes alone."""
    order = _by_prefix(rows, share)
    total = sum(min(len(rows[row]) - shared, budget) for row, shared in order)
    count = workers * math.ceil(total / budget / workers)
    while not (passes := _deal(_families(rows, order, math.ceil(total / count)), count, budget)):
        count += workers * math.ceil(count / workers / 32)
    # Families that meet in a pass may share a prefix too.
    return [Pass(own, len(pack({row: rows[row] for row in own}, share).token_ids)) for own in passes if own]


def split_padded(rows: Rows, budget: int, workers: int) -> list[Pass]:
    """Passes of rows of like length, for models that cannot be packed."""
    if workers > 1:
        budget = min(budget, sum(map(len, rows.values())) // workers)
    passes: list[list[int]] = []
    for row in sorted(rows, key=lambda row: -len(rows[row])):
        if passes and (len(passes[-1]) + 1) * len(rows[passes[-1][0]]) <= budget:
            passes[-1].append(row)
        else:
            passes.append([row])
    return [Pass(own, len(own) * len(rows[own[0]])) for own in passes]


def in_rounds(passes: Sequence[Pass], workers: int) -> list[list[Pass]]:
    """One pass for each worker in each round. Workers wait for each other, so like sizes go together."""
    ordered = sorted(passes, key=lambda own: -own.size) + [Pass([], 0)] * (-len(passes) % workers)
    return [ordered[start : start + workers] for start in range(0, len(ordered), workers)]


def positions_spent(passes: Sequence[Pass], workers: int) -> int:
    """A worker that waits for a larger pass spends positions, as padding does."""
    return sum(workers * own[0].size for own in in_rounds(passes, workers))


def _by_prefix(rows: Rows, share: bool) -> list[tuple[int, int]]:
    """Each row, with the length of the prefix that it takes from the one before."""
    order, earlier = [], np.empty(0, np.int64)
    for row in sorted(rows, key=lambda row: rows[row].tobytes()):
        ids = rows[row]
        shared = shared_length(earlier, ids) if share else 0
        order.append((row, shared if shared >= MIN_SHARED * len(ids) else 0))
        earlier = ids
    return order


def _families(rows: Rows, order: Sequence[tuple[int, int]], limit: int) -> list[Pass]:
    """Runs of rows that share prefixes, cut so that they can be dealt evenly."""
    families: list[Pass] = []
    for row, shared in order:
        if shared and (size := families[-1].size + len(rows[row]) - shared) <= limit:
            families[-1] = Pass([*families[-1].rows, row], size)
        else:
            families.append(Pass([row], len(rows[row])))
    return families


def _deal(families: Sequence[Pass], count: int, budget: int) -> list[list[int]] | None:
    """The largest first, each to the emptiest of `count` passes. None if they do not fit."""
    passes: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for family in sorted(families, key=lambda family: -family.size):
        load, index = loads[0]
        if load and load + family.size > budget:
            return None
        passes[index] += family.rows
        heapq.heapreplace(loads, (load + family.size, index))
    return passes
