"""Finds the totals that a spreadsheet has below its table."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

Record = tuple[str, list[str]]

_LABEL = re.compile(
    r"((grand |sub-? ?)?totals?|total (général|general|geral)|tota(le|al)|sum(me|a|ma)?|average|mean|"
    r"gesamt(summe|ergebnis)?|ergebnis|итого?|[合总總][计計])\s*:?",
    re.IGNORECASE,
)
# A number in any locale, perhaps with a currency, or a formula that was not evaluated.
_FIGURE = re.compile(r"[\d\W]*(e[+-]?\d+)?|=.*", re.IGNORECASE)
_LONGEST_CELL = 60

log = logging.getLogger(__name__)


def without_totals(records: Iterator[Record], path: Path) -> Iterator[Record]:
    """Leaves out the closing rows that hold only a label such as Total and figures. Doubtful rows stay."""
    held: dict[str, Record] = {}
    # A label that the table's own rows have is a value, such as the operation in a sum.
    values: set[str] = set()
    first_place, last = None, None
    for last in records:
        label, has_only_figures = _read_label(last[1])
        if label and has_only_figures and label not in held and label not in values:
            held[label] = last
            continue
        if held:
            first_place = first_place or next(iter(held.values()))[0]
            values.update(held)
            yield from held.values()
            held.clear()
        yield last
    for label, (place, _) in held.items():
        log.warning("%s: %s is left out, as it closes the table with %r and no other text", path, place, label)
    if last and not held and (label := _read_label(last[1])[0]) and label not in values:
        first_place = first_place or last[0]
    if first_place:
        log.warning("%s: %s looks like a total, but is read as a task: remove it if it is none", path, first_place)


def _read_label(cells: list[str]) -> tuple[str | None, bool]:
    """A row's first text, if that names a total, and whether it is the only one."""
    texts = (cell for cell in map(str.strip, cells) if len(cell) > _LONGEST_CELL or not _FIGURE.fullmatch(cell))
    first = next(texts, "")
    return (first, next(texts, None) is None) if _LABEL.fullmatch(first) else (None, False)
