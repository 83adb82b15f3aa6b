"""Opens text files, and reads their lines within the limits."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rollout.errors import InputError
from rollout.tasks.formats import rows


def read_text(path: Path) -> str:
    """Reads a text file in UTF-8, or in UTF-16 with the byte order mark that Windows tools write."""
    with open_text(path) as text:
        return text.read()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a text file, gzipped or not. Every kind of line end is read as a newline, in quoted CSV values too."""
    if is_gzip(path):
        _check_expansion(path)
    with gzip.open(path) if is_gzip(path) else path.open("rb") as data:
        is_utf16 = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8-sig")
        try:
            yield text
        except UnicodeDecodeError as error:
            # The error holds the block that was read last, and its own offset in that block.
            line = _line_at(data, data.tell() - len(error.object) + error.start)
            raise InputError(f"line {line}: the text is not valid {error.encoding}; save the file as UTF-8") from None


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def bounded_lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(rows.MAX_ROW_SIZE + 1), ""), 1):
        if len(line) > rows.MAX_ROW_SIZE:
            raise rows.too_large(f"line {number}")
        yield line


def _line_at(data: io.BufferedIOBase, offset: int) -> int:
    data.seek(0)
    return 1 + sum(block.count(b"\n") for block in iter(lambda: data.read(min(2**20, offset - data.tell())), b""))


def _check_expansion(path: Path) -> None:
    """Refuses a gzip bomb, in a separate pass that keeps nothing: its rows would fill the memory."""
    size, limit = 0, rows.size_limit(path.stat().st_size)
    with gzip.open(path) as unpacked:
        while block := unpacked.read(2**20):
            values = len(block) - len(block.translate(None, b",;\t[{"))
            size += rows.expanded_size(len(block), values, max(map(block.count, (b"\n", b"\r", b"{"))))
            if size > limit:
                raise rows.expands_too_much("unpack it first")
