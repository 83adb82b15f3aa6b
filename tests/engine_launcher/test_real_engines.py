"""What must hold on every real engine."""

import asyncio

import aiohttp
import numpy as np
import pytest

from engine_launcher import EngineSpec, launch
from rollout import Client, RolloutError, Sampling, collect, single_turn
from tests.support.models import CONTEXT, END, Reference
from tests.support.servers import vllm_settings

PROMPT = list(range(40, 60))


@pytest.fixture(scope="module", params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def engines(request, tiny_model, tmp_path_factory):
    settings = vllm_settings() if request.param == "vllm" else {"kind": "embedded"}
    with launch(EngineSpec(model=tiny_model, gpus=0, threads=1, **settings), log_dir=tmp_path_factory.mktemp("l")) as e:
        yield e


@pytest.fixture
async def client(engines, tiny_model):
    async with Client(engines, model=tiny_model) as client:
        yield client
        if client.version:
            await client.load_weights(tiny_model, 0)


async def metric(engines, name):
    async with aiohttp.ClientSession() as http, http.get(f"{engines.endpoints()[0].url}/metrics") as response:
        lines = (await response.text()).splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.partition(" ")[0].partition(":")[2].startswith(name))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("options", [{}, {"encoding": "pairs"}, {"text": "local"}, {"flush_tokens": 5}], ids=str)
async def test_logprobs_and_text_match_transformers(engines, tiny_model, reference, tokenizer, temperature, options):
    prompts = [PROMPT[: 1 + 3 * index] for index in range(6)]
    sampling = Sampling(max_tokens=24, temperature=temperature, ignore_eos=True)
    async with Client(engines, model=tiny_model, **options) as client:
        outs = await asyncio.gather(*(client.generate(prompt, sampling) for prompt in prompts))
        assert client.counters.local_decodes == (6 if "text" in options else 0)
    for prompt, out in zip(prompts, outs, strict=True):
        assert (len(out.token_ids), out.finish_reason) == (24, "length")
        np.testing.assert_allclose(out.logprobs, reference.of_reply(prompt, out.token_ids, temperature), atol=1e-3)
        # Random tokens make broken characters, which a streaming decoder holds back at the end.
        expected = tokenizer.decode(out.token_ids, skip_special_tokens=True)
        assert out.text.rstrip("\ufffd") == expected.rstrip("\ufffd")


async def test_a_large_seeded_batch_is_repeatable_and_its_samples_differ(client):
    tasks = [{"prompt": f"{index} " + "x" * 150} for index in range(16)]

    async def run():
        groups = await collect(client, single_turn(None), tasks, group_size=4, sampling=Sampling(max_tokens=6), seed=0)
        return [episode.rows[0].token_ids.tobytes() for group in groups for episode in group]

    first = await run()
    assert len(set(first)) == 64
    assert await run() == first


async def test_the_end_token_stays_in_the_ids(client):
    outs = await asyncio.gather(*(client.generate(PROMPT, Sampling(max_tokens=200, seed=s)) for s in range(32)))
    assert {(out.finish_reason, bool(out.token_ids[-1] == END)) for out in outs} == {("stop", True), ("length", False)}
    assert not any("<|im_end|>" in out.text for out in outs)


async def test_the_context_ends_a_completion(client):
    out = await client.generate([50] * (CONTEXT - 3), Sampling(max_tokens=50, ignore_eos=True))
    assert (len(out.token_ids), out.finish_reason) == (3, "length")


async def test_cancelling_frees_the_slot(engines, client):
    before = await metric(engines, "generation_tokens_total")
    sampling = Sampling(max_tokens=CONTEXT - 1, ignore_eos=True)
    calls = [asyncio.create_task(client.generate([50], sampling)) for _ in range(64)]
    while await metric(engines, "generation_tokens_total") == before:
        await asyncio.sleep(0.002)
    for call in calls:
        call.cancel()
    # Had the cancelled requests gone on, they would be done before this one, which is as long and came later.
    await client.generate([50], sampling)
    assert await metric(engines, "generation_tokens_total") - before < 48 * sampling.max_tokens


async def test_an_update_takes_effect_also_for_a_cached_prompt_and_running_requests(client, other_model, reference):
    models = {0: reference, 1: Reference(other_model)}
    prompt, outs, updated = PROMPT * 7, [], False

    async def generate_until_updated():
        while not updated:
            outs.append(await client.generate(prompt, Sampling(max_tokens=110, ignore_eos=True)))

    calls = asyncio.gather(*(generate_until_updated() for _ in range(3)))
    update = await client.load_weights(other_model, 1, check=models[1])
    updated = True
    await calls
    assert update.probe_gap < 1e-4
    assert any(len(out.version_spans) == 2 for out in outs)
    for out in outs:
        for version, start, end in out.version_spans:
            expected = models[version].of_reply(prompt, out.token_ids)
            np.testing.assert_allclose(out.logprobs[start:end], expected[start:end], atol=1e-3)


async def test_weights_that_are_not_the_trainers_are_caught(client, other_model, reference):
    with pytest.raises(RolloutError, match="differ from the trainer's"):
        await client.load_weights(other_model, 1, check=reference)
