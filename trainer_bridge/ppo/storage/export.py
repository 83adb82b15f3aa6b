"""Writes a model in the form of the checkpoint that it was read from, which is the one that engines started on.

`save_pretrained` alone rewrites the config, and leaves out what the model does not hold: a vision tower that was
removed, the layers for multi-token prediction, and a tied head that the checkpoint stored all the same.
"""

import contextlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollout.model import WEIGHT_FILES, local_folder, read_model_config
from rollout.transformers_models import stored_tensors
from trainer_bridge.ppo.storage.weight_files import write_weights
from trainer_bridge.ppo.worker_group import WorkerGroup, cast_matrix

# A model's own code, and the settings without which engines do not start a vision model.
COMPANION_FILES = ("*.py", "*processor_config.json")
LAYER = re.compile(r".*?\.\d+\.")

log = logging.getLogger(__name__)


class _Part(NamedTuple):
    """Weights that are gathered and converted together, as the model holds them and as they are exported."""

    held: dict[str, Tensor]
    exported: dict[str, Tensor]

    def keeps_matrices(self) -> bool:
        """Whether no matrix becomes vectors, as the experts' stacked biases may. Conversions only move values."""
        before, after = (sum(own.numel() for own in side.values() if own.ndim < 2) for side in self)
        return before == after


class Exporter:
    """Exports `model`, which was read from `source`, with the weights of the `towers` that were removed from it."""

    def __init__(self, source: str, model: Any, towers: Mapping[str, Tensor], worker_group: WorkerGroup) -> None:
        self._model = model
        self._worker_group = worker_group
        self._towers = {name: worker_group.shard(weight) for name, weight in towers.items()}
        needs_companions = "auto_map" in read_model_config(source) or towers
        folder = local_folder(source, WEIGHT_FILES + COMPANION_FILES if needs_companions else WEIGHT_FILES)
        self._config = _in_float32(read_model_config(str(folder)))
        # Everything is read now, because the folder may be another run's checkpoint, which that run deletes.
        self._files = {file.name: file.read_bytes() for pattern in COMPANION_FILES for file in folder.glob(pattern)}
        self._stored = stored_tensors(folder)
        # A tied weight goes by the first of its names, which `_ties` has for each of the others.
        first_names = {weight: name for name, weight in model.named_parameters()}
        parameters = model.named_parameters(remove_duplicate=False)
        self._ties = {name: first_names[weight] for name, weight in parameters if name != first_names[weight]}
        held = _on_meta(model.state_dict() | self._towers)
        exported = self._renamed(held)
        untied = self._renamed({name: held[name] for name in held.keys() - self._ties.keys()})
        self._unused: dict[str, Tensor] = {}
        if self._stored and (renamed := sorted(untied.keys() - self._stored.keys())):
            # Then the stored tensors that seem unused may be the starting values of trained ones.
            log.warning("Exports name tensors as transformers does, such as %s, and not as %s does", renamed[0], source)
        else:
            for name in sorted(self._stored.keys() - exported.keys()):
                with safe_open(folder / self._stored[name], "pt") as weights:
                    self._unused[name] = worker_group.shard(weights.get_tensor(name))
        left_out = (exported.keys() - untied.keys() - self._stored.keys()) | set(model._keys_to_ignore_on_save or ())
        self._layout = {name: own for name, own in (exported | _on_meta(self._unused)).items() if name not in left_out}
        self._parts = [part for part in self._split(held, exported) if part.exported.keys() - left_out]

    def tensors(self, weights: Mapping[str, Tensor], matrix_dtype: torch.dtype | None) -> Iterator[tuple[str, Tensor]]:
        """The export's tensors, whole and on every worker, from the model's own sharded `weights`."""
        held = {**weights, **self._towers, **{name: weights[own] for name, own in self._ties.items()}}
        for part in self._parts:
            early_dtype = matrix_dtype if part.keeps_matrices() else None
            whole = self._renamed({name: self._worker_group.whole(held[name], early_dtype) for name in part.held})
            for name in filter(self._layout.__contains__, part.exported):
                yield name, cast_matrix(whole.pop(name), matrix_dtype).contiguous()
        for name in filter(self._layout.__contains__, self._unused):
            yield name, self._worker_group.whole(self._unused[name], matrix_dtype)

    def write(self, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
        self._model.save_pretrained(folder, state_dict={}, save_original_format=False)
        write_weights(folder, self._layout, tensors)
        (folder / "config.json").write_text(json.dumps(self._config, indent=2))
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def _split(self, held: dict[str, Tensor], exported: dict[str, Tensor]) -> list[_Part]:
        """Splits the weights into layers, provided that converting each alone gives what converting them all does."""
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in held.items():
            layers[layer[0] if (layer := LAYER.match(name)) else name.rsplit(".", 2)[0]][name] = weight
        # A conversion that lacks one of its inputs may fail in any way.
        with contextlib.suppress(Exception):
            parts = [_Part(layer, self._renamed(layer)) for layer in layers.values()]
            shapes = sorted((name, own.shape) for part in parts for name, own in part.exported.items())
            if shapes == sorted((name, own.shape) for name, own in exported.items()):
                return parts
        log.warning("This model's checkpoint joins weights of several layers, so an export gathers them all at once")
        return [_Part(held, exported)]

    def _renamed(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undoes what transformers did when it loaded them: renaming, joining experts, and adding a prefix."""
        prefix = f"{self._model.base_model_prefix}."
        return {
            bare if name not in self._stored and (bare := name.removeprefix(prefix)) in self._stored else name: weight
            for name, weight in revert_weight_conversion(self._model, weights).items()
        }


def _on_meta(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: torch.empty(own.shape, dtype=own.dtype, device="meta") for name, own in weights.items()}


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """A config that names the precision of the trainer's weights, so that transformers loads them unrounded."""
    nested = {key: _in_float32(value) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: "float32" for key in ("dtype", "torch_dtype") if config.get(key)}
