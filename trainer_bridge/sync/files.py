"""The route through a Hugging Face folder, which every trainer can write and every engine can read."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from rollout.blocking import BlockingClient
from rollout.client.core import core_of
from rollout.client.weights.folder import FolderTransport
from rollout.errors import WeightUpdateError, warn_once
from rollout.model import is_adapter
from rollout.runs.atomic import writing
from rollout.runs.folder import EXPORT_PREFIX
from rollout_weights.checksums import Totals, totals_of
from trainer_bridge.sync.routes import Route, describe_engines
from trainer_bridge.sync.workers import trains_adapter
from trainer_bridge.trainer import WeightSource

log = logging.getLogger(__name__)


class FileRoute(Route):
    """The latest export stays for engines that restart: under `parent`, unless the fleet has a faster place."""

    def __init__(self, client: BlockingClient, trainer: WeightSource, parent: Path) -> None:
        self._client = client
        self._fleet = core_of(client).options.fleet
        self._trainer = trainer
        self._parent = parent
        self._latest: tempfile.TemporaryDirectory[str] | None = None
        self._size = 0
        self._engine_dtype: torch.dtype | None = None
        self._totals: dict[str, Totals] | None = None

    def open(self) -> None:
        try:
            if not trains_adapter(self._trainer):
                self._engine_dtype = describe_engines(self._client).dtype
        except WeightUpdateError as error:
            warn_once(log, f"Updates are checked by their logprobs alone, without checksums: {error}")

    @contextlib.contextmanager
    def transport(self) -> Iterator[FolderTransport]:
        # The first export tells how much room one needs.
        parent = (self._size and self._fleet.room_for_weights(self._size)) or self._parent
        with writing(parent):
            scratch = tempfile.TemporaryDirectory(prefix=EXPORT_PREFIX, dir=parent)
            try:
                self._trainer.save_weights(export := Path(scratch.name, "weights"))
                transport = FolderTransport(self._fleet, export)
                self._size = sum(file.stat().st_size for file in export.iterdir())
                dtype = None if is_adapter(export) else self._engine_dtype
                self._totals = _totals_in(export, dtype) if dtype else None
                yield transport
            except BaseException:
                scratch.cleanup()
                raise
        self.close()
        self._latest = scratch

    def totals(self) -> dict[str, Totals] | None:
        return self._totals

    def close(self, *, failed: bool = False) -> None:
        if self._latest:
            self._latest.cleanup()


def _totals_in(folder: Path, engine_dtype: torch.dtype) -> dict[str, Totals]:
    totals = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as weights:
            for name in weights.keys():  # noqa: SIM118
                totals[name] = totals_of(weights.get_tensor(name), engine_dtype)
    return totals
