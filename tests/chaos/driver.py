"""The training run that the chaos test keeps killing: `python -m tests.chaos.driver CLUSTER MODEL OUT STEPS FILES`."""

import asyncio
import contextlib
import random
import resource
import sys

import msgspec

from rollout import BlockingClient, Limits, Sampling
from tests.support.simulated_run import SimulatedFleet, SimulatedTrainer
from trainer_bridge import Schedule, train

TASKS = [{"prompt": [number + 3, 7]} for number in range(50)]
FAILING_TASKS = {7, 17, 27}
HELD_OUT = [{"prompt": [number + 100, 7]} for number in range(2)]
SAMPLING = Sampling(temperature=0.8)
SCHEDULE = Schedule(
    steps=1, group_size=3, groups_per_step=4, max_staleness=2, drop_equal_rewards=True, eval_every=4, checkpoint_every=3
)
LIMITS = Limits(stall_timeout=1.0, connect_timeout=5, retries=12, backoff=0.005)


def length_of(task_id):
    return min(600, int(random.Random(task_id).lognormvariate(4, 1)) + 1)


async def exit_soon():
    sys.exit(0)


async def agent(session, task):
    """Those of `FAILING_TASKS` always fail, each in its own way, and every tenth has equal rewards."""
    task_id = task["prompt"][0] - 3
    out = await session.generate(task["prompt"], msgspec.structs.replace(SAMPLING, max_tokens=length_of(task_id)))
    if task_id == 7:
        raise KeyError("this task is broken")
    if task_id == 17:
        sys.exit(0)
    if task_id == 27:
        await asyncio.create_task(exit_soon())
    if task_id == 33:
        # It succeeds, unless a stop comes now, which must not wait for it.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.1)
    return 0.0 if task_id % 10 == 0 else float(out.logprobs.sum())


def main(cluster, model, out, steps, files):
    resource.setrlimit(resource.RLIMIT_NOFILE, (int(files), int(files)))
    with BlockingClient(SimulatedFleet(cluster), model=model, flush_tokens=16, limits=LIMITS) as client:
        train(
            client,
            SimulatedTrainer(seconds_per_step=0.05),
            agent,
            TASKS,
            out=out,
            schedule=msgspec.structs.replace(SCHEDULE, steps=int(steps)),
            sampling=SAMPLING,
            eval_tasks=HELD_OUT,
            on_step=lambda metrics: print(metrics["step"], flush=True),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
