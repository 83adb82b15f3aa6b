"""`rollout train`: wires a config to the engines, the trainer and the loop."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from engine_launcher import EngineSpec, launch, ray_cluster
from engine_launcher.resolve import check_environment, default_gpu_share
from rollout import BlockingClient, Task, single_turn
from rollout.agents import Reward
from rollout.errors import require
from rollout.model import read_model_config
from rollout.run_folder import RunFolder
from rollout_cli.config import Config, TasksSection
from rollout_cli.config_files import config_as_saved
from rollout_cli.display import console, progress_bar, routes_text, step_line
from rollout_cli.inputs import load_reward, load_tasks
from trainer_bridge import TrainerSpec


def run_training(config: Config, out: Path) -> None:
    reward = load_reward(config.reward)
    tasks, held_out = _split_tasks(config.tasks, reward)
    agent = single_turn(reward, prompt_field=config.tasks.prompt_field, system=config.tasks.system)
    read_model_config(config.model)
    check_environment(config.engine)
    run = RunFolder(out, config_as_saved(config))
    console.print(f"Training {config.model} on {len(tasks)} tasks, {len(held_out)} held out. Writing {run.path}")

    from engine_launcher.placement import total_resources
    from trainer_bridge import RayTrainer, train

    with progress_bar() as progress, ray_cluster():
        bar = progress.add_task("Starting", total=config.steps)

        def report(metrics: Mapping[str, Any]) -> None:
            console.print(step_line(metrics))
            progress.update(bar, description="Training", completed=metrics["step"])

        engine_spec, trainer_spec = share_gpus(config.engine, config.trainer, total_resources().get("GPU", 0))
        with (
            RayTrainer(trainer_spec) as trainer,
            launch(engine_spec, log_dir=run.logs) as engines,
            BlockingClient(engines, model=config.model, **msgspec.structs.asdict(config.client)) as client,
        ):
            spec = engines.spec
            console.print(f"Engines: {spec.replicas} x {spec.kind} in {spec.dtype}, {routes_text(client.routes)}")
            decided = msgspec.structs.replace(config.engine, kind=engines.spec.kind, dtype=engines.spec.dtype)
            run.write_config(config_as_saved(msgspec.structs.replace(config, engine=decided)))
            train(
                client,
                trainer,
                agent,
                tasks,
                out=run,
                schedule=config.schedule(),
                sampling=config.sampling,
                eval_tasks=held_out,
                on_step=report,
            )
    console.print(f"The trained model is in {max((run.path / 'checkpoints').glob('step-*'))}")


def share_gpus(engine: EngineSpec, trainer: TrainerSpec, gpus: float) -> tuple[EngineSpec, TrainerSpec]:
    """Divides the GPUs that neither spec has claimed, so that a config also runs on a single one."""
    unclaimed = gpus - (engine.gpus or 0) * engine.replicas - (trainer.gpus or 0)
    users = engine.replicas * (engine.gpus is None) + (trainer.gpus is None)
    # Where nothing is left, asking for a whole GPU gets the error that says what is lacking.
    share = default_gpu_share(unclaimed, users) if users and unclaimed > 0 else min(1, gpus)
    return (
        msgspec.structs.replace(engine, gpus=share) if engine.gpus is None else engine,
        msgspec.structs.replace(trainer, gpus=share) if trainer.gpus is None else trainer,
    )


def _split_tasks(section: TasksSection, reward: Reward) -> tuple[list[Task], list[Task]]:
    tasks = load_tasks(section.train, section.prompt_field, reward)
    if section.eval:
        return tasks, load_tasks(section.eval, section.prompt_field, reward)
    require(
        section.held_out < len(tasks),
        f"tasks.held_out is {section.held_out}, but {section.train} has only {len(tasks)} tasks",
    )
    # Not the run's seed: runs are compared on the same held-out tasks.
    chosen = set(random.Random(0).sample(range(len(tasks)), section.held_out))
    return [task for i, task in enumerate(tasks) if i not in chosen], [tasks[i] for i in sorted(chosen)]
