"""Checksums of a whole Parquet file, kept in its footer.

Parquet's own cover the data of pages, but neither their headers nor the footer, which say what the data mean.
The footer has one to itself, which is quick to check: a damaged footer can crash the process that parses it.
"""

import os
import re
import zlib
from pathlib import Path
from typing import BinaryIO

_LABEL, _DIGITS = b"rollout-crc32:", 8
# What the writer adds to the footer's metadata, for `seal` to fill in: the body's checksum, then the footer's.
BLANK_CHECKSUMS = {b"rollout.checksum": _LABEL + b"0" * 2 * _DIGITS}
TAIL_BYTES = 1 << 16
CHUNK_BYTES = 1 << 20


class Checksums:
    """Those of an open file. One that has none passes every check."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        start = file.seek(max(0, self._size - TAIL_BYTES))
        tail = file.read()
        # Found without parsing the footer, where damage could hide them.
        found = list(re.finditer(_LABEL + rb"([0-9a-f]{8})([0-9a-f]{8})", tail))
        self._saved = found[-1].groups() if found else None
        self._offset = start + found[-1].start(1) if found else 0
        # A Parquet file ends with its footer's length and four letters.
        self._footer = max(0, self._size - 8 - int.from_bytes(tail[-8:-4], "little"))

    def check_body(self) -> None:
        self._require(not self._saved or self._saved[0] == self._of_body())

    def check_footer(self) -> None:
        self._require(not self._saved or self._saved[1] == self._of_footer())

    def fill_in(self) -> None:
        assert self._saved
        # In this order, since the footer's covers the body's.
        for offset, compute in ((self._offset, self._of_body), (self._offset + _DIGITS, self._of_footer)):
            checksum = compute()
            self._file.seek(offset)
            self._file.write(checksum)

    def _of_body(self) -> bytes:
        return self._crc((0, self._footer))

    def _of_footer(self) -> bytes:
        return self._crc((self._footer, self._offset + _DIGITS), (self._offset + 2 * _DIGITS, self._size))

    def _crc(self, *spans: tuple[int, int]) -> bytes:
        crc = 0
        for start, end in spans:
            self._file.seek(start)
            for position in range(start, end, CHUNK_BYTES):
                crc = zlib.crc32(self._file.read(min(CHUNK_BYTES, end - position)), crc)
        return b"%08x" % crc

    @staticmethod
    def _require(matches: bool) -> None:
        if not matches:
            raise OSError("it is damaged, as its checksum shows")


def seal(path: Path) -> None:
    """Fills in the checksums of a file that was written with `BLANK_CHECKSUMS`."""
    with path.open("r+b") as file:
        Checksums(file).fill_in()
