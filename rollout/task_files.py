"""Reads task files into plain Python values. A bad file is refused whole, naming the row."""

import codecs
import csv
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollout.errors import InputError, suggest
from rollout.records import Task

# Each reader yields a row's place in the file, and its value.
Rows = Iterator[tuple[str, Any]]


def read_tasks(path: str | os.PathLike[str], *, check: Callable[[Task], object] | None = None) -> list[Task]:
    """The tasks in a JSONL, JSON, Parquet or CSV file.

    `check` sees each task. A `ValueError` that it raises is reported with the file and the row.
    """
    path = Path(path)
    if not path.is_file():
        neighbours = [entry.name for entry in path.parent.glob("*") if entry.suffix.lower() in _READERS]
        raise InputError(f"{path}: no such file. {suggest(path.name, neighbours) if neighbours else ''}".strip())
    if path.suffix.lower() not in _READERS:
        raise InputError(f"{path}: unknown kind of task file. {suggest(path.suffix, _READERS)}")
    tasks: list[Task] = []
    try:
        for place, task in _READERS[path.suffix.lower()](path):
            if not isinstance(task, dict):
                raise InputError(f'{place}: a task is an object like {{"prompt": ...}}, not {task!r:.60}')
            try:
                if check:
                    check(task)
            except ValueError as error:
                raise InputError(f"{place}: {error}") from None
            tasks.append(task)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error}") from None
    if not tasks:
        raise InputError(f"{path}: the file has no tasks")
    return tasks


def read_text(path: Path) -> str:
    """A text file in UTF-8, or in UTF-16 with the byte order mark that Windows tools write."""
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: the text is not valid {error.encoding}; save the file as UTF-8") from None


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"line {line}: not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"line {first_line}: not usable JSON: {error}") from None


def _json_lines(text: str) -> Rows:
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield f"line {number}", _parse_json(line.rstrip(), number)


def _read_json(path: Path) -> Rows:
    """A list of tasks, or one on each line. People save both under both endings."""
    text = read_text(path)
    if text.lstrip().startswith("[") and (path.suffix.lower() == ".json" or text.rstrip().endswith("]")):
        for number, task in enumerate(_parse_json(text, 1), 1):
            yield f"row {number}", task
    elif text.lstrip().partition("\n")[0].strip() == "{":
        raise InputError("line 1: an object spans several lines; save a list of tasks, or one on each line")
    else:
        yield from _json_lines(text)


def _read_csv(path: Path) -> Rows:
    """Every value stays text, so that an answer such as 007 is not retyped."""
    text = read_text(path)
    first_line = text.lstrip().partition("\n")[0]
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(",;\t", key=first_line.count)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Where the header has a space after each separator, that space is no part of any value.
    spaced = first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    rows = (cells for cells in reader if any(cell.strip() for cell in cells))
    try:
        header = [name.strip() for name in next(rows, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"line {reader.line_num}: two columns are named {repeated[0]!r}; rename one")
        for cells in rows:
            if len(cells) != len(header):
                raise InputError(
                    f"line {reader.line_num}: {len(cells)} values, but the first row names {len(header)} "
                    f"columns; start with the header, and quote values that hold {delimiter!r}"
                )
            yield (
                f"line {reader.line_num}",
                {name: cell for name, cell in zip(header, cells, strict=True) if name},
            )
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: not valid CSV: {error}") from None


def _read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"not a readable Parquet file: {error}") from None
    for number, task in enumerate(rows, 1):
        yield f"row {number}", task


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_csv,
    ".tsv": _read_csv,
    ".parquet": _read_parquet,
}
