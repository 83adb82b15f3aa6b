"""Sparse deltas: of a piece of memory, only the 16-bit values that have changed.

A step at a usual learning rate changes about one bfloat16 weight in a hundred. A delta holds each new value, its place
in a block of 255 as one byte, and a count for each block. It sets bits and adds nothing, so no error builds up.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BUCKET_BYTES = 64 * 2**20
BLOCK_VALUES = 255
# So that any piece of a bucket can be viewed as 16-bit values.
PIECE_ALIGNMENT = 2


class Piece(NamedTuple):
    """`size` bytes of a share, which travel as a delta with this many `changes`, or whole if that is None."""

    offset: int
    size: int
    changes: int | None = None

    @property
    def blocks(self) -> int:
        return math.ceil(self.size / 2 / BLOCK_VALUES)

    @property
    def sent_bytes(self) -> int:
        size = self.size if self.changes is None else self.changes and 3 * self.changes + self.blocks
        return size + -size % PIECE_ALIGNMENT

    def bytes_in(self, data: Tensor) -> Tensor:
        return data[self.offset : self.offset + self.size]


def whole_pieces(offset: int, size: int) -> list[Piece]:
    return [Piece(offset + start, min(BUCKET_BYTES, size - start)) for start in range(0, size, BUCKET_BYTES)]


def buckets(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Groups the pieces that have something to send, with at most BUCKET_BYTES in a group."""
    bucket: list[Piece] = []
    size = 0
    for piece in pieces:
        if size + piece.sent_bytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        if piece.sent_bytes:
            bucket.append(piece)
            size += piece.sent_bytes
    if bucket:
        yield bucket


def encode(piece: Piece, old: Tensor, new: Tensor) -> tuple[Piece, Tensor | None]:
    """The delta between the piece's `old` and `new` bytes, or the piece as it is if that would be no smaller."""
    values = new.view(torch.int16)
    is_changed = old.view(torch.int16) != values
    sparse = piece._replace(changes=int(is_changed.count_nonzero()))
    if sparse.sent_bytes >= piece.sent_bytes:
        return piece, None
    places = is_changed.nonzero()[:, 0]
    counts = torch.bincount(places // BLOCK_VALUES, minlength=piece.blocks)
    return sparse, torch.cat([values[places].view(torch.uint8), (places % BLOCK_VALUES).byte(), counts.byte()])


def apply(piece: Piece, sent: Tensor, data: Tensor) -> None:
    """Writes what was sent for a piece into its share's `data`."""
    target = piece.bytes_in(data)
    if piece.changes is None:
        target.copy_(sent[: piece.size])
        return
    sizes = [2 * piece.changes, piece.changes, piece.blocks]
    values, places, counts = sent[: sum(sizes)].to(data.device).split(sizes)
    blocks = torch.repeat_interleave(counts.long())
    target.view(torch.int16)[blocks * BLOCK_VALUES + places] = values.view(torch.int16)
