"""`rollout generate`: episodes without training, saved as they finish."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing

from rollout import Task
from rollout.episodes import Assignment, GroupRunner
from rollout.errors import RolloutError
from rollout.failure_budget import FailureBudget
from rollout.records import Group
from rollout.run_folder import RunFolder, part_number
from rollout.threads import off_loop
from rollout.trajectory_files import read_trajectories
from rollout_cli.display import console, progress_bar, routes_text
from rollout_cli.report import Report

# With the time that a write takes, at least every 5 seconds.
SAVE_SECONDS = 4.0
MAX_FAILED_SHARE = 0.5


class Job:
    """Plays the tasks that `run` does not hold yet. A group in which every episode failed is played again."""

    def __init__(self, run: RunFolder, tasks: Sequence[Task], pass_reward: float) -> None:
        self._run = run
        self._report = Report(pass_reward)
        self._tokens_per_second: float | None = None
        done: set[int] = set()
        for part in run.parts():
            groups = read_trajectories(part)
            kept = [g for g in groups if g[0].task_id >= len(tasks) or any(e.status == "ok" for e in g)]
            if len(kept) < len(groups):
                run.write_part(part_number(part), "generate", 0, kept)
            for group in kept:
                self._report.add(group)
                done.add(group[0].task_id)
        self._total, self._last_done = len(tasks), max(done, default=-1)
        self.remaining = [Assignment(0, *pair) for pair in enumerate(tasks) if pair[0] not in done]
        if done:
            console.print(f"{run.path} has {len(done)} finished tasks, and {len(self.remaining)} are left")

    async def play(self, runner: GroupRunner) -> None:
        failures, earlier_tokens = FailureBudget(MAX_FAILED_SHARE, None), self._report.summary.tokens
        # Those before the last finished task are mostly the ones that failed before.
        for assignment in self.remaining:
            if assignment.task_id > self._last_done:
                failures.start(assignment.task_id)
        with progress_bar() as progress:
            bar = progress.add_task("Generating", total=self._total, completed=self._total - len(self.remaining))

            def count(group: Group) -> None:
                self._report.add(group)
                progress.advance(bar)
                if error := failures.finish(group[0].task_id, group):
                    raise error

            async with runner.client as client:
                console.print(f"Generating {routes_text(client.routes)}")
                await off_loop(self._run.write_tokenizer, client._model.tokenizer)
                start = time.perf_counter()
                await _run_and_save(runner, self.remaining, self._run, count)
                tokens = self._report.summary.tokens - earlier_tokens
                self._tokens_per_second = tokens / (time.perf_counter() - start)

    def report(self) -> None:
        summary, metrics = self._report.summary, self._report.metrics()
        earlier = next(iter(self._run.read_metrics()), {})
        if self.remaining or earlier.get("pass_reward") != metrics["pass_reward"]:
            speeds = {"tokens_per_second": self._tokens_per_second or earlier.get("tokens_per_second")}
            self._run.replace_metrics([{"step": 0, **metrics, **speeds}])
        if summary.failed == summary.episodes:
            raise RolloutError(f"every episode failed. The first:\n{summary.first_error}")
        console.print("\n".join(self._report.lines()))
        speed = f"{self._tokens_per_second:.0f} tokens/s. " if self._tokens_per_second else ""
        console.print(f"{speed}Saved in {self._run.path}: see it with rollout view")


async def _run_and_save(
    runner: GroupRunner, assignments: Iterable[Assignment], run: RunFolder, on_group: Callable[[Group], None]
) -> None:
    unsaved: list[Group] = []
    numbers = itertools.count(max(map(part_number, run.parts()), default=-1) + 1)

    async def play() -> None:
        async with aclosing(runner.as_finished(assignments)) as finished:
            async for _, group in finished:
                unsaved.append(group)
                on_group(group)

    def save() -> None:
        # Groups that finish meanwhile are appended behind these.
        if groups := unsaved[:]:
            del unsaved[: len(groups)]
            run.write_part(next(numbers), "generate", 0, groups)

    playing = asyncio.create_task(play())
    saving = None
    try:
        while not playing.done():
            await asyncio.wait([playing], timeout=SAVE_SECONDS)
            saving = asyncio.ensure_future(off_loop(save))
            await asyncio.shield(saving)
        playing.result()
    finally:
        playing.cancel()
        await asyncio.gather(playing, *filter(None, [saving]), return_exceptions=True)
        save()
