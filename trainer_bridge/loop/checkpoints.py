"""A checkpoint commits the trainer's whole state, its version and the place in the tasks, in one rename."""

from pathlib import Path

import msgspec

from rollout.errors import InputError
from rollout.runs.folder import RunFolder
from rollout.tasks.order import Position
from trainer_bridge.trainer import Trainer

PROGRESS_FILE = "progress.json"


class Progress(msgspec.Struct, frozen=True):
    """Where a run stands. `step` counts finished steps, and is also the version of the weights."""

    step: int
    position: Position


def save_checkpoint(folder: RunFolder, trainer: Trainer, progress: Progress, keep: int) -> None:
    with folder.new_checkpoint(progress.step, keep) as path:
        trainer.save_checkpoint(path)
        (path / PROGRESS_FILE).write_bytes(msgspec.json.encode(progress))


def read_progress(checkpoint: Path) -> Progress:
    try:
        return msgspec.json.decode((checkpoint / PROGRESS_FILE).read_bytes(), type=Progress)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(
            f"cannot resume from {checkpoint} ({error}): restore it, or move it away to use an earlier one"
        ) from None
