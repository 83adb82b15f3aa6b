"""Sends each step's metrics to TensorBoard, and to Weights & Biases."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rollout.errors import InputError, require_package
from rollout.redaction.redactor import Redactor
from rollout_cli.config.schema import LogSection

Logger = Callable[[Mapping[str, Any]], None]


def require_installed(section: LogSection) -> None:
    for package, wanted in (("tensorboard", section.tensorboard), ("wandb", section.wandb_project)):
        if wanted:
            require_package(package, "logging")


@contextmanager
def open_loggers(section: LogSection, folder: Path, config: Mapping[str, Any], done: int) -> Iterator[Logger]:
    """Yields a function that sends metrics to the configured loggers. `done` is the step that the run resumes from."""
    with ExitStack() as stack:
        loggers = []
        if section.tensorboard:
            loggers.append(stack.enter_context(_tensorboard(folder, done)))
        if section.wandb_project:
            loggers.append(stack.enter_context(_wandb(section.wandb_project, folder, config)))

        def log(metrics: Mapping[str, Any]) -> None:
            numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
            for logger in loggers:
                logger(Redactor().data(numbers))

        yield log


@contextmanager
def _tensorboard(folder: Path, done: int) -> Iterator[Logger]:
    from torch.utils.tensorboard import SummaryWriter

    # It hides the steps that a crash undid.
    with SummaryWriter(folder / "tensorboard", purge_step=done + 1 if done else 0) as writer:

        def log(metrics: Mapping[str, Any]) -> None:
            for name in metrics.keys() - {"step"}:
                writer.add_scalar(name, metrics[name], metrics["step"])
            writer.flush()

        yield log


@contextmanager
def _wandb(project: str, folder: Path, config: Mapping[str, Any]) -> Iterator[Logger]:
    import wandb

    # So that a resumed run stays one run in W&B.
    id_file = folder / "wandb" / "run-id"
    if not id_file.exists():
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(secrets.token_hex(6))
    try:
        run = wandb.init(
            project=project,
            name=folder.name,
            id=id_file.read_text(),
            resume="allow",
            dir=folder,
            config=Redactor().data(config),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise InputError(f"Weights & Biases refused the run ({error}): log in, or set WANDB_MODE=offline") from None
    with run:
        # W&B's step can only rise, and ours goes back after a crash.
        run.define_metric("*", step_metric="step")
        yield lambda metrics: run.log(dict(metrics))
