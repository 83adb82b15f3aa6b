"""Held-out tasks, in one set or in several named ones, evaluated between training steps."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from rollout.blocking import BlockingClient
from rollout.episodes.runner import list_tasks
from rollout.episodes.session import Agent
from rollout.episodes.summary import Summary
from rollout.errors import RolloutError, last_line, require
from rollout.records import Task
from rollout.runs.folder import RunFolder
from rollout.sampling import Sampling, derive_seed
from trainer_bridge.loop.schedule import Schedule

log = logging.getLogger(__name__)


class Evaluation:
    """The held-out sets, by name. A plain list of tasks is one set, named None."""

    def __init__(self, tasks: Iterable[Task] | Mapping[str, Iterable[Task]], sampling: Sampling) -> None:
        self.sampling = sampling
        self.sets: dict[str | None, list[Task]] = {}
        if isinstance(tasks, Mapping):
            for name, members in tasks.items():
                check_set_name(name)
                self.sets[name] = list_tasks(members)
                require(self.sets[name], f"the task set {name!r} is empty")
        elif listed := list_tasks(tasks):
            self.sets[None] = listed

    def run(
        self, client: BlockingClient, agent: Agent, step: int, schedule: Schedule, folder: RunFolder
    ) -> dict[str, Any]:
        """Runs every set at once, saves the episodes, and returns the metrics of all and of each."""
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
            of_set = [[replace(episode, task_set=name) for episode in group] for group in groups[: len(tasks)]]
            del groups[: len(tasks)]
            folder.write_part(step, "eval", step, of_set)
            summaries[name] = Summary(of_set)
        for name, summary in summaries.items():
            _check_failures(summary, f"{name or 'eval'} episodes of step {step}", schedule.max_failed_share)
            if name:
                metrics |= {f"eval/{name}/{key}": value for key, value in summary.metrics().items()}
        return metrics


def check_set_name(name: str) -> None:
    # It goes into the names of files and metrics.
    require(re.fullmatch(r"[\w-]+", str(name)), f"name the task set {name!r} with letters, digits, - and _")


def has_evaluation(metrics: Mapping[str, Any]) -> bool:
    return "eval_episodes" in metrics


def lacks_evaluation(history: Iterable[Mapping[str, Any]], step: int) -> bool:
    """Whether `step` has no evaluation in a run's metrics, as after a stop between its training and that."""
    return not any(metrics["step"] == step and has_evaluation(metrics) for metrics in history)


def _check_failures(summary: Summary, episodes: str, max_failed_share: float) -> None:
    if summary.first_error:
        report = f"{summary.failed} of the {summary.episodes} {episodes} failed"
        if summary.failed > max_failed_share * summary.episodes:
            raise RolloutError(f"{report}, which is over max_failed_share. The first:\n{summary.first_error}")
        log.warning("%s. The first: %s", report, last_line(summary.first_error))
