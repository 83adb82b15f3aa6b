"""LoRA adapters, sleeping and shared memory, on real engines."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from engine_launcher import EngineSpec, launch
from engine_launcher.conformance.models import Reference, build_model
from engine_launcher.embedded.runner import Runner
from engine_launcher.weights.staging import Staging
from rollout import BlockingClient, Client, Limits, RolloutError, Sampling, single_turn
from rollout.client.core import core_of
from rollout.dialects.sglang import SglangDialect
from rollout.errors import EngineError
from tests.support.gradients import uneven_batch
from tests.support.servers import engine_settings, listening_on
from trainer_bridge import PPOTrainer, Schedule, TrainerSpec, train

SAMPLING = Sampling(max_tokens=8, ignore_eos=True)
PROMPT = list(range(50, 200))


def write_adapter(model, folder, seed=0, **settings):
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        lora_alpha=8, init_lora_weights=False, **{"r": 4, "target_modules": "all-linear"} | settings
    )
    peft.get_peft_model(Reference(model).model, config).save_pretrained(folder)
    return folder


def gap(completion, weights):
    return np.abs(completion.logprobs - Reference(weights).of_reply(PROMPT, completion.token_ids)).mean()


def dialect_class(client):
    return type(core_of(client).pool.replicas[0].dialect)


async def is_asleep(client):
    replica = core_of(client).pool.replicas[0]
    if dialect_class(client) is not SglangDialect:
        return await replica._link.get("/is_sleeping", dict) == {"is_sleeping": True}
    # It has no such route, but our receiver sees whether its weights are released.
    (answer,) = await replica.dialect.ask_receivers({"action": "describe"})
    return "asleep" in answer.get("error", "")


@pytest.fixture(
    scope="module",
    params=["embedded", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("vllm", "sglang"))],
)
def engines(request, tiny_model, tmp_path_factory):
    spec = EngineSpec(model=tiny_model, gpus=0, threads=1, lora_rank=4, sleeps=True, **engine_settings(request.param))
    with launch(spec, log_dir=tmp_path_factory.mktemp("logs")) as engines:
        yield engines


@pytest.fixture
async def client(engines, tiny_model):
    async with Client(engines, limits=Limits(backoff=0.01)) as client:
        await client.load_weights(tiny_model, 0)
        yield client


async def test_each_adapter_replaces_the_last_and_whole_weights_end_them(client, engines, tiny_model, tmp_path):
    adapters = [write_adapter(tiny_model, tmp_path / str(seed), seed, use_rslora=bool(seed)) for seed in range(2)]
    for version, weights in enumerate([*adapters, tiny_model], 1):
        assert (await client.load_weights(weights, version, check=Reference(weights))).probe_gap < 1e-3
        async with Client(engines) as newcomer:
            out = await newcomer.generate(PROMPT, SAMPLING)
            scores = await newcomer.score([*PROMPT, *out.token_ids], start=len(PROMPT))
        assert gap(out, weights) < 1e-3 and set(out.versions) == {version}
        np.testing.assert_allclose(scores.logprobs, out.logprobs, atol=1e-3)
    assert gap(out, adapters[1]) > 0.05


async def test_an_adapter_that_is_acknowledged_and_not_used_is_caught(
    engines, client, tiny_model, tmp_path, monkeypatch
):
    adapter = write_adapter(tiny_model, tmp_path)
    monkeypatch.setattr(dialect_class(client), "load_adapter", lambda self, _, version: self._finish_update(version))
    async with Client(engines) as other:
        with pytest.raises(RolloutError, match="differ from the trainer's"):
            await other.load_weights(adapter, 1, check=Reference(adapter))


async def test_generations_outlast_a_sleep(client, tiny_model, tmp_path):
    adapter = write_adapter(tiny_model, tmp_path)
    await client.load_weights(adapter, 1)
    running = asyncio.create_task(client.generate(PROMPT, Sampling(max_tokens=100, ignore_eos=True)))
    await client.generate(PROMPT, Sampling(max_tokens=1))
    async with client.asleep():
        waiting = asyncio.create_task(client.generate(PROMPT, SAMPLING))
        assert await is_asleep(client)
        with pytest.raises(RolloutError, match="asleep"):
            await client.load_weights(tiny_model, 2)
        assert not waiting.done()
    assert len((await running).token_ids) == 100
    assert max(gap(await running, adapter), gap(await waiting, adapter)) < 1e-3 and not client.counters.engine_faults


async def test_an_engine_that_wakes_with_its_first_weights_serves_nothing_from_them(
    client, engines, tiny_model, other_model, monkeypatch
):
    await client.load_weights(other_model, 1, check=Reference(other_model))
    wake = dialect_class(client).wake

    async def wake_and_revert(self):
        await wake(self)
        await self.pause()
        with engines.stage_weights(tiny_model) as path_for:
            await self.load_weights(path_for(0), 1)
        await self.resume()

    monkeypatch.setattr(dialect_class(client), "wake", wake_and_revert)
    async with client.asleep():
        waiting = asyncio.create_task(client.generate(PROMPT, SAMPLING))
    assert gap(await waiting, other_model) < 1e-3 and client.counters.engine_faults == 1


@pytest.mark.parametrize("method", ["sleep", "wake"])
async def test_an_engine_whose_answer_is_lost_is_woken_without_a_restart(client, tiny_model, monkeypatch, method):
    original, faults = getattr(dialect_class(client), method), [EngineError("lost")]

    async def failing_once(self):
        if method == "sleep" or not faults:
            await original(self)
        if faults:
            raise faults.pop()

    monkeypatch.setattr(dialect_class(client), method, failing_once)
    async with client.asleep():
        assert await is_asleep(client)
    assert gap(await client.generate(PROMPT, SAMPLING), tiny_model) < 1e-3
    assert (client.counters.engine_faults, client.counters.restarts) == (1, 0)


@pytest.mark.faults
@pytest.mark.parametrize("engines", ["embedded"], indirect=True)
async def test_an_engine_that_died_is_restarted_and_asleep_before_the_trainer_has_its_turn(client, engines):
    listening_on(int(engines.endpoints()[0].url.rpartition(":")[2])).kill()
    async with client.asleep():
        assert client.counters.restarts == 1
        assert await is_asleep(client)


def test_a_steps_weights_are_written_once_and_to_shared_memory(engines, tiny_model, tmp_path, monkeypatch):
    trainer, exports, links = PPOTrainer(TrainerSpec(model=tiny_model, dtype="float32")), [], []
    save_weights = trainer.save_weights
    monkeypatch.setattr(trainer, "save_weights", lambda folder: exports.append(folder) or save_weights(folder))
    with BlockingClient(engines) as client:
        train(
            client,
            trainer,
            single_turn(lambda task, completion: 1),
            [{"prompt": "one"}],
            out=tmp_path,
            schedule=Schedule(steps=1, group_size=1, groups_per_step=1),
            sampling=SAMPLING,
            # The proof at the start takes three exports.
            on_step=lambda _: links.extend((own / "model.safetensors").stat().st_nlink for own in exports[3:4]),
        )
    assert exports[3].is_relative_to("/dev/shm") and links == [2]
    assert not list(engines.room_for_weights(1).glob("[!.]*"))


def test_weights_go_to_disk_where_shared_memory_is_too_small(tiny_model, tmp_path, monkeypatch):
    disk, memory = tmp_path / "disk", tmp_path / "memory"
    for folder in (disk, memory):
        folder.mkdir()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    staging = Staging(disk, memory, type("Here", (), {"path_on": lambda _, own: own, "forget": lambda _: None}), {})
    with staging.update(Path(tiny_model)) as path_on:
        assert path_on("node").is_relative_to(disk)


def test_the_default_adapter_of_a_model_with_experts_can_be_served(tmp_path):
    model = build_model(tmp_path / "moe", model_type="qwen3_moe", num_experts=4, num_experts_per_tok=2)
    trainer = PPOTrainer(TrainerSpec(model=model, dtype="float32", lora_rank=4, learning_rate=0.01))
    trainer.step(uneven_batch())
    trainer.save_weights(tmp_path / "adapter")
    runner = Runner(model, torch.float32, torch.device("cpu"), 100)
    runner.load_adapter(tmp_path / "adapter")
    assert next(runner.score([5, 6, 7], 0))[0].tolist() == pytest.approx(trainer.logprobs([5, 6, 7]), abs=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_embedded_engine_applies_plain_adapters_and_refuses_others(tmp_path, model_type):
    model = build_model(tmp_path / "model", model_type=model_type)
    runner, adapter = Runner(model, torch.float32, torch.device("cpu"), 100), write_adapter(model, tmp_path / "plain")
    runner.load_adapter(adapter)
    wide = write_adapter(build_model(tmp_path / "wide", model_type=model_type, hidden_size=96), tmp_path / "other")
    dora = write_adapter(model, tmp_path / "dora", use_dora=True)
    (tmp_path / "adapter_config.json").write_text(json.dumps({}))
    for folder, message in ((wide, "does not fit"), (dora, "use_dora"), (tmp_path, "not a LoRA adapter")):
        with pytest.raises(RolloutError, match=message):
            runner.load_adapter(folder)
    assert next(runner.score([5, 6, 7], 0))[0].tolist() == pytest.approx(Reference(adapter)([5, 6, 7]), abs=1e-4)
