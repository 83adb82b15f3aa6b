"""The driver's memory, tasks and open files over 1,000 steps of `train()` on simulated engines."""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path

import psutil

from benchmarks.report import print_machine
from engine_launcher.conformance.models import build_model
from rollout import BlockingClient, Sampling, Session, Task
from rollout.client.core import core_of
from tests.support.simulated_run import SimulatedTrainer, cluster_process
from trainer_bridge import Schedule, train

EARLY_STEP = 100
# The counts swing within a step, so each figure is the largest of this many.
WINDOW = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    process, lengths = psutil.Process(), random.Random(0)
    readings: dict[str, list[float]] = {"memory, MiB": [], "asyncio tasks": [], "open files": [], "threads": []}

    async def agent(session: Session, task: Task) -> float:
        await session.generate(task["prompt"], Sampling(max_tokens=min(2048, 1 + int(lengths.lognormvariate(5.3, 1)))))
        return 1.0

    def read(_: object) -> None:
        tasks = len(asyncio.all_tasks(core_of(client).loop))
        now = process.memory_info().rss / 2**20, tasks, process.num_fds(), process.num_threads()
        for values, value in zip(readings.values(), now, strict=True):
            values.append(value)

    with tempfile.TemporaryDirectory() as folder:
        model = build_model(Path(folder, "model"))
        with cluster_process(model, 4, 64, 0.0001) as fleet, BlockingClient(fleet, model=model) as client:
            train(
                client,
                SimulatedTrainer(remembers=False),
                agent,
                [{"prompt": [3 + number] * 100} for number in range(300)],
                out=Path(folder, "run"),
                # A few more, since the stream runs dry in the last steps.
                schedule=Schedule(steps=options.steps + 3, group_size=8, groups_per_step=8, max_staleness=2),
                on_step=read,
            )
    print_machine()
    for name, values in readings.items():
        early, late = (max(values[step - WINDOW + 1 : step + 1]) for step in (EARLY_STEP, options.steps))
        print(f"{name}: {early:.0f} at step {EARLY_STEP}, {late:.0f} at step {options.steps}; ratio {late / early:.3f}")


if __name__ == "__main__":
    main()
