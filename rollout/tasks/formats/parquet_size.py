"""Refuses a Parquet file that is too large once it is decoded, without decoding it in full."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollout.tasks.formats import rows

BATCH_ROWS = 65536


def check_size(path: Path, metadata: Any) -> None:
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    _check_rows(groups)
    size, limit = 0, rows.size_limit(path.stat().st_size)
    for part in _sizes(path, metadata, groups, limit):
        if (size := size + part) > limit:
            raise rows.expands_too_much("save it as JSON Lines")


def _check_rows(groups: list[Any]) -> None:
    done = 0
    for group in groups:
        if group.total_byte_size > rows.MAX_ROW_SIZE * max(1, group.num_rows):
            raise rows.too_large(f"rows {done + 1} to {done + group.num_rows}")
        done += group.num_rows


def _sizes(path: Path, metadata: Any, groups: list[Any], limit: int) -> Iterator[int]:
    """The parts of the expanded size. What the footer tells comes first, and makes it safe to measure the rest."""
    texts: dict[int, list[Any]] = {}
    for index in range(metadata.num_columns):
        column, chunks = metadata.schema.column(index), [group.column(index) for group in groups]
        values = sum(chunk.num_values for chunk in chunks)
        stored = sum(chunk.total_uncompressed_size for chunk in chunks)
        yield rows.expanded_size(values * max(column.length, 0), values, values * _containers(column))
        if column.physical_type == "BYTE_ARRAY":
            texts[index] = chunks
            # Its texts are counted below, and are no smaller than this.
            yield stored if stored > limit else 0
    yield rows.expanded_size(0, 0, sum(group.num_rows for group in groups))
    for index, chunks in texts.items():
        yield from _text_sizes(path, metadata, index, chunks, limit)


def _containers(column: Any) -> int:
    """How many mappings and inner lists each value may have to itself. In a path, a list takes two names."""
    lists = column.max_repetition_level
    return int(max(0, column.path.count(".") - 2 * lists) + max(0, lists - 1))


def _text_sizes(path: Path, metadata: Any, column: int, chunks: list[Any], limit: int) -> Iterator[int]:
    """Parquet may store a text once, or as a change to the one before, and repeat it any number of times."""
    for group, chunk in enumerate(chunks):
        encodings = set(chunk.encodings)
        if not encodings & {"PLAIN_DICTIONARY", "RLE_DICTIONARY", "DELTA_BYTE_ARRAY"}:
            yield chunk.total_uncompressed_size
            continue
        is_delta = any(encoding.startswith("DELTA") for encoding in encodings)
        batch_rows = max(1, limit // max(1, chunk.total_uncompressed_size)) if is_delta else BATCH_ROWS
        with pq.ParquetFile(path, metadata=metadata, read_dictionary=None if is_delta else [column]) as file:
            for batch in file.reader.iter_batches(min(batch_rows, BATCH_ROWS), [group], [column]):
                yield _text_bytes(batch.column(0))


def _text_bytes(array: Any) -> int:
    """The size of the texts in an array with one leaf, each as often as it occurs."""
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if pa.types.is_dictionary(array.type):
        return int(pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if pa.types.is_struct(array.type):
        return _text_bytes(array.field(0))
    return _text_bytes(array.values) if pa.types.is_nested(array.type) else int(array.nbytes)
