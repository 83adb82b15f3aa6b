"""What every reader yields, and the limits that all of them keep."""

from collections.abc import Iterator
from typing import Any

from rollout.errors import InputError

# A row's place in its file, such as "line 3", and its value.
Rows = Iterator[tuple[str, Any]]

# Characters in a text file, bytes in a table. Rows that carry a program's test cases reach tens of millions.
MAX_ROW_SIZE = 100_000_000
# Tasks are later copied and saved by recursion, which Python allows about 1,000 levels.
MAX_NESTING = 100
# Tasks shrink about 5 times, or 50 with a long shared prompt. One repeated character shrinks 1,000 times.
MAX_EXPANSION = 200
EXPANSION_CHECK_BYTES = 100_000_000
# Even an empty row or value takes memory, and millions of them compress to nothing.
ROW_BYTES = 100
VALUE_BYTES = 16


def expanded_size(text_bytes: int, values: int, rows: int) -> int:
    return text_bytes + VALUE_BYTES * values + ROW_BYTES * rows


def size_limit(compressed_bytes: int) -> int:
    """The largest `expanded_size` that is read from a compressed file."""
    return max(EXPANSION_CHECK_BYTES, MAX_EXPANSION * compressed_bytes)


def expands_too_much(fix: str) -> InputError:
    return InputError(f"it expands over the limit of {MAX_EXPANSION} times its size; if that is right, {fix}")


def too_large(place: str) -> InputError:
    return InputError(
        f"{place}: a row is over the limit of {MAX_ROW_SIZE:,} characters; "
        "look for a missing line end or quote, or keep large values in files of their own"
    )


def too_deep(place: str) -> InputError:
    return InputError(f"{place}: values are nested over the limit of {MAX_NESTING} levels; store deep ones as text")


def check_nesting(value: object, place: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(place)
