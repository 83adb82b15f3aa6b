"""Finds a table's separator and its header, which may lie under a title."""

import csv
import io
import re
from collections.abc import Set
from typing import NamedTuple

from rollout.errors import require

SAMPLE_SIZE = 2**18
SAMPLE_ROWS = 30


class Layout(NamedTuple):
    separator: str
    # Where the header has a space after each separator, that space is no part of any value.
    spaced: bool
    header_line: int
    has_title: bool


class _Row(NamedTuple):
    line: int
    cells: list[str]
    follows_blank: bool

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that a spreadsheet pads a title with."""
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())

    def known(self, names: Set[str]) -> int:
        return len(names & {cell.strip().lower() for cell in self.cells})


def find_layout(sample: str, separators: str, names: Set[str]) -> Layout | None:
    """Detects the separator and the header, or returns None for a blank sample. `names` mark a row as the header."""
    first_line = 1
    if for_excel := re.match(r'"?sep=(.)"?\n', sample):
        separators, sample, first_line = for_excel[1], sample[for_excel.end() :], 2
    scores: dict[Layout, tuple[int, bool, int]] = {}
    for separator in separators:
        if not (rows := _first_rows(sample, separator, first_line)):
            continue
        index = _header_index(rows, names)
        header = rows[index]
        later_names = [cell for cell in header.cells[1:] if cell]
        spaced = bool(later_names) and all(cell.startswith(" ") for cell in later_names)
        is_table = header.width > 1 and all(len(row.cells) == len(header.cells) for row in rows[index : index + 3])
        scores[Layout(separator, spaced, header.line, index > 0)] = (header.known(names), is_table, header.width)
    if not scores:
        return None
    best, *tied = [layout for layout, score in scores.items() if score == max(scores.values())]
    if tied:
        require(
            scores[best][-1] == 1,
            f"line {best.header_line}: the separator may be {best.separator!r} or {tied[0].separator!r}; "
            f"name it in a first line such as sep={best.separator}",
        )
    return best


def _first_rows(sample: str, separator: str, first_line: int) -> list[_Row]:
    reader = csv.reader(io.StringIO(sample), delimiter=separator)
    rows, line, follows_blank = [], first_line, False
    for cells in reader:
        if is_filled := any(cell.strip() for cell in cells):
            rows.append(_Row(line, cells, follows_blank))
        if len(rows) == SAMPLE_ROWS:
            break
        line, follows_blank = first_line + reader.line_num, not is_filled
    return rows


def _header_index(rows: list[_Row], names: Set[str]) -> int:
    """Finds the header: the first row, unless two signs point to a later one, since a value may read "question"."""

    def is_wider(index: int) -> bool:
        return all(above.width < rows[index].width for above in rows[:index])

    def is_set_apart(index: int) -> bool:
        # Some files have a blank line after every row.
        return index + 1 < len(rows) and rows[index].follows_blank and not rows[index + 1].follows_blank

    for index, row in enumerate(rows):
        known = row.known(names)
        if known > 1 or (known and (is_wider(index) or is_set_apart(index))):
            # A line or two, such as "Author,Ann", may be as wide as the table. More look like a table themselves.
            require(
                sum(above.width >= row.width for above in rows[:index]) <= known,
                f"line {row.line}: this may be the header, or a row of the table that starts on line {rows[0].line}; "
                "remove the text above the header, or name the prompt's column prompt",
            )
            return index
    return next((index for index in range(len(rows)) if is_wider(index) and is_set_apart(index)), 0)
