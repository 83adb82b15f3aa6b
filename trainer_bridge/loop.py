"""The one training loop: collect, learn, send the weights back."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

import msgspec

from rollout.blocking import BlockingClient, examine_blocking
from rollout.client import DEFAULT_SAMPLING
from rollout.episodes import list_tasks
from rollout.errors import RolloutError, require
from rollout.records import Group, Task
from rollout.run_folder import RunFolder
from rollout.sampling import Sampling, derive_seed
from rollout.session import Agent
from rollout.summary import Summary
from rollout.weights import HALF_PRECISION_TOLERANCE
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

    Step 0 is before training: it proves the path of the weights, checks the engines, and evaluates the starting model.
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
    history = []
    with nullcontext(out) if isinstance(out, RunFolder) else RunFolder(out, settings) as folder, closing(steps):
        run = _Run(client, trainer, folder, schedule, sampling)
        try:
            for step in range(schedule.steps + 1):
                with run.step(step) as metrics:
                    if step:
                        run.learn(steps)
                    run.update_engines()
                    if not step:
                        run.examine_engines()
                    if held_out and schedule.is_due(step, schedule.eval_every):
                        run.evaluate(agent, held_out)
                history.append(metrics)
                if on_step:
                    on_step(metrics)
        except BaseException:
            # An engine's fault, or Ctrl-C, should not cost the steps since the last checkpoint.
            with suppress(Exception):
                run.save_checkpoint()
            raise
    return history


class _Run:
    """The phases of a step. Each adds to that step's metrics."""

    def __init__(
        self, client: BlockingClient, trainer: Trainer, folder: RunFolder, schedule: Schedule, sampling: Sampling
    ) -> None:
        self._client = client
        self._trainer = trainer
        self._folder = folder
        self._schedule = schedule
        self._sampling = sampling
        self._weights = WeightSync(client, trainer, folder.path, sampling.temperature, schedule.probe_tolerance)
        # The step that the trainer's weights are from, if they are whole and in no checkpoint yet.
        self._unsaved_step: int | None = None

    @contextmanager
    def step(self, number: int) -> Iterator[Metrics]:
        """Writes the step's metrics when it ends, and also if it fails after it has learned."""
        self._step = number
        self._metrics: Metrics = {"step": number, "reward": None, "logprob_gap": None, "probe_gap": None}
        self._worth_recording = False
        try:
            yield self._metrics
            self._worth_recording = True
        finally:
            if self._worth_recording:
                counters = self._client.counters
                self._metrics |= {"retries": counters.retries, "compact_fallbacks": counters.compact_fallbacks}
                self._folder.add_metrics(self._metrics)

    def learn(self, steps: Iterator[list[Group]]) -> None:
        with self._timed("generate"):
            groups = next(steps)
        self._metrics |= self._record(groups, "train")
        with self._timed("train"):
            batch = collate(groups)
            self._unsaved_step = None
            result = self._trainer.step(batch)
        self._unsaved_step, self._worth_recording = self._step, True
        self._metrics |= {**result.metrics, **logprob_gap(batch, result.logprobs, version=self._step - 1)}
        gap = self._metrics["logprob_gap"]
        if gap is not None and not gap <= (self._schedule.probe_tolerance or HALF_PRECISION_TOLERANCE):
            log.warning(
                "Step %d: logprob_gap is %.3g, so the engines do not sample the trainer's policy", self._step, gap
            )
        if self._schedule.is_due(self._step, self._schedule.checkpoint_every):
            with self._timed("checkpoint"):
                self.save_checkpoint()

    def update_engines(self) -> None:
        with self._timed("update"):
            update = self._weights.publish(self._step) if self._step else self._weights.prove(0)
        self._metrics["probe_gap"] = update.probe_gap

    def examine_engines(self) -> None:
        with self._timed("checks"):
            findings = examine_blocking(self._client, quick=True, tolerance=self._schedule.probe_tolerance)
        if failures := [f"{check}: {detail}" for check, status, detail in findings if status == "fail"]:
            raise RolloutError(f"the engines are not fit for training. {'. '.join(failures)}")

    def evaluate(self, agent: Agent, tasks: list[Task]) -> None:
        seed = derive_seed(self._schedule.seed, "eval", self._step)
        with self._timed("eval"):
            groups = self._client.collect(
                agent, tasks, group_size=self._schedule.eval_samples, sampling=self._sampling, seed=seed
            )
        self._metrics |= {f"eval_{name}": value for name, value in self._record(groups, "eval").items()}

    def save_checkpoint(self) -> None:
        if self._unsaved_step is not None:
            with self._folder.new_checkpoint(self._unsaved_step) as path:
                self._trainer.save_weights(path)
            self._unsaved_step = None

    def _record(self, groups: list[Group], split: str) -> Metrics:
        """Saves episodes and sums them up. What survives many failures is a biased sample, so that stops the run."""
        self._folder.add_trajectories(groups, self._step, split)
        summary = Summary(groups)
        if summary.first_error:
            report = f"{summary.failed} of the {summary.episodes} {split} episodes of step {self._step} failed"
            if summary.failed > self._schedule.max_failed_share * summary.episodes:
                raise RolloutError(f"{report}, which is over max_failed_share. The first:\n{summary.first_error}")
            log.warning("%s. The first: %s", report, summary.first_error.strip().splitlines()[-1])
        return summary.metrics()

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._metrics[f"seconds/{phase}"] = round(time.perf_counter() - start, 3)
