"""Held-out tasks, in one set or in several named ones, played between training steps."""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rollout.blocking import BlockingClient
from rollout.episodes import list_tasks
from rollout.errors import RolloutError, last_line, require
from rollout.records import Task
from rollout.run_folder import RunFolder
from rollout.sampling import Sampling, derive_seed
from rollout.session import Agent
from rollout.summary import Summary
from trainer_bridge.schedule import Schedule

log = logging.getLogger(__name__)


class Evaluation:
    """Bare tasks are one set, without a name."""

    def __init__(self, tasks: Iterable[Task] | Mapping[str, Iterable[Task]], sampling: Sampling) -> None:
        self.sampling = sampling
        self.sets: dict[str | None, list[Task]] = {}
        if isinstance(tasks, Mapping):
            for name, own in tasks.items():
                # It goes into the names of files and metrics.
                require(re.fullmatch(r"[\w-]+", str(name)), f"name the task set {name!r} with letters, digits, - and _")
                self.sets[name] = list_tasks(own)
                require(self.sets[name], f"the task set {name!r} is empty")
        elif listed := list_tasks(tasks):
            self.sets[None] = listed

    def run(
        self, client: BlockingClient, agent: Agent, step: int, schedule: Schedule, folder: RunFolder
    ) -> dict[str, Any]:
        """Plays every set at once, saves the episodes, and returns the metrics of all and of each."""
        groups = client.collect(
            agent,
            [task for tasks in self.sets.values() for task in tasks],
            group_size=schedule.eval_samples,
            sampling=self.sampling,
            seed=derive_seed(schedule.seed, "eval", step),
            episode_timeout=schedule.episode_timeout,
        )
        metrics = {f"eval_{key}": value for key, value in Summary(groups).metrics().items()}
        summaries = {}
        for name, tasks in self.sets.items():
            own, groups = groups[: len(tasks)], groups[len(tasks) :]
            folder.write_part(step, "eval", step, own, task_set=name)
            summaries[name] = Summary(own)
        for name, summary in summaries.items():
            _judge_failures(summary, f"{name or 'eval'} episodes of step {step}", schedule.max_failed_share)
            if name:
                metrics |= {f"eval/{name}/{key}": value for key, value in summary.metrics().items()}
        return metrics


def has_evaluation(metrics: Mapping[str, Any]) -> bool:
    return "eval_episodes" in metrics


def _judge_failures(summary: Summary, episodes: str, max_failed_share: float) -> None:
    if summary.first_error:
        report = f"{summary.failed} of the {summary.episodes} {episodes} failed"
        if summary.failed > max_failed_share * summary.episodes:
            raise RolloutError(f"{report}, which is over max_failed_share. The first:\n{summary.first_error}")
        log.warning("%s. The first: %s", report, last_line(summary.first_error))
