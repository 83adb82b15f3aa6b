"""The folder that a run writes. A file or a checkpoint appears there whole or not at all."""

import fcntl
import json
import logging
import math
import os
import shutil
import tomllib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import tomli_w

from rollout.errors import InputError
from rollout.records import Group

FORMAT = 1

log = logging.getLogger(__name__)


class RunFolder:
    """Claims `path` for a new run and records `config` there. Results of another run are never replaced."""

    def __init__(self, path: str | os.PathLike[str], config: Mapping[str, Any]) -> None:
        self.path = Path(path).resolve()
        self.logs = self.path / "logs"
        self._parts = 0
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
            self._release = weakref.finalize(self, os.close, descriptor)
            self._claim(descriptor)
            self.logs.mkdir(exist_ok=True)
            self.write_config(config)
        except OSError as error:
            raise InputError(f"cannot write the run folder {self.path}: {error}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()

    def write_config(self, config: Mapping[str, Any]) -> None:
        with self._staged(self.path / "config.toml") as staged:
            staged.write_text(tomli_w.dumps({"format": FORMAT, **_without_none(config)}), encoding="utf-8")

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        # JSON has no NaN or infinity.
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def add_trajectories(self, groups: Iterable[Group], step: int, split: str) -> None:
        from rollout.trajectory_files import write_trajectories

        with self._staged(self.path / "trajectories" / f"part-{self._parts:06d}.parquet") as staged:
            write_trajectories(staged, groups, step, split)
        self._parts += 1

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """A path to fill. When the block ends, it becomes `checkpoints/step-N` and replaces earlier ones."""
        target = self.path / "checkpoints" / f"step-{step:06d}"
        with self._staged(target) as staged:
            yield staged
        for earlier in target.parent.glob("step-*"):
            if earlier != target:
                shutil.rmtree(earlier)

    @contextmanager
    def _staged(self, target: Path) -> Iterator[Path]:
        target.parent.mkdir(exist_ok=True)
        # Parquet readers skip names that start with a dot.
        staged = target.with_name(f".{target.name}.partial")
        try:
            yield staged
            staged.replace(target)
        finally:
            if staged.is_dir():
                shutil.rmtree(staged)
            staged.unlink(missing_ok=True)

    def _claim(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {self.path}: choose another output folder") from None
        except OSError:
            log.warning("The file system of %s has no locks: do not start a second run there", self.path)
        taken = [name for name in ("metrics.jsonl", "trajectories", "checkpoints") if (self.path / name).exists()]
        config = self.path / "config.toml"
        # A run that failed before its first result may be started again.
        if config.exists() and not _is_run_config(config):
            taken.append(config.name)
        if taken:
            self._release()
            raise InputError(f"{self.path} already holds {', '.join(taken)}: choose another output folder")


def _is_run_config(path: Path) -> bool:
    try:
        text = path.read_text(encoding="utf-8")
        config = tomllib.loads(text)
    except (OSError, ValueError):
        return False
    # A file that someone has edited is theirs.
    return config.get("format") == FORMAT and tomli_w.dumps(config) == text


def _without_none(config: Mapping[str, Any]) -> dict[str, Any]:
    """TOML has no null: a key that is not set is left out."""
    return {
        key: _without_none(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if value is not None
    }
