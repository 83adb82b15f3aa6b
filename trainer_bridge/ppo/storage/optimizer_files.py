"""The optimizer's state on disk, through `torch.distributed.checkpoint`: each worker writes and reads only its shard.

Its Hugging Face storage is used because the default one pickles. Each file's header has the place of its pieces in the
whole tensors, so any number of workers can read them. Each acts alone, since the library's collectives pickle too.
"""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader, HuggingFaceStorageWriter
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

from rollout.errors import InputError, require
from trainer_bridge.ppo.policy import text_only_name
from trainer_bridge.ppo.worker_group import WorkerGroup

SHARDS_FOLDER = "trainer/optimizer"
FORMAT_1_FILE = "trainer/optimizer.safetensors"
# A file is put together in memory, so a worker writes several, unless they would be small.
FILES_PER_WORKER = 16
SMALLEST_FILE_BYTES = 2**22

# For each weight's name, its moments and its count of steps.
State = dict[str, dict[str, Tensor]]


class _ShardWriter(HuggingFaceStorageWriter):
    """Names its files by `rank`. Without collectives, the library takes every worker for the first."""

    def __init__(self, folder: Path, files: dict[str, int], rank: int) -> None:
        super().__init__(str(folder), files, save_distributed=True)
        self._shard = {"shard_index": rank + 1}

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        (plan,) = super().prepare_global_plan(plans)
        return [dataclasses.replace(plan, storage_data=plan.storage_data | self._shard)]


def save_optimizer(folder: Path, state: State, worker_group: WorkerGroup) -> list[str]:
    """Returns the tensors' names. Without them, a lost file would look like weights that never had a gradient."""
    tensors = {f"{name}/{key}": value for name, own in state.items() for key, value in own.items()}
    sizes = [tensor.numel() * tensor.itemsize for tensor in tensors.values()]
    per_file = max(sum(sizes) // FILES_PER_WORKER, SMALLEST_FILE_BYTES * worker_group.size)
    files = {name: 1 + end // per_file for name, end in zip(tensors, itertools.accumulate(sizes), strict=True)}
    own = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor) or not worker_group.rank}
    with _plain_errors():
        save(own, storage_writer=_ShardWriter(folder / SHARDS_FOLDER, files, worker_group.rank), no_dist=True)
    return list(tensors)


def read_optimizer(folder: Path, names: list[str] | None, weights: Mapping[str, Tensor]) -> State:
    """Reads the state of `weights` into host memory, sharded as they are. Format 1 has no `names`."""
    if names == []:
        return {}
    needed = SHARDS_FOLDER if names else FORMAT_1_FILE
    require((folder / needed).exists(), f"the checkpoint {folder} lacks {needed}: restore it")
    reader = HuggingFaceStorageReader(str(folder / needed if names else (folder / needed).parent))
    try:
        saved: dict[str, Any] = reader.read_metadata().state_dict_metadata
    except SafetensorError as error:
        raise InputError(f"{folder / needed} is damaged ({error}): restore it") from None
    own_names = {text_only_name(name): name for name in weights} | {name: name for name in weights}
    state: State = {}
    tensors = {}
    for full_name in names or saved:
        name, _, key = full_name.rpartition("/")
        require(name in own_names, f"{folder} holds another model: its optimizer has {name}")
        weight = weights[own_names[name]].detach()
        tensor = torch.zeros(()) if key == "step" else torch.zeros_like(weight, device="cpu")
        # The library would leave a missing piece as it is.
        found = sum(math.prod(chunk.sizes) for chunk in saved[full_name].chunks) if full_name in saved else 0
        require(
            found == tensor.numel() and saved[full_name].size == tensor.shape,
            f"the checkpoint {folder} lacks some of the optimizer's {full_name}: restore all of {SHARDS_FOLDER}",
        )
        tensors[full_name] = state.setdefault(own_names[name], {})[key] = tensor
    with _plain_errors():
        load(tensors, storage_reader=reader, no_dist=True)
    return state


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises the first worker's own error. The library's wrapper is no `Exception`, so nothing would handle it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except CheckpointException as wrapper:
            raise next(iter(wrapper.failures.values()))[0] from None
