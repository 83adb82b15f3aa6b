"""The processes that hold a trainer's tensors, and the functions that run in each of them."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.errors import WeightUpdateError
from rollout_weights.group import Seat, own_seat
from rollout_weights.memory import Handle, TransferError
from rollout_weights.sender import Capture, Sender, slots_of
from rollout_weights.snapshot import Slot
from trainer_bridge.trainer import WeightSource

# Gradients and Adam's moments are yet to come. They take six times a share in bfloat16, and passes need room too.
MOST_OF_FREE_GPU_MEMORY = 0.1


class Workers(Protocol):
    def __call__(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Runs `function(worker, *arguments)` on every worker, and returns their results by rank."""


class _OwnTrainer:
    """A user's trainer, as the only worker."""

    _rank = 0

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def named_weights(self, matrix_dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        yield from self._trainer.named_weights()

    def __call__(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        return [function(self, *arguments)]


def built_in_workers(trainer: WeightSource) -> Workers | None:
    """Those of `PPOTrainer` or `RayTrainer`, unless a subclass exports something else than they hold."""
    is_stock = _comes_with(trainer, "_on_workers", ("save_weights", "load_weights", "named_weights"))
    return getattr(trainer, "_on_workers") if is_stock else None  # noqa: B009


def workers_of(trainer: WeightSource) -> Workers | None:
    """None for a trainer whose weights can be had only from `save_weights`."""
    if workers := built_in_workers(trainer):
        return workers
    return _OwnTrainer(trainer) if _comes_with(trainer, "named_weights", ("save_weights",)) else None


def trains_adapter(trainer: WeightSource) -> bool:
    return bool(getattr(getattr(trainer, "spec", None), "lora_rank", None))


def _comes_with(trainer: object, method: str, others: tuple[str, ...]) -> bool:
    """Whether the trainer has `method`, and nothing has replaced any of `others` since that was defined."""
    for namespace in (getattr(trainer, "__dict__", {}), *map(vars, type(trainer).__mro__)):
        if method in namespace:
            return True
        if any(name in namespace for name in others):
            return False
    return False


def survey(worker: Any, dtype: torch.dtype) -> tuple[list[Slot], Seat]:
    """The model's tensors, and the worker's GPU if they are on one."""
    on_gpu = False

    def tensors() -> Iterator[tuple[str, Tensor]]:
        nonlocal on_gpu
        for name, tensor in worker.named_weights(dtype):
            on_gpu |= tensor.is_cuda
            yield name, tensor

    slots = slots_of(tensors(), dtype)
    return slots, own_seat() if on_gpu else Seat(None, None)


def start_sender(worker: Any, shares: list[list[Slot]], device: str, dtype: torch.dtype) -> str | None:
    """Returns why the share could not be allocated, if so. The sender lasts as long as the worker, or until another."""
    stop_sender(worker)
    slots = shares[worker._rank]
    try:
        if device == "cuda":
            _require_room_on_gpu(sum(slot.size for slot in slots))
        worker._sender = Sender(slots, torch.device(device), dtype)
    except (RuntimeError, OSError, TransferError) as error:
        return str(error).partition("\n")[0]
    return None


def _require_room_on_gpu(size: int) -> None:
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if size > MOST_OF_FREE_GPU_MEMORY * free:
        raise TransferError(
            f"a copy would take {size / 2**30:.3g} of the {free / 2**30:.3g} GiB that training has left"
        )


def stop_sender(worker: Any) -> None:
    if sender := vars(worker).pop("_sender", None):
        sender.leave()


def capture(worker: Any, stamp: str, with_deltas: bool) -> Capture:
    sender: Sender = worker._sender
    try:
        return sender.capture(worker.named_weights(sender.engine_dtype), stamp, with_deltas)
    except TransferError as error:
        raise WeightUpdateError(str(error)) from None


def move_to_host(worker: Any) -> Handle:
    handle: Handle = worker._sender.move_to_host()
    return handle


def location(worker: Any) -> str:
    import ray

    return str(ray.util.get_node_ip_address())


def join(worker: Any, meeting: Any) -> str | None:
    failure: str | None = worker._sender.join(meeting, worker._rank)
    return failure


def send(worker: Any, plans: Any) -> str | None:
    failure: str | None = worker._sender.send(plans)
    return failure
