"""Training that overlaps generation, and that loses engines, on real ones."""

import os
import signal
from contextlib import nullcontext

import numpy as np
import pandas
import pytest

from engine_launcher import EngineSpec, launch
from engine_launcher.conformance.models import Reference
from rollout import BlockingClient, Limits, Sampling
from rollout.client.core import core_of
from tests.support.servers import engine_settings, listening_on, wait_for
from trainer_bridge import PPOTrainer, Schedule, TrainerSpec, train

TEMPERATURE = 0.8
# Mostly short, with a long one now and then.
TASKS = [{"prompt": [50 + number], "length": 240 if number % 4 == 3 else 12} for number in range(16)]
EMBEDDED = pytest.param("embedded", marks=pytest.mark.faults)


async def agent(session, task):
    sampling = Sampling(max_tokens=task["length"], temperature=TEMPERATURE, ignore_eos=True)
    return float((await session.generate(task["prompt"], sampling)).token_ids.mean() / 100)


class RecordingTrainer(PPOTrainer):
    """Keeps every version of its weights."""

    def __init__(self, model, folder):
        super().__init__(TrainerSpec(model=model, learning_rate=3e-3, dtype="float32", gpus=0))
        self.versions, self._folder = [Reference(model)], folder

    def step(self, batch):
        result = super().step(batch)
        self.save_weights(self._folder / str(len(self.versions)))
        self.versions.append(Reference(self._folder / str(len(self.versions))))
        return result


def run(client, trainer, out, steps, on_step=None):
    schedule = Schedule(steps=steps, group_size=3, groups_per_step=2, max_staleness=2)
    sampling = Sampling(temperature=TEMPERATURE)
    history = train(client, trainer, agent, TASKS, out=out, schedule=schedule, sampling=sampling, on_step=on_step)
    return history, pandas.read_parquet(out / "trajectories")


def gaps(frame, references, shift=0):
    """For each token, how far its logprob is from that of the weights of its version."""
    found = []
    for record in frame.itertuples():
        for version in set(record.versions[1:]):
            expected = references[version + shift](record.token_ids, TEMPERATURE)
            found.append(np.abs(record.logprobs[1:] - expected)[record.versions[1:] == version])
    return np.concatenate(found)


def launched(kind, model, logs, replicas):
    return launch(EngineSpec(model=model, gpus=0, threads=1, replicas=replicas, **engine_settings(kind)), log_dir=logs)


@pytest.mark.parametrize("kind", [EMBEDDED, pytest.param("vllm", marks=pytest.mark.vllm)])
def test_every_token_matches_the_weights_of_its_version(tiny_model, tmp_path, kind, embedded_url):
    trainer = RecordingTrainer(tiny_model, tmp_path)
    server = nullcontext(embedded_url) if kind == "embedded" else launched(kind, tiny_model, tmp_path, 1)
    with server as engines, BlockingClient(engines, flush_tokens=32) as client:
        history, frame = run(client, trainer, tmp_path / "run", steps=8)
    ages = {
        step - 1 - version for step, own in zip(frame["step"], frame["versions"], strict=True) for version in own[1:]
    }
    assert ages == {0, 1, 2} and max(metrics["staleness_max"] for metrics in history[1:]) == 2
    assert any(len(set(versions[1:])) > 1 for versions in frame["versions"])
    assert gaps(frame, trainer.versions).max() < 1e-3
    assert np.median(gaps(frame, trainer.versions, shift=1)) > 1e-2
    assert any(metrics["ratio_p01"] < 0.9 < 1.1 < metrics["ratio_p99"] for metrics in history[1:])


@pytest.mark.parametrize("kind", [EMBEDDED, pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.chaos])])
def test_killing_or_freezing_one_of_two_engines_costs_no_sample(tiny_model, tmp_path, kind):
    trainer = RecordingTrainer(tiny_model, tmp_path)
    with (
        launched(kind, tiny_model, tmp_path, 2) as engines,
        BlockingClient(engines, flush_tokens=16, limits=Limits(stall_timeout=8, connect_timeout=8)) as client,
    ):

        def strike(metrics):
            if metrics["step"] in (2, 6):
                index = metrics["step"] // 6
                server = listening_on(int(engines.endpoints()[index].url.rpartition(":")[2]))
                os.killpg(server.pid, (signal.SIGKILL, signal.SIGSTOP)[index])
            if metrics["step"] == 5:
                wait_for(lambda: client.counters.restarts and not core_of(client).pool.replicas[0].state.fault, 400)

        history, frame = run(client, trainer, tmp_path / "run", steps=9, on_step=strike)
        # The frozen one is first given time to answer.
        wait_for(lambda: client.counters.restarts >= 2)
    assert len(frame) == 9 * 6 and set(frame["status"]) == {"ok"} and set(frame["split"]) == {"train"}
    assert [len(ids) - 1 for ids in frame["token_ids"]] == [TASKS[task_id]["length"] for task_id in frame["task_id"]]
    assert gaps(frame, trainer.versions).max() < 1e-3
    assert history[-1]["engine_faults"] >= 2
