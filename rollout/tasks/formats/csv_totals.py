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

log = logging.getLogger(__name__)


def without_totals(records: Iterator[Record], path: Path) -> Iterator[Record]:
    """Leaves out closing rows that hold only a label such as Total and figures, and warns of doubtful ones."""
    held: dict[str, Record] = {}
    doubtful: dict[str, str] = {}
    # A label that several rows have may be one of the table's values, such as the name of an operation.
    has_repeats = False
    for record in records:
        cells = filter(None, map(str.strip, record[1]))
        is_total = bool(_LABEL.fullmatch(label := next(cells)))
        has_repeats |= is_total and (label in held or label in doubtful)
        if is_total and not has_repeats and all(map(_FIGURE.fullmatch, cells)):
            held[label] = record
            continue
        if held or is_total:
            doubtful |= {name: place for name, (place, _) in held.items()} | ({label: record[0]} if is_total else {})
            yield from held.values()
            held.clear()
        yield record
    for label, (place, _) in held.items():
        log.warning("%s: %s is left out, as it closes the table with %r and no other text", path, place, label)
    for place in doubtful.values():
        log.warning("%s: %s looks like a total, but is read as a task: remove it if it is none", path, place)
