"""What runs in each of the trainer's workers: it keeps a share of the snapshot, and broadcasts it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout_weights import delta
from rollout_weights.checksums import Totals, bytes_of, checksums, name_of, totals_of
from rollout_weights.delta import Piece
from rollout_weights.group import Member
from rollout_weights.memory import Handle, TransferError
from rollout_weights.snapshot import Share, Slot, dtype_named

Tensors = Iterable[tuple[str, Tensor]]


class Capture(NamedTuple):
    """A share with a new version in it. `pieces` lead there from the version `base`."""

    handle: Handle
    expected: list[int]
    totals: dict[str, Totals]
    base: str | None
    pieces: list[Piece]


def slots_of(tensors: Tensors, matrix_dtype: torch.dtype) -> list[Slot]:
    """Matrices travel in the engine's dtype. Vectors keep their own: engines hold some of them in float32."""
    return [
        Slot(name, name_of(matrix_dtype if own.ndim > 1 and own.is_floating_point() else own.dtype), own.shape, order)
        for order, (name, own) in enumerate(tensors)
    ]


class Sender(Member):
    def __init__(self, slots: Sequence[Slot], device: torch.device, engine_dtype: torch.dtype) -> None:
        super().__init__()
        self.engine_dtype = engine_dtype
        self._share = Share(slots, device)
        self._deltas: dict[Piece, Tensor] = {}

    def capture(self, tensors: Tensors, stamp: str, with_deltas: bool) -> Capture:
        """Overwrites the share with its part of `tensors`, which are all of the model's."""
        share, base = self._share, self._share.stamp if with_deltas else None
        share.seal(None)
        self._deltas.clear()
        wanted = {slot.name: (index, slot) for index, slot in enumerate(share.slots)}
        totals, pieces, faults = {}, [], []
        # To the end whatever happens, since the other workers gather in step with this one.
        for name, tensor in tensors:
            index, slot = wanted.pop(name, (0, None))
            if slot and tuple(tensor.shape) != tuple(slot.shape):
                faults.append(name)
            elif slot:
                tensor = tensor.detach().to(dtype_named(slot.dtype))
                sums = checksums(tensor)
                share.expected[index], totals[name] = sums.ordered, totals_of(tensor, self.engine_dtype, sums)
                pieces += self._write(slot, bytes_of(tensor), as_delta=bool(base) and tensor.itemsize == 2)
        if faults := [*faults, *wanted]:
            raise TransferError(f"the trainer's {faults[0]} is missing, or has another shape than at the start")
        share.seal(stamp)
        return Capture(share.handle, share.expected, totals, base, pieces)

    def send(self, plans: Sequence[Sequence[Piece]]) -> str | None:
        """Takes part in the broadcast of each worker's pieces, by rank."""
        with self._failures() as failures:
            group = self._joined()
            for root, pieces in enumerate(plans):
                for bucket in delta.buckets(pieces):
                    sizes = [piece.sent_bytes for piece in bucket]
                    data = torch.empty(sum(sizes), dtype=torch.uint8, device=group.device)
                    for piece, part in zip(bucket, data.split(sizes), strict=True) if root == group.rank else ():
                        sent = piece.bytes_in(self._share.data) if piece.changes is None else self._deltas[piece]
                        part[: len(sent)] = sent
                    group.broadcast(data, root)
        return failures[0] if failures else None

    def move_to_host(self) -> Handle:
        old, self._share = self._share, Share(self._share.slots, torch.device("cpu"))
        self._share.data.copy_(old.data)
        self._share.expected = old.expected
        self._share.seal(old.stamp)
        return self._share.handle

    def _write(self, slot: Slot, new: Tensor, as_delta: bool) -> list[Piece]:
        pieces = []
        for piece in delta.whole_pieces(slot.offset, slot.size):
            old = piece.bytes_in(self._share.data)
            part = new[piece.offset - slot.offset :][: piece.size]
            if as_delta:
                piece, encoded = delta.encode(piece, old, part := part.to(old.device))
                if encoded is not None:
                    self._deltas[piece] = encoded
            old.copy_(part)
            pieces.append(piece)
        return pieces
