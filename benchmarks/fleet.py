"""`train()` on many simulated engines: the client's CPU and its event loop's stalls, and the cost of a straggler."""

import argparse
import asyncio
import logging
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.report import print_machine, print_ratio, spread
from engine_launcher.conformance.models import build_model
from rollout import BlockingClient, Sampling, Session, Task
from rollout.client.core import core_of
from tests.support.simulated_run import SimulatedTrainer, cluster_process
from trainer_bridge import Schedule, train

SLOTS, GROUP_SIZE, PROMPT_TOKENS = 256, 8, 100
MEDIAN_TOKENS, MAX_TOKENS, TOKEN_SECONDS = 100, 512, 0.01
CHECK_SECONDS = 0.3
TICK_SECONDS = 0.005
SLOWNESS = 20


class Run(NamedTuple):
    step_seconds: list[float]
    microseconds_per_episode: float
    stall_milliseconds: float
    left_out: int
    checks_per_update: float
    megabytes: float


class Trainer(SimulatedTrainer):
    checks = 0

    def logprobs(self, token_ids: list[int], temperature: float) -> Any:
        self.checks += 1
        time.sleep(CHECK_SECONDS)
        return super().logprobs(token_ids, temperature)


async def record_stalls(stalls: list[float]) -> None:
    while True:
        start = time.monotonic()
        await asyncio.sleep(TICK_SECONDS)
        stalls[0] = max(stalls[0], time.monotonic() - start - TICK_SECONDS)


def measure(model: str, engines: int, schedule: Schedule, seed: int, stragglers: int = 0) -> Run:
    draws, marks, stalls, trainer, finished = np.random.default_rng(seed), [], [0.0], Trainer(remembers=False), 0

    async def agent(session: Session, task: Task) -> float:
        nonlocal finished
        tokens = min(1 + int(draws.lognormal(np.log(MEDIAN_TOKENS), 1)), MAX_TOKENS)
        await session.generate(task["prompt"], Sampling(max_tokens=tokens))
        finished += 1
        return float(tokens % 2)

    def mark(_: object) -> None:
        marks.append((time.monotonic(), time.process_time(), trainer.checks, psutil.Process().memory_info().rss))

    tasks = [{"prompt": [3 + number % 300] * PROMPT_TOKENS} for number in range(schedule.groups_per_step)]
    with cluster_process(model, engines, SLOTS, TOKEN_SECONDS, batches=True) as fleet:
        for index in range(stragglers):
            fleet.report(f"/slow/{index}/{SLOWNESS}", b"")
        # Without seeds, every engine's probe differs, which is the most work for the trainer.
        with BlockingClient(fleet, model=model, send_seeds=False) as client, tempfile.TemporaryDirectory() as out:
            watch = asyncio.run_coroutine_threadsafe(record_stalls(stalls), core_of(client).loop)
            train(client, trainer, agent, tasks, out=out, schedule=schedule, on_step=mark)
            watch.cancel()
    wall, cpu, checks, memory = np.transpose(marks)
    return Run(
        np.diff(wall).tolist(),
        1e6 * (cpu[-1] - cpu[0]) / finished,
        1e3 * stalls[0],
        client.counters.engine_faults,
        (checks[-1] - checks[0]) / schedule.steps,
        memory.max() / 1e6,
    )


def compare_fleets(model: str, options: argparse.Namespace) -> None:
    groups = options.episodes // GROUP_SIZE
    schedule = Schedule(steps=2, group_size=GROUP_SIZE, groups_per_step=groups, max_staleness=options.staleness)
    runs = defaultdict(list)
    for seed in range(options.rounds):
        for engines in (16, options.engines):
            runs[engines].append(measure(model, engines, schedule, seed))
    for engines, rounds in runs.items():
        figures = (f"{name} {spread([getattr(run, name) for run in rounds], 0)}" for name in Run._fields[1:])
        print(f"{engines} engines: {'; '.join(figures)}")
    few, many = ([run.microseconds_per_episode for run in rounds] for rounds in runs.values())
    print_ratio(f"CPU per episode, {options.engines} engines / 16", many, few, "at most 1.25")
    print(f"Longest stall: {max(run.stall_milliseconds for run in runs[options.engines]):.0f} ms; target at most 250")


def compare_stragglers(model: str, options: argparse.Namespace) -> None:
    schedule = Schedule(steps=2, group_size=GROUP_SIZE, groups_per_step=64)
    rounds = [
        [measure(model, 8, schedule, seed, slow).step_seconds for slow in (0, 1)] for seed in range(options.rounds)
    ]
    for name, (healthy, slowed) in zip(("first", "second"), np.transpose(rounds, (2, 1, 0)).tolist(), strict=True):
        print(f"The {name} step on 8 engines: {spread(healthy)} s")
        print_ratio(f"  with one {SLOWNESS} times as slow", slowed, healthy, "at most 2")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=16384, help="in each of two steps")
    parser.add_argument("--staleness", type=int, default=1, help="above 0, updates interrupt running episodes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["fleets", "stragglers"])
    options = parser.parse_args()
    logging.basicConfig()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        model = build_model(Path(folder))
        for name, compare in (("fleets", compare_fleets), ("stragglers", compare_stragglers)):
            if options.only in (None, name):
                compare(model, options)


if __name__ == "__main__":
    main()
