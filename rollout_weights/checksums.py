"""Checksums of a tensor's bits, at the speed of one pass over its memory, on any device."""

from typing import NamedTuple

import torch
from torch import Tensor

WORD_BYTES = 8
ROW_WORDS = 512
MODULUS = 2**64
# A tensor's total in each dtype in which an engine may hold it.
Totals = dict[str, int]


class Checksums(NamedTuple):
    """Sums of a tensor's 64-bit words, which wrap around.

    Attributes:
        total: The plain sum. Those of parts add up to that of the whole, so it survives joining and sharding.
        ordered: A sum that also changes when rows of words change places.
    """

    total: int
    ordered: int


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def checksums(tensor: Tensor) -> Checksums:
    data = bytes_of(tensor)
    if data.storage_offset() % WORD_BYTES:
        data = data.clone()
    row_bytes = ROW_WORDS * WORD_BYTES
    whole = len(data) // row_bytes * row_bytes
    last_row = data.new_zeros(row_bytes)
    last_row[: len(data) - whole] = data[whole:]
    parts = (data[:whole], last_row) if whole else (last_row,)
    rows = torch.cat([part.view(torch.int64).view(-1, ROW_WORDS).sum(1) for part in parts])
    # Odd factors lose no bit.
    factors = torch.arange(1, 2 * len(rows), 2, device=rows.device)
    total, ordered = torch.stack([rows.sum(), (rows * factors).sum()]).tolist()
    return Checksums(total % MODULUS, ordered % MODULUS)


def totals_of(tensor: Tensor, engine_dtype: torch.dtype, known: Checksums | None = None) -> Totals:
    """`known` are the tensor's own checksums, if they are at hand."""
    totals = {name_of(tensor.dtype): (known or checksums(tensor)).total}
    if tensor.is_floating_point() and tensor.dtype != engine_dtype:
        totals[name_of(engine_dtype)] = checksums(tensor.to(engine_dtype)).total
    return totals
