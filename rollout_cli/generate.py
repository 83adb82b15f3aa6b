"""`rollout generate`: episodes without training, saved as they finish."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing

from rollout import Client, Task
from rollout.episodes import Assignment, GroupRunner
from rollout.errors import RolloutError
from rollout.records import Group
from rollout.run_folder import RunFolder
from rollout.summary import Summary
from rollout_cli.display import console, progress_bar, routes_text

SAVE_SECONDS = 5.0


async def generate(runner: GroupRunner, tasks: Sequence[Task], run: RunFolder) -> None:
    client: Client = runner.client
    summary = Summary()
    with progress_bar() as progress:
        bar = progress.add_task("Generating", total=len(tasks))

        def count(group: Group) -> None:
            summary.add(group)
            progress.advance(bar)

        async with client:
            console.print(f"Generating {routes_text(client.routes)}")
            start = time.perf_counter()
            await _run_and_save(runner, tasks, run, count)
            seconds = time.perf_counter() - start

    metrics = summary.metrics()
    run.add_metrics({"step": 0, **metrics, "seconds/generate": round(seconds, 3)})
    if summary.failed == summary.episodes:
        raise RolloutError(f"every episode failed. The first:\n{summary.first_error}")
    reward = "" if metrics["reward"] is None else f"mean reward {metrics['reward']:.3f}, "
    console.print(
        f"{summary.episodes} episodes: {reward}{summary.failed} failed, mean length {metrics['length']:.1f}, "
        f"{summary.tokens / seconds:.0f} tokens/s. Saved in {run.path / 'trajectories'}"
    )
    if summary.first_error:
        console.print(f"The first failure: {summary.first_error.strip().splitlines()[-1]}")


async def _run_and_save(
    runner: GroupRunner, tasks: Sequence[Task], run: RunFolder, on_group: Callable[[Group], None]
) -> None:
    unsaved: list[Group] = []
    done = asyncio.Event()

    async def save_until_done() -> None:
        while unsaved or not done.is_set():
            await asyncio.wait([finishing], timeout=SAVE_SECONDS)
            if unsaved:
                groups, unsaved[:] = unsaved[:], []
                await asyncio.to_thread(run.add_trajectories, groups, 0, "generate")

    finishing = asyncio.create_task(done.wait())
    saver = asyncio.create_task(save_until_done())
    try:
        async with aclosing(runner.as_finished(Assignment(0, *pair) for pair in enumerate(tasks))) as finished:
            async for _, group in finished:
                unsaved.append(group)
                on_group(group)
                # It ends early only if it cannot write.
                if saver.done():
                    break
    finally:
        done.set()
        await saver
