"""Gives a checkpoint with tied embeddings an output head of its own.

On a CPU, vLLM keeps a packed copy of a tied head, which a reload leaves as it is. It reloads untied ones correctly.
"""

import json
from pathlib import Path
from typing import Any

from rollout.errors import InputError
from rollout.model import read_model_config
from rollout.transformers_models import INDEX_FILE, skeleton_of, stored_tensors

HEAD_FILE = "untied-head.safetensors"


def tied_names(model: str, trust_remote_code: bool = False) -> dict[str, str]:
    """Maps the name of each tied weight of `model` to the name of the weight whose values it shares.

    Where transformers renames them as it loads, as for Gemma 3, both pairs are there: a checkpoint may use either.
    """
    if all(section.get("tie_word_embeddings") is False for section in _sections(read_model_config(model))):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    try:
        skeleton = skeleton_of(model, trust_remote_code)
    except InputError as error:
        raise InputError(f"{error}. If only the engine knows this model, set untie_embeddings=false") from error

    def stored_name(name: str) -> str:
        return str(next(iter(revert_weight_conversion(skeleton, {name: skeleton.get_parameter(name)}))))

    ties: dict[str, str] = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    return {stored_name(name): stored_name(shared) for name, shared in ties.items()} | ties


def write_untied(source: Path, target: Path, ties: dict[str, str]) -> None:
    """Fills the empty folder `target` with links to `source`'s files, and copies of the tied weights."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    files = stored_tensors(source)
    # Some checkpoints leave out the base model's prefix.
    stored = {name: key for name, shared in ties.items() for key in (shared.partition(".")[2], shared) if key in files}
    if ties and not stored:
        raise InputError(
            f"{source} has no weight {' or '.join(ties.values())} in safetensors form: set untie_embeddings=false. "
            "If it is a hub model that does have them, the download failed: try again when the hub answers"
        )
    heads = {}
    for name in stored.keys() - files.keys():
        with safe_open(source / files[stored[name]], "pt") as weights:
            heads[name] = weights.get_tensor(stored[name])
    if heads:
        save_file(heads, target / HEAD_FILE, {"format": "pt"})
    links = {name: _link_name(file) for name, file in files.items()}
    index = {"metadata": {}, "weight_map": links | dict.fromkeys(heads, HEAD_FILE)}
    (target / INDEX_FILE).write_text(json.dumps(index))

    config = read_model_config(str(source))
    for section in _sections(config):
        section["tie_word_embeddings"] = False
    (target / "config.json").write_text(json.dumps(config))
    for file in source.iterdir():
        link = target / _link_name(file.name)
        if file.is_file() and not link.exists():
            link.symlink_to(file.absolute())


def _link_name(file: str) -> str:
    # transformers ignores the index when there is a file of this name.
    return "model-body.safetensors" if file == "model.safetensors" else file


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A config and the language model's configs within it. Models and engines differ in which one they follow."""
    nested = (config.get(name) for name in ("text_config", "llm_config", "language_config", "thinker_config"))
    return [config, *(section for inner in nested if inner for section in _sections(inner))]
