"""The fleet's own copies of weights, in the form that its engines load."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from engine_launcher.shipping import Shipper, model_files
from engine_launcher.untie import local_folder, write_untied
from rollout.storage import writing

# From a node's id to the path there.
PathOn = Callable[[str], str]


class Staging:
    def __init__(self, scratch: Path, shipper: Shipper, ties: dict[str, str]) -> None:
        self._scratch = scratch
        self._shipper = shipper
        self._ties = ties

    @contextmanager
    def starting_weights(self, model: str) -> Iterator[PathOn]:
        if not self._ties and not Path(model).is_dir():
            # Each node fetches a hub model by itself.
            yield lambda node: model
            return
        with self._staged(local_folder(model), copy=False) as path_on:
            yield path_on

    @contextmanager
    def update(self, folder: Path) -> Iterator[PathOn]:
        """A copy, because the trainer may delete or rewrite its export while an engine still needs it."""
        with self._staged(folder, copy=True) as path_on:
            yield path_on

    @contextmanager
    def _staged(self, folder: Path, copy: bool) -> Iterator[PathOn]:
        root = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            with writing(root):
                if copy:
                    (root / "copy").mkdir()
                    for file in model_files(folder):
                        shutil.copyfile(file, root / "copy" / file.name)
                    folder = root / "copy"
                if self._ties:
                    (root / "untied").mkdir()
                    write_untied(folder, root / "untied", self._ties)
                    folder = root / "untied"
            yield lambda node: self._shipper.path_on(node, folder)
        finally:
            self._shipper.forget(folder)
            shutil.rmtree(root, ignore_errors=True)
