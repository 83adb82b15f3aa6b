"""A training run on simulated engines, under seeded faults of every kind. `make test-chaos` runs the long one."""

import asyncio
import itertools
import json
import random
import sys
from collections import Counter

import numpy as np
import pandas
import pytest

from tests.chaos.driver import FAILING_TASKS, SAMPLING, SCHEDULE, TASKS, length_of
from tests.support.simulated_engines import (
    REPLY_FAULTS,
    UPDATE_FAULTS,
    SimulatedCluster,
    distributions,
    logits_of,
    logprobs_of,
)
from tests.support.simulated_run import ROOT

ENGINE_FAULTS = ("kill", "freeze", "babble", "forget_weights", "slow")
QUICK_FAULTS = (*ENGINE_FAULTS, *REPLY_FAULTS, *UPDATE_FAULTS)
# Each ends the driver. The last two then spoil the start of the next.
DRIVER_FAULTS = ("kill_driver", "terminate_driver", "engine_down_at_start", "few_open_files")
FAULTS = (*QUICK_FAULTS, *DRIVER_FAULTS)
SLOWNESS = 20
# Too few for the episodes that run at once.
FEW_FILES = 112
ENDLESS = 10**6


class Chaos:
    def __init__(self, cluster, model, out, seed):
        self.cluster, self.model, self.out, self.random = cluster, model, out, random.Random(seed)
        self.direct = []

    async def start_driver(self, steps=ENDLESS, fault=None):
        for index in range(len(self.cluster.engines)):
            await self.cluster.restart(index)
            self.cluster.engines[index].batches = self.random.random() < 0.5
        if fault == "engine_down_at_start":
            await self.random.choice(self.cluster.engines).kill()
        files = FEW_FILES if fault == "few_open_files" else 1024
        arguments = map(str, (self.cluster.url, self.model, self.out, steps, files))
        self.driver = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.chaos.driver", *arguments, stdout=asyncio.subprocess.PIPE, cwd=ROOT
        )

    async def next_step(self):
        line = await self.driver.stdout.readline()
        assert line, "the driver ended by itself"
        self.step = int(line)

    async def kill_driver(self):
        self.driver.kill()
        await self.driver.wait()

    async def terminate_driver(self):
        """No step that it has reported is lost."""
        self.driver.terminate()
        reported = [self.step, *map(int, (await self.driver.communicate())[0].split())]
        assert self.driver.returncode != 0 and self.saved_step() >= max(reported)

    def saved_step(self):
        return max((int(path.name[5:]) for path in self.out.glob("checkpoints/step-*")), default=0)

    async def strike(self, fault):
        await asyncio.sleep(self.random.uniform(0, 0.15))
        engine = self.random.choice(self.cluster.engines)
        if fault in REPLY_FAULTS:
            engine.reply_faults.append(fault)
        elif fault in UPDATE_FAULTS:
            engine.update_faults.append(fault)
        elif fault in DRIVER_FAULTS:
            await (self.terminate_driver if fault == "terminate_driver" else self.kill_driver)()
            self.direct.append(fault)
            await self.start_driver(fault=fault)
            await self.next_step()
        elif not (engine.dead or engine.frozen or engine.babbles):
            self.direct.append(fault)
            engine.frozen, engine.babbles = fault == "freeze", fault == "babble"
            engine.slowness = SLOWNESS if fault == "slow" else 1
            if fault == "kill":
                await engine.kill()
            if fault == "forget_weights":
                engine.forget_weights()

    def struck(self):
        """Faults that took effect. One that was queued on an engine may have gone with it."""
        engines = [*self.cluster.engines, *self.cluster.retired]
        return Counter([*self.direct, *(fault for engine in engines for fault in engine.struck)])

    async def run(self, faults):
        await self.start_driver()
        try:
            await self.next_step()
            driver_faults = itertools.cycle(DRIVER_FAULTS)
            while self.struck().total() < faults or set(FAULTS) - set(self.struck()):
                lacking = [fault for fault in FAULTS if fault not in self.struck()]
                round_of_faults = [*QUICK_FAULTS, next(driver_faults)] if self.struck().total() < faults else lacking
                for fault in self.random.sample(round_of_faults, len(round_of_faults)):
                    await self.strike(fault)
                    if self.random.random() < 0.5:
                        await self.next_step()
            await self.next_step()
        finally:
            await self.kill_driver()
        # Past every step that a killed driver may have saved, and into the second epoch.
        steps = max(self.step, self.saved_step(), 12) + 5
        await self.start_driver(steps)
        await self.driver.communicate()
        assert self.driver.returncode == 0
        return steps


def check_tasks(out, frame, steps):
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in metrics] == list(range(steps + 1))
    assert not frame.duplicated(["group_id", "sample", "row"]).any()
    assert set(frame[frame["split"] == "eval"]["step"]) == {*range(0, steps, SCHEDULE.eval_every), steps}

    (checkpoint,) = (out / "checkpoints").iterdir()
    position = json.loads((checkpoint / "progress.json").read_text())["position"]
    groups = frame[frame["split"] != "eval"].drop_duplicates("group_id")
    assert not groups.duplicated(["epoch", "task_id"]).any()
    assert position["delivered"] == steps * SCHEDULE.groups_per_step == (groups["split"] == "train").sum()
    assert position["dropped"] == groups["drop_reason"].value_counts().to_dict()
    assert set(position["dropped"]) == {"failed", "equal_rewards"}
    pending = Counter(number // len(TASKS) for number in position["pending"])
    issued = Counter(number // len(TASKS) for number in range(position["issued"]))
    assert Counter(groups["epoch"]) + pending == issued

    _, learned = json.loads((checkpoint / "learned.json").read_text())
    trained = groups[groups["split"] == "train"].groupby("step")["token_ids"]
    assert learned == [sorted(ids[:2].tolist() for ids in own) for _, own in trained]


def check_tokens(frame):
    assert set(frame[frame["status"] == "failed"]["task_id"]) == FAILING_TASKS
    tables = [distributions(logits_of(version), SAMPLING.temperature) for version in range(frame["step"].max() + 1)]
    for record in frame.itertuples():
        versions, sampled = record.versions, record.versions >= 0
        assert sampled.sum() == length_of(int(record.token_ids[0]) - 3)
        for version in set(versions[sampled]):
            expected = logprobs_of(tables[version], record.token_ids)[versions == version]
            np.testing.assert_allclose(record.logprobs[versions == version], expected, atol=1e-6)
        if record.split == "train":
            assert 0 <= record.step - 1 - versions.max() <= record.step - 1 - versions[sampled].min() <= 2


@pytest.mark.parametrize(
    ("seed", "faults"),
    [
        pytest.param(0, 30, marks=pytest.mark.faults),
        pytest.param(1, 1000, marks=pytest.mark.chaos),
    ],
)
async def test_every_task_is_accounted_for_once_and_no_token_is_wrong(tiny_model, tmp_path, seed, faults):
    async with SimulatedCluster(tiny_model, 3, slots=16, seconds_per_token=0.0005) as cluster:
        chaos = Chaos(cluster, tiny_model, tmp_path, seed)
        steps = await chaos.run(faults)
    frame = pandas.read_parquet(tmp_path / "trajectories")
    print(f"{chaos.struck().total()} faults, {steps} steps, {frame['loss_mask'].map(sum).sum()} tokens", chaos.struck())
    check_tasks(tmp_path, frame, steps)
    check_tokens(frame)
    assert not list(tmp_path.rglob(".*"))
