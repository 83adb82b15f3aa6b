"""Steps per second of `train()` on simulated engines over HTTP, against an ideal schedule of the same episodes."""

import argparse
import heapq
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher.conformance.models import build_model
from rollout import BlockingClient, Sampling, Session, Task
from tests.support.simulated_run import SimulatedTrainer, cluster_process
from trainer_bridge import Schedule, train

ENGINES, SLOTS = 4, 64
GROUPS, GROUP_SIZE = 32, 8
MEDIAN_TOKENS, MAX_TOKENS = 200, 4096
EPISODES = GROUPS * GROUP_SIZE


def ideal_seconds(durations: np.ndarray, steps: int, staleness: int, training: float) -> float:
    """The duration of an ideal schedule.

    It has one pool of slots, filled in the order of admission. Requests and weight updates take no time.
    """
    free_at, ends, now = [0.0] * (ENGINES * SLOTS), [], 0.0
    for step in range(steps):
        for duration in durations[len(ends) : (step + staleness + 1) * EPISODES]:
            ends.append(max(now, free_at[0]) + duration)
            heapq.heapreplace(free_at, ends[-1])
        now = max(now, *ends[step * EPISODES : (step + 1) * EPISODES]) + training
    return now


def measure(model: str, lengths: np.ndarray, staleness: int, options: argparse.Namespace) -> tuple[float, float]:
    """The seconds that all steps take, and the share of them that the engines' slots are busy."""
    numbers, marks = itertools.count(), []

    async def agent(session: Session, task: Task) -> float:
        # Episodes start in the order of admission.
        await session.generate(task["prompt"], Sampling(max_tokens=int(lengths[next(numbers)])))
        return 1.0

    def mark(metrics: dict[str, object]) -> None:
        if metrics["step"] in (0, options.steps):
            marks.append((time.perf_counter(), fleet.report()["generated"]))

    tasks = [{"prompt": [3 + number] * 100} for number in range(300)]
    schedule = Schedule(steps=options.steps, group_size=GROUP_SIZE, groups_per_step=GROUPS, max_staleness=staleness)
    with (
        cluster_process(model, ENGINES, SLOTS, options.token_seconds) as fleet,
        BlockingClient(fleet, model=model) as client,
        tempfile.TemporaryDirectory() as out,
    ):
        trainer = SimulatedTrainer(options.training_seconds, remembers=False)
        train(client, trainer, agent, tasks, out=out, schedule=schedule, on_step=mark)
    seconds, tokens = np.subtract(marks[1], marks[0])
    return seconds, tokens * options.token_seconds / (ENGINES * SLOTS * seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3, help="each with other lengths")
    parser.add_argument("--token-seconds", type=float, default=0.002)
    parser.add_argument("--training-seconds", type=float, default=2.0)
    options = parser.parse_args()
    print_machine()
    synchronous: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        model = build_model(Path(folder))
        for staleness in (0, 1, 3):
            rates, ideals, busy = [], [], []
            for seed in range(options.rounds):
                draws = np.random.default_rng(seed).lognormal(np.log(MEDIAN_TOKENS), 1, (options.steps + 4) * EPISODES)
                lengths = draws.astype(int).clip(1, MAX_TOKENS)
                seconds, share = measure(model, lengths, staleness, options)
                durations = lengths * options.token_seconds
                rates.append(options.steps / seconds)
                ideals.append(
                    options.steps / ideal_seconds(durations, options.steps, staleness, options.training_seconds)
                )
                busy.append(share)
            synchronous = synchronous or rates
            speed_up = spread(np.divide(rates, synchronous).tolist())
            print(f"staleness {staleness}: {spread(rates, 3)} steps/s, speed-up {speed_up}, busy share {spread(busy)}")
            print_ratio("  measured / ideal", rates, ideals, "at least 0.9")


if __name__ == "__main__":
    main()
