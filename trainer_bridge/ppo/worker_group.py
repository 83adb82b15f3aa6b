"""The workers that shard a model with FSDP2. A single worker is a group too, so there is one code path."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from rollout.errors import require


class WorkerGroup:
    """Sharding and collectives for the trainer's workers. Each must make the same calls, in the same order."""

    def __init__(self, size: int, device: torch.device) -> None:
        require(
            size == 1 or (dist.is_initialized() and dist.get_world_size() == size),
            f"{size} workers need a process each: use RayTrainer",
        )
        self.size = size
        self.device = device
        self.rank = dist.get_rank() if size > 1 else 0
        self._mesh = init_device_mesh(device.type, (size,)) if size > 1 else None

    def place(self, root: nn.Module, layers: Iterable[nn.Module], compute_dtype: torch.dtype) -> None:
        """Moves a model to the device, where each worker keeps only its shard."""
        if self._mesh is None:
            root.to(self.device)
            return
        # Under autocast alone, the backward pass would hold a whole half-precision copy of every layer.
        precision = MixedPrecisionPolicy(compute_dtype, reduce_dtype=torch.float32)
        for layer in layers:
            fully_shard(layer, mesh=self._mesh, mp_policy=precision)
        # The backward pass starts with the head. Gathering it again would add its buffers to the peak of activations.
        fully_shard(root, mesh=self._mesh, reshard_after_forward=False)
        root.register_forward_hook(_reshard_unless_training, always_call=True)

    def backward(self, loss: Tensor) -> None:
        """Accumulates the gradient of the sum of the workers' losses. FSDP alone would take their mean."""
        (loss * self.size).backward()

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums `tensor` over the workers, in place."""
        if self.size > 1:
            total = tensor.to(self.device)
            dist.all_reduce(total)
            tensor.copy_(total)

    def shard(self, whole: Tensor) -> Tensor:
        """A copy in host memory of this worker's shard of `whole`, which every worker has read."""
        if isinstance(whole, DTensor):
            return whole
        if self._mesh is None or not whole.ndim:
            return whole.clone()
        rows = math.ceil(len(whole) / self.size)
        own = whole[self.rank * rows : (self.rank + 1) * rows].to(self.device, copy=True).contiguous()
        stride = torch.empty(whole.shape, device="meta").stride()
        return DTensor.from_local(own, self._mesh, [Shard(0)], shape=whole.shape, stride=stride).cpu()

    def whole(self, tensor: Tensor, matrix_dtype: torch.dtype | None = None) -> Tensor:
        """Gathers a tensor on every worker's device. A matrix is cast first, so that less travels."""
        return full_tensor(cast_matrix(tensor.detach(), matrix_dtype).to(self.device))


def _reshard_unless_training(root: Any, _: object, output: object) -> None:
    if output is None or not torch.is_grad_enabled():
        root.reshard()


def cast_matrix(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype and tensor.ndim > 1 and tensor.is_floating_point() else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(saved: Tensor, weight: Tensor) -> Tensor:
    """This worker's shard of `saved`, sharded like `weight`. Every worker has read it whole, or its own shard."""
    if isinstance(saved, DTensor) or not isinstance(weight, DTensor):
        return saved.to(weight.device)
    return distribute_tensor(saved.to(weight.device), weight.device_mesh, weight.placements, src_data_rank=None)
