"""Finds the groups of a part that have an episode which passes the filters."""

import json

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollout.runs.parts import Part, run_starts, spans_from

PLAIN_COLUMNS = ("text", "error", "group_id", "task_set")
JSON_COLUMNS = ("task", "messages")


class Filters(msgspec.Struct, frozen=True):
    """The page's filters on episodes. `passes` in static/source.js applies the same rules in a saved page."""

    step: int | None = None
    split: str | None = None
    status: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    text: str = ""


def matching_groups(part: Part, filters: Filters) -> dict[range, set[int]]:
    """Maps the rows of each group with a passing episode to its samples that pass."""
    exact = {name: value for name in ("step", "status") if (value := getattr(filters, name)) is not None}
    columns = part.columns("group_id", "sample", "reward", *exact)
    passes = np.ones(part.rows, bool)
    for name, value in exact.items():
        passes &= columns[name] == value
    # No reward becomes NaN, which is in no range.
    rewards = columns["reward"].astype(float)
    if filters.min_reward is not None:
        passes &= rewards >= filters.min_reward
    if filters.max_reward is not None:
        passes &= rewards <= filters.max_reward
    if filters.text and passes.any():
        passes &= _rows_containing(part, filters.text)
    if not passes.any():
        return {}
    samples, passing = columns["sample"].tolist(), passes.tolist()
    spans = spans_from(run_starts(columns["group_id"]), part.rows)
    return {span: found for span in spans if (found := {samples[row] for row in span if passing[row]})}


def _rows_containing(part: Part, text: str) -> NDArray[np.bool_]:
    needles = dict.fromkeys(PLAIN_COLUMNS, text) | dict.fromkeys(
        JSON_COLUMNS, json.dumps(text, ensure_ascii=False)[1:-1]
    )
    found, start = np.zeros(part.rows, bool), 0
    for batch in part.batches(needles):
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            hits = pc.match_substring(column.cast(pa.large_string()), needles[name], ignore_case=True)
            found[start : start + batch.num_rows][pc.indices_nonzero(hits).to_pylist()] = True
        start += batch.num_rows
    return found
