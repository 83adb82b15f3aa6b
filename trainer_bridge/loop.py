"""The one training loop: collect, learn, send the weights back."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec

from rollout.blocking import BlockingClient
from rollout.client import DEFAULT_SAMPLING
from rollout.episodes import list_tasks
from rollout.errors import RolloutError, require
from rollout.records import Group, Task
from rollout.run_folder import RunFolder
from rollout.sampling import Sampling, derive_seed
from rollout.session import Agent
from rollout.summary import Summary
from trainer_bridge.batch import collate
from trainer_bridge.gap import logprob_gap
from trainer_bridge.schedule import Schedule, check_training_sampling
from trainer_bridge.trainer import Trainer
from trainer_bridge.weight_sync import WeightSync

Metrics = dict[str, Any]

log = logging.getLogger(__name__)


def train(
    client: BlockingClient,
    trainer: Trainer,
    agent: Agent,
    tasks: Iterable[Task],
    *,
    out: str | os.PathLike[str] | RunFolder,
    schedule: Schedule,
    sampling: Sampling = DEFAULT_SAMPLING,
    eval_tasks: Iterable[Task] = (),
    on_step: Callable[[Metrics], object] | None = None,
) -> list[Metrics]:
    """Trains on `tasks`, writes the run folder `out`, and returns each step's metrics.

    Step 0 is before training: it proves the path of the weights, and evaluates the starting model.
    """
    require(isinstance(client, BlockingClient), "train() is a plain call, and takes a BlockingClient")
    check_training_sampling(sampling)
    held_out = list_tasks(eval_tasks)
    steps = client.stream(
        agent,
        tasks,
        group_size=schedule.group_size,
        groups_per_step=schedule.groups_per_step,
        max_staleness=schedule.max_staleness,
        sampling=sampling,
        epochs=None,
        shuffle=True,
        seed=schedule.seed,
    )
    settings = msgspec.to_builtins({"schedule": schedule, "sampling": sampling})
    run = out if isinstance(out, RunFolder) else RunFolder(out, settings)
    weights = WeightSync(client, trainer, run.path, sampling.temperature, schedule.probe_tolerance)

    def learn(step: int, seconds: dict[str, float]) -> Metrics:
        with _timed(seconds, "generate"):
            groups = next(steps)
        metrics = _record(run, groups, step, "train")
        with _timed(seconds, "train"):
            batch = collate(groups)
            result = trainer.step(batch)
        metrics |= {**result.metrics, **logprob_gap(batch, result.logprobs, version=step - 1)}
        # Before the update, so that an engine's fault cannot cost the step.
        if schedule.is_due(step, schedule.checkpoint_every):
            with _timed(seconds, "checkpoint"), run.new_checkpoint(step) as folder:
                trainer.save_weights(folder)
        with _timed(seconds, "update"):
            return metrics | {"probe_gap": weights.publish(version=step).probe_gap}

    def evaluate(step: int) -> Metrics:
        seed = derive_seed(schedule.seed, "eval", step)
        groups = client.collect(agent, held_out, group_size=schedule.eval_samples, sampling=sampling, seed=seed)
        return {f"eval_{name}": value for name, value in _record(run, groups, step, "eval").items()}

    history = []
    with closing(steps):
        for step in range(schedule.steps + 1):
            seconds: dict[str, float] = {}
            metrics: Metrics = {"step": step, "reward": None, "logprob_gap": None}
            if step:
                metrics |= learn(step, seconds)
            else:
                with _timed(seconds, "update"):
                    metrics["probe_gap"] = weights.prove(version=0).probe_gap
            if held_out and schedule.is_due(step, schedule.eval_every):
                with _timed(seconds, "eval"):
                    metrics |= evaluate(step)
            metrics |= {
                "retries": client.counters.retries,
                "compact_fallbacks": client.counters.compact_fallbacks,
            }
            metrics |= {f"seconds/{name}": round(value, 3) for name, value in seconds.items()}
            run.add_metrics(metrics)
            history.append(metrics)
            if on_step:
                on_step(metrics)
    return history


def _record(run: RunFolder, groups: list[Group], step: int, split: str) -> Metrics:
    """Saves episodes and sums them up. It stops the run if nothing is left to learn from."""
    run.add_trajectories(groups, step, split)
    summary = Summary(groups)
    if summary.failed == summary.episodes:
        raise RolloutError(f"every {split} episode of step {step} failed. The first:\n{summary.first_error}")
    if summary.first_error:
        cause = summary.first_error.strip().rpartition("\n")[2]
        log.warning("Step %d: %d of %d episodes failed. The first: %s", step, summary.failed, summary.episodes, cause)
    return summary.metrics()


@contextmanager
def _timed(seconds: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = time.perf_counter() - start
