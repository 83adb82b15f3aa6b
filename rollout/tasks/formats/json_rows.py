"""Rows of JSON: a list of tasks, or one on each line. People save both under both endings."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from rollout.errors import InputError, require
from rollout.tasks.formats import rows
from rollout.tasks.formats.rows import Rows
from rollout.tasks.formats.text import bounded_lines, open_text

BLOCK_SIZE = 2**16
_NOT_SPACE = re.compile(r"\S")
_LIST_OF_TASKS = 'save a list of tasks, or one on each line (in pandas, orient="records")'


def read_json_lines(path: Path) -> Rows:
    with open_text(path) as text:
        cursor = _Cursor(text)
        if cursor.take("["):
            yield from _list_items(cursor)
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
            raise _refusal(error, place, line) from None
        if line.count("[") + line.count("{") > rows.MAX_NESTING:
            rows.check_nesting(value, place)
        yield place, value


def _list_items(cursor: "_Cursor") -> Rows:
    number = 0
    while not cursor.take("]"):
        number += 1
        place = f"row {number}"
        value = cursor.take_value(place)
        rows.check_nesting(value, place)
        yield place, value
        if not cursor.take(",") and cursor.peek() != "]":
            raise InputError(f"{place}: not valid JSON: a comma or the list's closing ] must follow this row")
    require(not cursor.peek(), f"row {number}: more text follows the list's closing ]; {_LIST_OF_TASKS}")


def _refusal(error: Exception, place: str, text: str) -> InputError:
    if isinstance(error, RecursionError):
        return rows.too_deep(place)
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{place}: not usable JSON: {error}")
    near = text[max(0, error.pos - 20) : error.pos + 20]
    return InputError(f"{place}: not valid JSON near {near!r}: {error.msg.removesuffix(' at')}")


class _Cursor:
    """Walks a list one value at a time, so that the row limit holds for a list saved on one line."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._block = ""
        self._position = 0

    def peek(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._block, self._position)):
            self._position = len(self._block)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def take_value(self, place: str) -> Any:
        self.peek()
        while True:
            try:
                value, self._position = _DECODER.raw_decode(self._block, self._position)
                return value
            except (ValueError, RecursionError) as error:
                refusal = _refusal(error, place, self._block)
                if not self._may_be_cut_short(error):
                    raise refusal from None
            if len(self._block) - self._position >= rows.MAX_ROW_SIZE:
                raise rows.too_large(place)
            if not self._read_more():
                raise refusal

    def _may_be_cut_short(self, error: Exception) -> bool:
        return isinstance(error, json.JSONDecodeError) and (
            error.msg.startswith("Unterminated") or len(self._block) - error.pos <= len(r"\ud83d\ude00")
        )

    def _read_more(self) -> bool:
        unread = self._block[self._position :]
        # Doubling keeps the time linear, although a long value is parsed again from its start.
        more = self._text.read(min(max(BLOCK_SIZE, len(unread)), rows.MAX_ROW_SIZE - len(unread)))
        self._block, self._position = unread + more, 0
        return bool(more)
