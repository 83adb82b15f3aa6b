"""Writes a model in the form of the checkpoint that it was read from, which is the one that engines started on.

`save_pretrained` alone rewrites the config, and leaves out what the model does not hold: a vision tower that was
removed, the layers for multi-token prediction, and a tied head that the checkpoint stored all the same.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollout.model import WEIGHT_FILES, local_folder, read_model_config
from rollout.transformers_models import stored_tensors

# A model's own code, and the settings without which engines do not start a vision model.
COMPANION_FILES = ("*.py", "*processor_config.json")

log = logging.getLogger(__name__)


class Exporter:
    """Exports `model`, which was read from `source`, with the weights of the `towers` that were removed from it."""

    def __init__(self, source: str, model: Any, towers: Mapping[str, Tensor]) -> None:
        self._model = model
        self._towers = towers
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
        held = {name: weight.to("meta") for name, weight in (model.state_dict() | towers).items()}
        names = self._renamed(held).keys()
        self._tied_names = names - self._renamed({name: held[name] for name in held.keys() - self._ties.keys()}).keys()
        self._unused: dict[str, Tensor] = {}
        if self._stored and (renamed := sorted(names - self._tied_names - self._stored.keys())):
            # Then the stored tensors that seem unused may be the starting values of trained ones.
            log.warning("Exports name tensors as transformers does, such as %s, and not as %s does", renamed[0], source)
        else:
            for name in self._stored.keys() - names:
                with safe_open(folder / self._stored[name], "pt") as weights:
                    self._unused[name] = weights.get_tensor(name)

    def write(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        tensors = self._renamed({**weights, **self._towers, **{name: weights[own] for name, own in self._ties.items()}})
        for name in self._tied_names:
            if name in self._stored:
                tensors[name] = tensors[name].clone()
            else:
                del tensors[name]
        self._model.save_pretrained(folder, state_dict=tensors | self._unused, save_original_format=False)
        (folder / "config.json").write_text(json.dumps(self._config, indent=2))
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def _renamed(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Undoes what transformers did when it loaded them: renaming, joining experts, and adding a prefix."""
        prefix = f"{self._model.base_model_prefix}."
        return {
            bare if name not in self._stored and (bare := name.removeprefix(prefix)) in self._stored else name: weight
            for name, weight in revert_weight_conversion(self._model, weights).items()
        }


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """A config that names the precision of the trainer's weights, so that transformers loads them unrounded."""
    nested = {key: _in_float32(value) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: "float32" for key in ("dtype", "torch_dtype") if config.get(key)}
