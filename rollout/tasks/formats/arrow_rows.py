"""Rows of Parquet files and datasets, with the values that the same tasks would have in JSON."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollout.errors import InputError
from rollout.tasks.formats import rows
from rollout.tasks.formats.parquet_size import check_size
from rollout.tasks.formats.rows import Rows
from rollout.tasks.prompts import field_names

BATCH_ROWS = 1024
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")

# None stands for a conversion that changes nothing, which spares most columns a pass in Python.
Conversion = Callable[[Any], Any] | None


def read_parquet(path: Path) -> Rows:
    try:
        with path.open("rb") as data, pq.ParquetFile(data) as file:
            check_size(path, file.metadata)
            ranges = _named_ranges(file.schema_arrow, file.metadata.num_rows)
            for index, (place, row) in enumerate(batch_rows(file.iter_batches(BATCH_ROWS))):
                for name, values in ranges.items():
                    row.setdefault(name, values[index])
                yield place, row
    except pa.ArrowException as error:
        raise InputError(f"not a readable Parquet file: {error}") from None


def batch_rows(batches: Iterable[Any]) -> Rows:
    done = 0
    for batch in batches:
        if batch.nbytes > rows.MAX_ROW_SIZE:
            for index in range(len(batch)):
                if batch.slice(index, 1).nbytes > rows.MAX_ROW_SIZE:
                    raise rows.too_large(f"row {done + index + 1}")
        kept = [index for index, name in enumerate(batch.schema.names) if not _PANDAS_INDEX.fullmatch(name)]
        names = field_names(tuple(batch.schema.names[index] for index in kept))
        columns = [_values(batch.column(index), name) for name, index in zip(names, kept, strict=True)]
        for values in zip(*columns, strict=True):
            done += 1
            yield f"row {done}", dict(zip(names, values, strict=True))


def _named_ranges(schema: Any, row_count: int) -> dict[str, range]:
    """Reads pandas' named range indexes, such as a former id column, which it stores only in the footer."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", [])
        if isinstance(index, dict) and index.get("name") is not None
    }
    # A tool that filters rows passes the footer on unchanged.
    return {name: values for name, values in ranges.items() if len(values) == row_count}


def _values(column: Any, name: str) -> list[Any]:
    convert = _conversion(column.type, f"column {name!r}", depth=1, drop_nulls=name == "tools")
    try:
        values: list[Any] = column.to_pylist()
        return [_apply(convert, value) for value in values] if convert else values
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"column {name!r}: a value cannot be read: {error}") from None


def _apply(convert: Conversion, value: Any) -> Any:
    return value if convert is None or value is None else convert(value)


def _conversion(kind: Any, place: str, depth: int, drop_nulls: bool) -> Conversion:
    if pa.types.is_floating(kind):
        # Through its shortest text, so that a float32 of 0.1 does not become 0.10000000149.
        as_stored = np.dtype(f"float{kind.bit_width}").type
        return lambda number: None if number != number else float(str(as_stored(number)))
    # How `datasets` stores values of mixed types.
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if not pa.types.is_nested(kind):
        return None
    if depth >= rows.MAX_NESTING:
        raise rows.too_deep(place)
    if pa.types.is_map(kind):
        item = _conversion(kind.item_type, place, depth + 1, drop_nulls)
        return lambda pairs: {key: _apply(item, value) for key, value in pairs}
    if pa.types.is_struct(kind):
        # A table gives each message and tool the keys of all the others, as nulls that a chat template would act on.
        drop_nulls = drop_nulls or {"role", "content"} <= {field.name for field in kind}
        fields = {field.name: _conversion(field.type, place, depth + 1, drop_nulls) for field in kind}
        if not drop_nulls and not any(fields.values()):
            return None
        return lambda struct: {
            key: _apply(fields[key], value) for key, value in struct.items() if value is not None or not drop_nulls
        }
    item = _conversion(kind.value_type, place, depth + 1, drop_nulls) if hasattr(kind, "value_type") else None
    return (lambda values: [_apply(item, value) for value in values]) if item else None
