"""Opens the run folder of a `train` call from Python, with an identity made of the objects that it was given."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import msgspec

from rollout.blocking import BlockingClient
from rollout.client.core import core_of
from rollout.episodes.session import Agent
from rollout.records import Task
from rollout.runs.description import Description
from rollout.runs.folder import RunFolder
from rollout.runs.identity import run_identity
from rollout.sampling import Sampling
from trainer_bridge.loop.evaluation import Evaluation
from trainer_bridge.loop.schedule import Schedule
from trainer_bridge.spec import TrainerSpec
from trainer_bridge.trainer import Trainer

log = logging.getLogger(__name__)


def open_run_folder(
    out: str | os.PathLike[str],
    client: BlockingClient,
    trainer: Trainer,
    agent: Agent,
    tasks: Sequence[Task],
    schedule: Schedule,
    sampling: Sampling,
    evaluation: Evaluation,
) -> RunFolder:
    core, description = core_of(client), Description()
    config: dict[str, Any] = msgspec.to_builtins({"schedule": schedule, "sampling": sampling})
    settings = config | {
        "model": core.model.name,
        "eval_sampling": evaluation.sampling,
        "client": core.options.chat.as_settings(),
    }
    spec, declared = getattr(trainer, "spec", None), getattr(trainer, "fixed_settings", None)
    if isinstance(spec, TrainerSpec):
        # Its model may be a path, and is the client's anyway.
        settings["trainer"] = msgspec.structs.replace(spec, model=core.model.name)
    elif declared is None:
        description.unknown.append(f"the settings of the trainer, a {type(trainer).__name__}")
    description.add_all("trainer", declared or {})
    # Not as "agent", which a config's run has as file.py:function.
    description.add_function("agent", agent, name_key="agent function")
    identity = run_identity("train", settings, tasks, evaluation.sets) | description.settings
    folder = RunFolder(out, config, identity, description.hashes)
    if folder.is_resumed and description.unknown:
        log.warning(
            "Resuming %s without comparing %s: make sure that nothing there has changed. "
            "A trainer or a reward can declare its settings as a dict named fixed_settings",
            folder.path,
            "; ".join(description.unknown),
        )
    return folder
