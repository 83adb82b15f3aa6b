"""Rows of CSV. Every value stays text, so that an answer such as 007 is not retyped."""

import csv
import logging
from collections.abc import Iterator, Set
from pathlib import Path
from typing import TextIO

from rollout.errors import InputError, require
from rollout.tasks.formats import rows
from rollout.tasks.formats.csv_header import SAMPLE_SIZE, Layout, find_layout
from rollout.tasks.formats.csv_totals import Record, without_totals
from rollout.tasks.formats.rows import Rows
from rollout.tasks.formats.text import bounded_lines, open_text
from rollout.tasks.prompts import field_names

log = logging.getLogger(__name__)


def read_csv(path: Path, separators: str, known_names: Set[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_SIZE, SAMPLE_SIZE))
    with open_text(path) as text:
        layout = find_layout(text.read(SAMPLE_SIZE), separators, known_names)
        text.seek(0)
        if layout is None:
            require(
                not any(line.strip(f"{separators} \t\n") for line in bounded_lines(text)),
                "line 1: no header near the start of the file; remove the blank lines above it",
            )
            return
        if layout.has_title:
            log.warning("%s: line %d is the header, so the text above it is left out", path, layout.header_line)
        records = _records(text, layout)
        yield from _table(next(records), without_totals(records, path), layout)


def _table(first: Record, records: Iterator[Record], layout: Layout) -> Rows:
    header_place, header = first
    require("\0" not in "".join(header), f"{header_place}: the header is not text; save the file as CSV in UTF-8")
    named = [index for index, name in enumerate(header) if name.strip()]
    try:
        columns = list(zip(field_names(tuple(header[index] for index in named)), named, strict=True))
    except InputError as error:
        raise InputError(f"{header_place}: {error}") from None
    # Unnamed columns before the first named one are the index that pandas and R write.
    unnamed = [index for index in range(named[0], len(header)) if not header[index].strip()]
    for place, cells in records:
        if len(cells) != len(header):
            raise InputError(
                f"{place}: {len(cells)} values, but the header on {header_place} has {len(header)}; "
                f"quote values that hold {layout.separator!r}, and remove any text above or below the table"
            )
        for index in unnamed:
            if cells[index].strip():
                raise InputError(
                    f"{place}: column {index + 1} holds {cells[index]!r:.60}, but has no name on {header_place}; "
                    "name or remove the column, and remove any text above the header"
                )
        # Files that were joined keep each one's header.
        if len(cells) == 1 or cells[1:] != header[1:] or cells[0].removeprefix("\ufeff") != header[0]:
            yield place, {name: cells[index] for name, index in columns}


def _records(text: TextIO, layout: Layout) -> Iterator[Record]:
    """The rows from the header on that are not blank, each with the line on which it starts."""
    start, size = layout.header_line, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for number, line in enumerate(bounded_lines(text), 1):
            if number >= layout.header_line:
                size += len(line)
                if size > rows.MAX_ROW_SIZE:
                    raise rows.too_large(f"line {start}")
                yield line

    reader = csv.reader(lines(), delimiter=layout.separator, skipinitialspace=layout.spaced, strict=True)
    try:
        for cells in reader:
            require(
                layout.separator != "\t" or not any("\t" in cell and "\n" in cell for cell in cells),
                f"line {start}: a quote seems to take in the next rows; quote that value, and double its own quotes",
            )
            if "".join(cells).strip():
                yield f"line {start}", cells
            start, size = layout.header_line + reader.line_num, 0
    except csv.Error as error:
        raise InputError(
            f"line {start}: not valid CSV: {error}; put a value that holds quotes in quotes, and double its own"
        ) from None
