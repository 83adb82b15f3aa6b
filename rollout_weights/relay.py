"""What runs once on each node that has engines: it keeps a copy of the snapshot, which those engines map."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rollout_weights import delta
from rollout_weights.checksums import checksums
from rollout_weights.delta import Piece
from rollout_weights.group import Member
from rollout_weights.memory import Handle
from rollout_weights.snapshot import Share, Slot


class Receipt(NamedTuple):
    """The outcome of a broadcast. The tensors in `wrong` are not the trainer's, and are needed whole."""

    failure: str | None
    wrong: list[str]


class Relay(Member):
    def __init__(self, slots_by_worker: Sequence[Sequence[Slot]]) -> None:
        super().__init__()
        self._shares = [Share(slots, torch.device("cpu")) for slots in slots_by_worker]

    def handles(self) -> list[Handle]:
        return [share.handle for share in self._shares]

    def stamp(self) -> str | None:
        return self._shares[-1].stamp

    def receive(self, plans: Sequence[Sequence[Piece]], expected: Sequence[list[int]], stamp: str) -> Receipt:
        """Receives each worker's pieces, by rank. The copy is the version `stamp` only if every checksum then holds."""
        # One that is up to date only passes the buckets on: its engines may be reading.
        is_needed = self.stamp() != stamp
        for share in self._shares if is_needed else ():
            share.seal(None)
        with self._failures() as failures:
            group = self._joined()
            for root, pieces in enumerate(plans):
                for bucket in delta.buckets(pieces):
                    sizes = [piece.sent_bytes for piece in bucket]
                    group.broadcast(data := torch.empty(sum(sizes), dtype=torch.uint8, device=group.device), root)
                    for piece, sent in zip(bucket, data.split(sizes), strict=True) if is_needed else ():
                        delta.apply(piece, sent, self._shares[root].data)
        if failures or not is_needed:
            return Receipt(failures[0] if failures else None, [])
        wrong = [
            slot.name
            for share, sums in zip(self._shares, expected, strict=True)
            for slot, own in zip(share.slots, sums, strict=True)
            if checksums(slot.bytes_in(share.data)).ordered != own
        ]
        for share, sums in zip(self._shares, expected, strict=True) if not wrong else ():
            share.expected = sums
            share.seal(stamp)
        return Receipt(None, wrong)
