"""Divides the GPUs and cores that a config leaves open between the engines and the trainer."""

from msgspec.structs import replace

from engine_launcher import EngineSpec
from engine_launcher.resolve import default_gpu_share
from rollout_cli.config.schema import Config
from trainer_bridge import TrainerSpec


def divide_resources(config: Config, gpus: float, cores: int) -> tuple[EngineSpec, TrainerSpec]:
    if config.schedule.take_turns:
        return config.engine, config.trainer
    specs = share_gpus(config.engine, config.trainer, gpus)
    return share_cores(*specs, cores) if config.schedule.max_staleness else specs


def share_cores(engine: EngineSpec, trainer: TrainerSpec, cores: int) -> tuple[EngineSpec, TrainerSpec]:
    """Divides the cores for asynchronous training: torch is several times slower on cores that it must share."""
    half = cores // 2
    return (
        replace(engine, threads=engine.threads or max(1, half // engine.replicas)),
        replace(trainer, threads=trainer.threads or max(1, half // trainer.workers)),
    )


def share_gpus(engine: EngineSpec, trainer: TrainerSpec, gpus: float) -> tuple[EngineSpec, TrainerSpec]:
    """Divides the GPUs, so that a config also runs on a single one. Several workers cannot share one."""
    if trainer.workers > 1 and trainer.gpus is None:
        trainer = replace(trainer, gpus=int(gpus > 0))
    unclaimed = gpus - (engine.gpus or 0) * engine.replicas - (trainer.gpus or 0) * trainer.workers
    users = engine.replicas * (engine.gpus is None) + (trainer.gpus is None)
    # Where nothing is left, asking for a whole GPU gets the error that says what is lacking.
    share = default_gpu_share(unclaimed, users) if users and unclaimed > 0 else min(1, gpus)
    return (
        replace(engine, gpus=share) if engine.gpus is None else engine,
        replace(trainer, gpus=share) if trainer.gpus is None else trainer,
    )
