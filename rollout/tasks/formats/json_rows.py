"""Reads a JSON list of tasks, or JSON Lines. People save both under both extensions."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from rollout.errors import InputError, require
from rollout.tasks.formats import rows
from rollout.tasks.formats.rows import Rows
from rollout.tasks.formats.text import bounded_lines, open_text

# Lists that are typed by hand often have one.
_TRAILING_COMMA = re.compile(r",\s*\]\s*\Z")
_LIST_OF_TASKS = 'save a list of tasks, or one on each line (in pandas, orient="records")'


def read_json_lines(path: Path) -> Rows:
    with open_text(path) as text:
        characters = iter(lambda: text.read(1), "")
        if next(filter(str.strip, characters), "") == "[":
            yield from _list_items(_TRAILING_COMMA.sub("]", text.read()))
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


def _list_items(document: str) -> list[tuple[str, Any]]:
    """Parses a list with json's own array parser, whose callback for each item names the row and checks the limits.

    Streaming parsers refuse text that `json` writes, such as NaN.
    """
    found: list[tuple[str, Any]] = []

    def read_row(_: str, start: int) -> tuple[None, int]:
        place = f"row {len(found) + 1}"
        try:
            value, end = _DECODER.raw_decode(document, start)
        except (ValueError, RecursionError) as error:
            raise _parse_error(error, place, document) from None
        if end - start > rows.MAX_ROW_SIZE:
            raise rows.too_large(place)
        rows.check_nesting(value, place)
        found.append((place, value))
        return None, end

    try:
        _, end = _DECODER.parse_array((document, 0), read_row)  # type: ignore[attr-defined]
    except json.JSONDecodeError:
        raise InputError(f"row {len(found)}: not valid JSON: a comma or the list's closing ] must follow it") from None
    require(not document[end:].strip(), f"row {len(found)}: more text follows the list's closing ]; {_LIST_OF_TASKS}")
    return found


def _parse_error(error: Exception, place: str, text: str) -> InputError:
    if isinstance(error, RecursionError):
        return rows.too_deep(place)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: not usable JSON: {error}")
    near = text[max(0, error.pos - 20) : error.pos + 20]
    return InputError(f"{place}: not valid JSON near {near!r}: {error.msg.removesuffix(' at')}")
