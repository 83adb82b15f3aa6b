"""Gives a checkpoint with tied embeddings an output head of its own.

vLLM acknowledges a reload of tied weights and can keep its old head. It reloads untied ones correctly.
"""

import json
from pathlib import Path

from rollout.errors import InputError
from rollout.model import read_model_config
from rollout.transformers_models import skeleton_of

HEAD_FILE = "untied-head.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def tied_names(model: str) -> dict[str, str]:
    """Maps the name of each tied weight of `model` to the name of the weight whose values it shares."""
    if read_model_config(model).get("tie_word_embeddings") is False:
        return {}
    return dict(skeleton_of(model).get_expanded_tied_weights_keys(all_submodels=True))


def local_folder(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
    return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))


def write_untied(source: Path, target: Path, ties: dict[str, str]) -> None:
    """Fills the empty folder `target` with links to `source`'s files, and copies of the tied weights."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    files = _weight_files(source)
    heads = {}
    for name, shared in ties.items():
        if name in files:
            continue
        # Some checkpoints leave out the base model's prefix.
        stored = next((key for key in (shared, shared.partition(".")[2]) if key in files), None)
        if stored is None:
            raise InputError(f"{source} has no weight {shared} in safetensors form: set untie_embeddings=false")
        with safe_open(source / files[stored], "pt") as weights:
            heads[name] = weights.get_tensor(stored)
    if heads:
        save_file(heads, target / HEAD_FILE, {"format": "pt"})
    links = {name: _link_name(file) for name, file in files.items()}
    index = {"metadata": {}, "weight_map": links | dict.fromkeys(heads, HEAD_FILE)}
    (target / INDEX_FILE).write_text(json.dumps(index))

    config = read_model_config(str(source))
    for section in (config, config.get("text_config", {})):
        section["tie_word_embeddings"] = False
    (target / "config.json").write_text(json.dumps(config))
    for file in source.iterdir():
        link = target / _link_name(file.name)
        if file.is_file() and not link.exists():
            link.symlink_to(file.absolute())


def _link_name(file: str) -> str:
    # transformers ignores the index when there is a file of this name.
    return "model-body.safetensors" if file == "model.safetensors" else file


def _weight_files(folder: Path) -> dict[str, str]:
    from safetensors import safe_open

    if (folder / INDEX_FILE).exists():
        return dict(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"])
    files = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as weights:
            files.update(dict.fromkeys(weights.keys(), file.name))
    return files
