"""Writes a model's safetensors one tensor at a time. The library's own writer needs all of a file's tensors at once."""

import json
import struct
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save
from torch import Tensor

from rollout.transformers_models import INDEX_FILE

# As in `save_pretrained`.
LARGEST_FILE = "50GB"
HEADER_LENGTH = struct.Struct("<Q")


def write_weights(folder: Path, layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes `tensors`, whose shapes and dtypes are known beforehand from `layout`, which may be on the meta device."""
    split = split_state_dict_into_shards_factory(
        dict(layout),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=LARGEST_FILE,
    )
    # Files are replaced and never overwritten, since a model may be mapped from them: even the one being written.
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as partial:
        offsets: dict[str, int] = {}
        for file, names in split.filename_to_tensors.items():
            offsets |= _write_header(Path(partial, file), {name: layout[name] for name in names})
        for name, tensor in tensors:
            # A hole in a file would read as zeros.
            assert (tensor.shape, tensor.dtype) == (layout[name].shape, layout[name].dtype), name
            with Path(partial, split.tensor_to_filename[name]).open("r+b") as output:
                output.seek(offsets.pop(name))
                output.write(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        assert not offsets, sorted(offsets)
        for file in split.filename_to_tensors:
            Path(partial, file).replace(folder / file)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2))


def _write_header(file: Path, layout: Mapping[str, Tensor]) -> dict[str, int]:
    """Starts a file, and returns the place in it of each tensor."""
    entries: dict[str, Any] = {}
    dtype_names = {dtype: _dtype_name(dtype) for dtype in {tensor.dtype for tensor in layout.values()}}
    end = 0
    # The widest first, so that each is aligned.
    for name, tensor in sorted(layout.items(), key=lambda item: -item[1].itemsize):
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": dtype_names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
    header += b" " * (-len(header) % 8)
    data_start = file.write_bytes(HEADER_LENGTH.pack(len(header)) + header)
    return {name: data_start + entry["data_offsets"][0] for name, entry in entries.items()}


def _dtype_name(dtype: torch.dtype) -> str:
    """What the library calls a dtype, from the header that it writes for an empty tensor."""
    return str(json.loads(save({"": torch.empty(0, dtype=dtype)})[HEADER_LENGTH.size :])[""]["dtype"])
