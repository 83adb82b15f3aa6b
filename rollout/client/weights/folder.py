"""The weight transport for folders: a Hugging Face checkpoint, or a LoRA adapter in peft's format."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollout.client.replica import Replica
from rollout.client.weights.transport import WeightTransport
from rollout.errors import EngineError, require, warn_once
from rollout.fleet import Fleet
from rollout.model import WEIGHT_FILES, is_adapter, read_model_config
from rollout.threads import in_daemon_thread

log = logging.getLogger(__name__)


class FolderTransport(WeightTransport):
    """The fleet puts the files where each engine can read them, and the engine loads them from there."""

    can_resend = True

    def __init__(self, fleet: Fleet, folder: str | os.PathLike[str]) -> None:
        self._fleet = fleet
        self._folder = Path(folder).resolve()
        require(
            any(self._folder.glob("*.safetensors")), f"{self._folder} has no .safetensors file: use save_pretrained"
        )
        self._is_adapter = is_adapter(self._folder)
        self._staging = contextlib.ExitStack()
        self._paths: dict[Replica, str] = {}

    def warn_of_missing_tensors(self, model: str) -> None:
        """Engines acknowledge a folder that lacks tensors, and keep their old ones. Only a check would show that."""
        original = _tensor_names(model)
        if original and read_model_config(model).get("tie_word_embeddings"):
            original.discard("lm_head.weight")
        if not self._is_adapter and (given := _tensor_names(str(self._folder))) and (missing := original - given):
            warn_once(
                log,
                f"An update lacks {len(missing)} of the model's tensors, such as {min(missing)}. "
                "Engines keep the old values of those: save the whole model, or pass check to prove the update",
            )

    async def open(self) -> None:
        stage = self._fleet.stage_weights
        self._path_for = await in_daemon_thread(lambda: self._staging.enter_context(stage(self._folder)))

    async def prepare(self, replicas: Sequence[Replica]) -> Mapping[Replica, EngineError]:
        fetches = (in_daemon_thread(functools.partial(self._path_for, replica.index)) for replica in replicas)
        failures = {}
        for replica, path in zip(replicas, await asyncio.gather(*fetches, return_exceptions=True), strict=True):
            if isinstance(path, EngineError):
                failures[replica] = path
            elif isinstance(path, BaseException):
                raise path
            else:
                self._paths[replica] = path
        return failures

    async def send(self, replica: Replica, version: int) -> None:
        load = replica.dialect.load_adapter if self._is_adapter else replica.dialect.load_weights
        await load(self._paths[replica], version)

    async def close(self) -> None:
        await in_daemon_thread(self._staging.close)


def _tensor_names(model: str) -> set[str]:
    """Those in a folder or a cached hub model. None if its files are not here, or are for the engine to refuse."""
    from huggingface_hub import snapshot_download
    from safetensors import SafetensorError, safe_open

    try:
        if not (folder := Path(model)).is_dir():
            folder = Path(snapshot_download(model, allow_patterns=list(WEIGHT_FILES), local_files_only=True))
        return {name for file in folder.glob("model*.safetensors") for name in safe_open(file, "numpy").keys()}  # noqa: SIM118
    except (OSError, SafetensorError):
        return set()
