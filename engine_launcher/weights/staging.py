"""The fleet's own copies of weights, in the form that its engines load."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from engine_launcher.cluster.placement import PathOn
from engine_launcher.weights.shipping import Shipper
from engine_launcher.weights.untie import write_untied
from rollout.model import is_adapter, local_folder, model_files
from rollout.runs.atomic import writing

# Shared memory is used if it has room for this many copies: an untied head can double one.
HEADROOM = 3
MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")


class Staging:
    def __init__(self, disk: Path, shared_memory: Path | None, shipper: Shipper, ties: dict[str, str]) -> None:
        self._disk = disk
        self._shared_memory = shared_memory
        self._shipper = shipper
        self.ties = ties

    def shared_memory_for(self, size: int) -> Path | None:
        """A shared-memory directory with room for `size` bytes, or None.

        A container's shared memory is often tiny, and filling it, or filling RAM, kills other programs.
        """
        if not self._shared_memory:
            return None
        free = min(shutil.disk_usage(self._shared_memory).free, psutil.virtual_memory().available)
        return self._shared_memory if HEADROOM * size <= free else None

    @contextmanager
    def starting_weights(self, model: str) -> Iterator[PathOn]:
        if not self.ties and not Path(model).is_dir():
            # Each node fetches a hub model by itself.
            yield lambda node: model
            return
        with self._staged(local_folder(model, MODEL_FILES), self._disk, None) as path_on:
            yield path_on

    @contextmanager
    def update(self, folder: Path) -> Iterator[PathOn]:
        """Stages a copy of `folder`, since the trainer may delete or rewrite its export while an engine needs it."""
        memory = self._shared_memory
        if memory and folder.resolve().is_relative_to(memory.resolve()):
            # Callers of `room_for_weights` promise not to rewrite their files, so hard links are safe.
            staged = self._staged(folder, memory, os.link)
        else:
            size = sum(file.stat().st_size for file in model_files(folder))
            staged = self._staged(folder, self.shared_memory_for(size) or self._disk, shutil.copyfile)
        with staged as path_on:
            yield path_on

    @contextmanager
    def _staged(self, folder: Path, parent: Path, copy: Callable[[Path, Path], object] | None) -> Iterator[PathOn]:
        root = Path(tempfile.mkdtemp(dir=parent))
        try:
            with writing(root):
                if copy:
                    (root / "copy").mkdir()
                    for file in model_files(folder):
                        copy(file, root / "copy" / file.name)
                    folder = root / "copy"
                if self.ties and not is_adapter(folder):
                    (root / "untied").mkdir()
                    write_untied(folder, root / "untied", self.ties)
                    folder = root / "untied"
            yield lambda node: self._shipper.path_on(node, folder)
        finally:
            self._shipper.forget(folder)
            shutil.rmtree(root, ignore_errors=True)
