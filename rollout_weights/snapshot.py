"""One version of a model's weights in shared memory, in the dtype in which engines take them.

A snapshot is split into shares, so that no process of the trainer holds all of it. Each is overwritten in place by the
next version. Its index names the version only while it is whole, and readers verify every tensor's checksum.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollout_weights.checksums import checksums
from rollout_weights.memory import Handle, HostFile, SharedBytes, TransferError, map_bytes, read_file

ALIGNMENT = 256


class Slot(NamedTuple):
    """A tensor's place in a share. `order` is its place in the whole model."""

    name: str
    dtype: str
    shape: Sequence[int]
    order: int
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize

    def bytes_in(self, data: Tensor) -> Tensor:
        return data[self.offset : self.offset + self.size]

    def tensor_in(self, data: Tensor) -> Tensor:
        return self.bytes_in(data).view(dtype_named(self.dtype)).view(tuple(self.shape))


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise TransferError(f"{name!r} is not a dtype")
    return dtype


def split(slots: Sequence[Slot], count: int) -> list[list[Slot]]:
    """Deals tensors into `count` shares of about the same size, and gives each its offset."""
    shares: list[list[Slot]] = [[] for _ in range(count)]
    sizes = [0] * count
    for slot in sorted(slots, key=lambda slot: -slot.size):
        smallest = sizes.index(min(sizes))
        shares[smallest].append(slot._replace(offset=sizes[smallest]))
        sizes[smallest] += math.ceil(slot.size / ALIGNMENT) * ALIGNMENT
    return shares


class Share:
    """The writer's side of a share.

    Attributes:
        stamp: The name of the version that it holds, or None while it is being written.
        expected: The ordered checksum of each slot's tensor.
    """

    def __init__(self, slots: Sequence[Slot], device: torch.device) -> None:
        self.slots = slots
        self.stamp: str | None = None
        self.expected = [0] * len(slots)
        self._memory = SharedBytes(max((slot.offset + slot.size for slot in slots), default=0), device)
        self.data = self._memory.data
        self._index = HostFile()
        self.handle = self._index.handle
        self.seal(None)

    def seal(self, stamp: str | None) -> None:
        """Tells readers which version this is. None tells them that it is none."""
        if self.data.is_cuda:
            torch.cuda.synchronize(self.data.device)
        self.stamp = stamp
        contents = {"memory": self._memory.handle, "slots": self.slots, "expected": self.expected} if stamp else {}
        self._index.write(json.dumps({"stamp": stamp, **contents}).encode())


class KeptShare:
    """Keeps another process's share in host memory for readers after that has ended, and copies nothing."""

    def __init__(self, handle: Handle) -> None:
        index = json.loads(read_file(handle))
        self._memory, self._index = HostFile(index["memory"]), HostFile()
        self._index.write(json.dumps(index | {"memory": self._memory.handle}).encode())
        self.handle = self._index.handle


class Snapshot:
    """The reader's side: the tensors of the version `stamp`, from the shares with these handles."""

    def __init__(self, handles: Iterable[Handle], stamp: str) -> None:
        self._entries: list[tuple[Slot, Tensor, int]] = []
        for handle in handles:
            index = json.loads(read_file(handle) or "{}")
            if index.get("stamp") != stamp:
                raise TransferError("the shared memory holds another version of the weights by now")
            data = map_bytes(index["memory"])
            slots = (Slot(*fields) for fields in index["slots"])
            self._entries += [(slot, data, own) for slot, own in zip(slots, index["expected"], strict=True)]
        self._entries.sort(key=lambda entry: entry[0].order)
        if [slot.order for slot, _, _ in self._entries] != list(range(len(self._entries))):
            raise TransferError("a share of the weights is missing")

    def verify(self) -> None:
        for slot, data, expected in self._entries:
            if checksums(slot.bytes_in(data)).ordered != expected:
                raise TransferError(f"{slot.name} was damaged on its way: its checksum is not the trainer's")

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for slot, data, _ in self._entries:
            tensor = slot.tensor_in(data)
            # A GPU's mapping is not private.
            yield slot.name, tensor.clone() if tensor.is_cuda else tensor
