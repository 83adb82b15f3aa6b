"""What only SGLang gets wrong about adapters. What all engines share is in weights/test_adapters_and_sleep.py."""

import pytest

from engine_launcher import EngineSpec, launch
from rollout import BlockingClient, Client, Limits, RolloutError, single_turn
from rollout.client.core import core_of
from rollout.dialects.openai import ADAPTER_NAME
from tests.engine_launcher.weights.test_adapters_and_sleep import PROMPT, SAMPLING, gap, write_adapter
from tests.support.servers import engine_settings
from trainer_bridge import PPOTrainer, Schedule, TrainerSpec, train

pytestmark = pytest.mark.sglang


@pytest.fixture(scope="module")
def engines(tiny_model, tmp_path_factory):
    spec = EngineSpec(model=tiny_model, gpus=0, threads=1, lora_rank=4, sleeps=True, **engine_settings("sglang"))
    with launch(spec, log_dir=tmp_path_factory.mktemp("logs")) as engines:
        yield engines


@pytest.fixture
async def client(engines, tiny_model):
    async with Client(engines, limits=Limits(backoff=0.01)) as client:
        await client.load_weights(tiny_model, 0)
        yield client


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha_pattern": {"q_proj": 64}}, "alpha_pattern"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"use_dora": True}, "DoRA"),
        ({"target_modules": ["q_proj"]}, "lacks .*v_proj.*change lora_targets"),
        ({"target_modules": ["k_proj", "up_proj", "o_proj"]}, "not adapt k_proj, up_proj in"),
    ],
)
async def test_an_adapter_that_it_would_apply_only_in_part_is_refused(client, tiny_model, tmp_path, settings, message):
    with pytest.raises(RolloutError, match=message):
        await client.load_weights(write_adapter(tiny_model, tmp_path, **settings), 1)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["gate_proj", "o_proj"]], ids=str)
async def test_an_adapter_may_leave_out_some_parts_of_a_fused_layer(client, tiny_model, tmp_path, targets):
    await client.load_weights(write_adapter(tiny_model, tmp_path, r=2, target_modules=targets), 1)
    out = await client.generate(PROMPT, SAMPLING)
    assert gap(out, tmp_path) < 1e-3 < gap(out, tiny_model)


async def test_a_client_from_before_the_adapter_gets_no_tokens_of_the_base_model(client, engines, tiny_model, tmp_path):
    async with Client(engines, limits=Limits(backoff=0.01)) as earlier:
        await client.load_weights(write_adapter(tiny_model, tmp_path), 1)
        out = await earlier.generate(PROMPT, SAMPLING)
    assert gap(out, tmp_path) < 1e-3 and set(out.versions) == {1}


async def test_a_request_cannot_bring_back_an_adapter_that_whole_weights_ended(client, tiny_model, tmp_path):
    await client.load_weights(write_adapter(tiny_model, tmp_path), 1)
    await client.load_weights(tiny_model, 2)
    with pytest.raises(RolloutError, match="never been loaded"):
        await core_of(client).pool.replicas[0]._link.post("/generate", {"input_ids": [5], "lora_path": ADAPTER_NAME})


def test_an_adapter_is_trained_while_the_engine_sleeps(engines, tiny_model, tmp_path):
    spec, steps = TrainerSpec(model=tiny_model, dtype="float32", lora_rank=4, learning_rate=0.01), []
    with BlockingClient(engines) as client:
        client.load_weights(tiny_model, 0)
        train(
            client,
            trainer := PPOTrainer(spec),
            single_turn(lambda task, completion: float(completion.token_ids[0] % 2)),
            [{"prompt": "one"}],
            out=tmp_path / "run",
            schedule=Schedule(steps=2, group_size=8, groups_per_step=1, max_staleness=0, take_turns=True),
            sampling=SAMPLING,
            on_step=steps.append,
        )
        out = client.generate(PROMPT, SAMPLING)
    trainer.save_weights(tmp_path / "adapter")
    assert len(steps) >= 2 and gap(out, tmp_path / "adapter") < 1e-3 < gap(out, tiny_model)
