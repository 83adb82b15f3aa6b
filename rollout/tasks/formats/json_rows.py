"""Reads a JSON list of tasks, or JSON Lines. People save both under both extensions."""

import json
import re
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TextIO

from rollout.errors import InputError, require
from rollout.tasks.formats import rows
from rollout.tasks.formats.rows import Rows
from rollout.tasks.formats.text import bounded_lines, open_text

BLOCK_SIZE = 2**20
_NOT_SPACE = re.compile(r"\S")
_ROW_END = re.compile(r"\s*(?:,|(?=\]))")
_LIST_OF_TASKS = 'save a list of tasks, or one on each line (in pandas, orient="records")'


def read_json_lines(path: Path) -> Rows:
    with open_text(path) as text:
        characters = iter(lambda: text.read(1), "")
        if next(filter(str.strip, characters), "") == "[":
            yield from _list_items(text)
        else:
            text.seek(0)
            yield from _lines(text)


def read_json(path: Path) -> Rows:
    found = read_json_lines(path)
    first = list(islice(found, 2))
    match first:
        # Such as {"data": [...]}, or the columns that pandas writes by default.
        case [(place, dict(lone))] if place.startswith("line"):
            wraps = any(isinstance(value, dict | list) for value in lone.values())
            require(not wraps, f"{place}: a lone object may be one task (put it in [ ]) or hold many: {_LIST_OF_TASKS}")
    yield from first
    yield from found


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        seen = set()
        for key, _ in pairs:
            require(key not in seen, f"the key {key!r:.60} is there twice; remove one")
            seen.add(key)
    return value


# NaN is how pandas spells a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique_keys, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def _lines(text: TextIO) -> Rows:
    for number, line in enumerate(bounded_lines(text), 1):
        # Files that were joined keep each one's byte order mark.
        line = line.removeprefix("\ufeff").rstrip()
        if not line:
            continue
        place = f"line {number}"
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            require(line.strip() != "{", f"{place}: an object spans several lines; {_LIST_OF_TASKS}")
            raise _parse_error(error, place, line) from None
        if line.count("[") + line.count("{") > rows.MAX_NESTING:
            rows.check_nesting(value, place)
        yield place, value


def _list_items(text: TextIO) -> Rows:
    """Yields the rows after a list's [, decoding each from a window of the text.

    `json.load` would read past the row limit and name no row. Streaming parsers refuse text that `json` writes,
    such as NaN or half a surrogate pair.
    """
    window, position = "", 0
    for number in count(1):
        place = f"row {number}"
        # The window may end inside the row, so an error is final only once it has room for the largest row.
        for read_size in (min(BLOCK_SIZE, rows.MAX_ROW_SIZE), rows.MAX_ROW_SIZE + 1, None):
            start = found.start() if (found := _NOT_SPACE.search(window, position)) else len(window)
            if window.startswith("]", start):
                rest = chain([window[start + 1 :]], iter(lambda: text.read(BLOCK_SIZE), ""))
                require(
                    not any(map(str.strip, rest)),
                    f"row {number - 1}: more text follows the list's closing ]; {_LIST_OF_TASKS}",
                )
                return
            try:
                value, position = _decode_row(window, start, place)
                break
            except InputError:
                if read_size is None:
                    raise
                window, position = window[start:] + text.read(read_size), 0
        rows.check_nesting(value, place)
        yield place, value


def _decode_row(window: str, start: int, place: str) -> tuple[Any, int]:
    """Decodes the row at `start`, and returns it with the position after its comma."""
    try:
        value, end = _DECODER.raw_decode(window, start)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError):
            # For an unclosed string, json gives the position of its start.
            reached = len(window) if error.msg.startswith("Unterminated") else error.pos
            if reached - start >= rows.MAX_ROW_SIZE:
                raise rows.too_large(place) from None
        raise _parse_error(error, place, window) from None
    if end - start > rows.MAX_ROW_SIZE:
        raise rows.too_large(place)
    if not (separator := _ROW_END.match(window, end)):
        raise InputError(f"{place}: not valid JSON: a comma or the list's closing ] must follow this row")
    return value, separator.end()


def _parse_error(error: Exception, place: str, text: str) -> InputError:
    if isinstance(error, RecursionError):
        return rows.too_deep(place)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: not usable JSON: {error}")
    near = text[max(0, error.pos - 20) : error.pos + 20]
    return InputError(f"{place}: not valid JSON near {near!r}: {error.msg.removesuffix(' at')}")
