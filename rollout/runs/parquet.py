"""Trajectories as Parquet, one record per training row."""

import itertools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollout.errors import InputError
from rollout.records import Group, Row, Trajectory, VersionSpan
from rollout.token_arrays import TOKEN_ARRAYS, arrays_of, as_keywords

SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("split", pa.string()),
        ("drop_reason", pa.string()),
        ("task_set", pa.string()),
        ("epoch", pa.int64()),
        ("group_id", pa.string()),
        ("sample", pa.int32()),
        ("row", pa.int32()),
        ("task_id", pa.int64()),
        ("task", pa.string()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("reward", pa.float64()),
        # JSON, like `task`: the `datasets` library cannot read a Parquet map.
        ("reward_parts", pa.string()),
        ("turn_rewards", pa.list_(pa.float64())),
        ("turn_numbers", pa.list_(pa.int32())),
        ("turn_ends", pa.list_(pa.int32())),
        ("stop_reason", pa.string()),
        ("messages", pa.string()),
        ("tools", pa.string()),
        ("temperature", pa.float64()),
        ("text", pa.string()),
        ("finish_reason", pa.string()),
        ("token_ids", pa.list_(pa.int32())),
        # Not 8 bits, whose sum would overflow in plain Python.
        ("loss_mask", pa.list_(pa.int32())),
        ("logprobs", pa.list_(pa.float32())),
        ("versions", pa.list_(pa.int32())),
        *((name, pa.list_(pa.from_numpy_dtype(array.dtype))) for name, array in TOKEN_ARRAYS.items()),
    ]
)


def write_trajectories(path: Path, groups: Iterable[Group], step: int, split: str, drop_reason: str | None) -> None:
    """Writes one part. An episode that failed before its first turn gets a record with empty lists."""
    records: list[dict[str, Any]] = []
    rows: list[Row | None] = []
    part = {"step": step, "split": split, "drop_reason": drop_reason}
    for group in groups:
        for trajectory in group:
            episode = part | _episode_fields(trajectory)
            episode_rows: Sequence[Row | None] = trajectory.rows or [None]
            for index, row in enumerate(episode_rows):
                records.append({**episode, "row": index, **(_row_fields(row) if row else {})})
                rows.append(row)
            if trajectory.messages:
                records[-1]["messages"] = _as_json(list(trajectory.messages))
            if trajectory.tools:
                records[-1]["tools"] = _as_json(list(trajectory.tools))
    table = pa.Table.from_pylist(records, SCHEMA)
    for name, column in _token_columns(rows).items():
        table = table.set_column(SCHEMA.get_field_index(name), SCHEMA.field(name), column)
    pq.write_table(table, path, compression="zstd")


def read_trajectories(path: Path) -> list[Group]:
    """The groups of one part."""
    try:
        table = pq.read_table(path)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} ({error}): restore it, or remove it") from None
    records = table.drop_columns(["token_ids", "loss_mask", "logprobs", "versions"]).to_pylist()
    for index, record in enumerate(records):
        record["required_arrays"] = [
            table[name][index].values.to_numpy(zero_copy_only=False) for name in ("token_ids", "logprobs", "versions")
        ]
    groups: dict[str, Group] = {}
    for (group_id, sample), rows in itertools.groupby(records, lambda record: (record["group_id"], record["sample"])):
        groups.setdefault(group_id, []).append(_read_episode(group_id, sample, list(rows)))
    return list(groups.values())


def _read_episode(group_id: str, sample: int, records: list[dict[str, Any]]) -> Trajectory:
    last = records[-1]
    return Trajectory(
        group_id,
        sample,
        last["task_id"],
        json.loads(last["task"]),
        tuple(_read_row(record) for record in records if record["finish_reason"]),
        last["reward"],
        json.loads(last["reward_parts"]),
        last["error"],
        last["epoch"],
        last["stop_reason"],
        json.loads(last["messages"] or "[]"),
        json.loads(last["tools"] or "[]"),
        task_set=last["task_set"],
    )


def _read_row(record: dict[str, Any]) -> Row:
    token_ids, logprobs, versions = record["required_arrays"]
    edges = [0, *(np.flatnonzero(np.diff(versions)) + 1).tolist(), len(versions)]
    spans = (VersionSpan(int(versions[start]), start, end) for start, end in itertools.pairwise(edges))
    sampled = tuple(span for span in spans if span.version >= 0)
    # A part from an earlier release has no column for an array that was declared since.
    arrays = {
        name: np.array([declared.fill if value is None else value for value in values], declared.dtype)
        for name, declared in TOKEN_ARRAYS.items()
        if (values := record.get(name)) is not None
    }
    return Row(
        token_ids,
        logprobs,
        sampled,
        record["temperature"],
        record["text"],
        record["finish_reason"],
        tuple(record["turn_ends"]),
        tuple(record["turn_numbers"]),
        tuple(record["turn_rewards"]),
        **as_keywords(arrays),
    )


def _episode_fields(trajectory: Trajectory) -> dict[str, Any]:
    return {
        "task_set": trajectory.task_set,
        "epoch": trajectory.epoch,
        "group_id": trajectory.group_id,
        "sample": trajectory.sample,
        "task_id": trajectory.task_id,
        "task": _as_json(dict(trajectory.task)),
        "status": trajectory.status,
        "error": trajectory.error and _storable(trajectory.error),
        "reward": trajectory.reward,
        "reward_parts": json.dumps(dict(trajectory.reward_parts)),
        "turn_rewards": [],
        "turn_numbers": [],
        "turn_ends": [],
        "stop_reason": trajectory.stop_reason and _storable(str(trajectory.stop_reason)),
    }


def _row_fields(row: Row) -> dict[str, Any]:
    return {
        "temperature": row.temperature,
        "text": _storable(row.text),
        "finish_reason": row.finish_reason,
        "turn_rewards": row.turn_rewards,
        "turn_numbers": row.turn_numbers,
        "turn_ends": row.turn_ends,
        **{name: np.ma.masked_array(array, ~row.loss_mask).tolist() for name, array in arrays_of(row).items()},
    }


def _token_columns(rows: Sequence[Row | None]) -> dict[str, Any]:
    offsets = pa.array(np.cumsum([0, *(len(row.token_ids) if row else 0 for row in rows)]), pa.int32())

    def joined(name: str, dtype: type[np.generic]) -> np.ndarray:
        return np.concatenate([np.empty(0, dtype), *(getattr(row, name) for row in rows if row)])

    versions = joined("versions", np.int32)
    values = {
        "token_ids": pa.array(joined("token_ids", np.int32)),
        "loss_mask": pa.array((versions >= 0).astype(np.int32)),
        "logprobs": pa.array(joined("logprobs", np.float32), mask=versions < 0),
        "versions": pa.array(versions),
    }
    return {name: pa.ListArray.from_arrays(offsets, flat) for name, flat in values.items()}


def _as_json(value: object) -> str:
    return _storable(json.dumps(value, ensure_ascii=False, default=_plain))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _storable(text: str) -> str:
    """Parquet holds UTF-8, which has no lone surrogates."""
    return text.encode(errors="backslashreplace").decode()
