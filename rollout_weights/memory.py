"""Memory that other processes of this machine can map: in the host, or on a GPU through CUDA IPC.

A handle is plain JSON. Host memory has no name in any folder, so it needs no room in /dev/shm, and ends with its
process, however that ends.
"""

import mmap
import os
import secrets
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Handle = dict[str, Any]
NAME_PREFIX = "rollout-weights-"

# By GPU and size. torch frees a block that it has shared only if that was mapped exactly once, so these are reused.
_spare_on_gpus: dict[tuple[int, int], list[tuple[Tensor, Handle]]] = defaultdict(list)


class TransferError(Exception):
    """Weights did not arrive whole."""


class HostFile:
    """A new file in memory, or the `existing` one, which then lasts as long as this too."""

    def __init__(self, existing: Handle | None = None) -> None:
        if not hasattr(os, "memfd_create"):
            raise TransferError("only Linux can share memory this way")
        name = existing["name"] if existing else NAME_PREFIX + secrets.token_hex(8)
        self.descriptor = os.open(_path_of(existing), os.O_RDONLY) if existing else os.memfd_create(name)
        weakref.finalize(self, os.close, self.descriptor)
        self.handle: Handle = {"pid": os.getpid(), "descriptor": self.descriptor, "name": name}

    def write(self, content: bytes) -> None:
        with open(self.descriptor, "wb", closefd=False) as file:
            file.truncate(file.seek(0))
            file.write(content)


class SharedBytes:
    """`size` bytes on `device`, as the tensor `data`. Others map them with `map_bytes(handle)`."""

    def __init__(self, size: int, device: torch.device) -> None:
        size = max(size, 1)
        if device.type == "cuda":
            spare = _spare_on_gpus[torch.cuda.current_device(), size]
            self.data, self.handle = spare.pop() if spare else _share_on_gpu(size)
            weakref.finalize(self, spare.append, (self.data, self.handle))
        else:
            self._file = HostFile()
            os.ftruncate(self._file.descriptor, size)
            self.data = torch.frombuffer(mmap.mmap(self._file.descriptor, size), dtype=torch.uint8)
            self.handle = self._file.handle


def _share_on_gpu(size: int) -> tuple[Tensor, Handle]:
    data = torch.zeros(size, dtype=torch.uint8, device="cuda")
    _, *fields = data.untyped_storage()._share_cuda_()
    fields = [{"hex": field.hex()} if isinstance(field, bytes) else field for field in fields]
    return data, {"gpu": gpu_uuid(data.device.index), "fields": fields}


def gpu_uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def visible_gpus() -> list[str]:
    """The UUIDs of this process's GPUs, by index. Each process numbers them in its own way."""
    return [gpu_uuid(index) for index in range(torch.cuda.device_count())]


def read_file(handle: Handle) -> bytes:
    return _path_of(handle).read_bytes()


def map_bytes(handle: Handle) -> Tensor:
    if "gpu" not in handle:
        with _path_of(handle).open("rb") as file:
            # A private mapping, since some loaders change what they are given in place.
            return torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=torch.uint8)
    if handle["gpu"] not in (gpus := visible_gpus()):
        raise TransferError("the weights are on a GPU that this engine does not see")
    torch.cuda.init()
    fields = [bytes.fromhex(field["hex"]) if isinstance(field, dict) else field for field in handle["fields"]]
    storage = torch.UntypedStorage._new_shared_cuda(gpus.index(handle["gpu"]), *fields)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _path_of(handle: Handle) -> Path:
    path = Path(f"/proc/{int(handle['pid'])}/fd/{int(handle['descriptor'])}")
    try:
        # On another machine, the same numbers name some other file.
        if handle["name"].startswith(NAME_PREFIX) and str(path.readlink()) == f"/memfd:{handle['name']} (deleted)":
            return path
    except OSError:
        pass
    raise TransferError(
        "the memory with the weights is out of reach: its process has ended, or belongs to another machine, "
        "container or user"
    )
