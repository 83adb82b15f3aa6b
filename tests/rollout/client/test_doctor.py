"""The real embedded engine, behind a proxy that spoils one thing at a time."""

import aiohttp
import pytest
from aiohttp import web

from engine_launcher.conformance.models import CHATML, Reference, build_model, build_tokenizer
from rollout import Client, Limits
from rollout.client.doctor import examine

ROUTE = "/inference/v1/rollout"


@pytest.fixture
async def failures(fake, embedded_url, tiny_model):
    async with Client(embedded_url) as client:
        await client.load_weights(tiny_model, 0)

    async def run(force=(), spoil=lambda body, choice: None, model=tiny_model, tokenize=False, warnings=()):
        async def forward(request, body):
            if request.path == ROUTE and body:
                body["sampling_params"] |= dict(force)
            async with http.request(request.method, embedded_url + request.path, json=body) as response:
                document = await response.json()
            if "features" in document:
                document["features"].remove("batch")
                document["warnings"] = warnings
            if "choices" in document:
                spoil(body, document["choices"][0])
            return web.json_response(document, status=response.status)

        fake.default = forward
        fake.routes = dict.fromkeys([ROUTE, f"{ROUTE}/score", *(["/tokenize"] * tokenize)], forward)
        async with (
            aiohttp.ClientSession() as http,
            Client(
                fake.url, model=model, encoding="pairs", limits=Limits(retries=0, backoff=0, outage_timeout=0)
            ) as client,
        ):
            return {check: detail for check, status, detail in await examine(client) if status == "fail"}

    return run


def report_raw_logprobs(model):
    reference = Reference(model)

    def spoil(body, choice):
        ids = [token_id for _, token_id in choice["compact_logprobs"]]
        choice["compact_logprobs"] = list(zip(reference.of_reply(body["token_ids"], ids).tolist(), ids, strict=True))

    return spoil


async def test_a_sound_engine_passes_and_is_only_read(fake, failures):
    assert await failures() == {}
    assert set(fake.calls) == {"generate", f"{ROUTE}/score", "/tokenize"}


async def test_a_fast_path_that_is_off(failures, caplog):
    found = await failures(warnings=["its fast path is off"])
    assert list(found) == ["fast path"] and "its fast path is off" in found["fast path"]
    assert "An engine says that its fast path is off" in caplog.text


async def test_missing_logprobs(failures):
    assert list(await failures(spoil=lambda body, choice: choice.pop("compact_logprobs"))) == ["token ids and logprobs"]


async def test_other_text_from_an_engine_that_does_not_tokenize(failures):
    assert list(await failures(spoil=lambda body, choice: choice.update(text="other"))) == ["tokenizer"]


async def test_logprobs_of_other_weights(failures, other_model):
    assert "rescoring" in await failures(spoil=report_raw_logprobs(other_model))


async def test_raw_logprobs(failures, tiny_model):
    found = await failures(spoil=report_raw_logprobs(tiny_model))
    assert list(found) == ["temperature"] and "processed_logprobs" in found["temperature"]


@pytest.mark.parametrize("force", [{"top_p": 0.9}, {"top_k": 50}, {"max_tokens": 16}])
async def test_a_forced_setting(failures, force):
    assert "--generation-config vllm" in (await failures(force))["hidden sampling defaults"]


async def test_top_k_that_logprobs_do_not_show(failures, tiny_model):
    found = await failures({"top_k": 20}, report_raw_logprobs(tiny_model))
    assert "as under top-k" in found["hidden sampling defaults"]


async def test_one_seed_for_all(failures):
    assert "group diversity" in await failures({"seed": 42})


async def test_identical_samples_of_a_certain_model_are_no_failure(fake, client):
    fake.logprob = -0.01
    assert ("group diversity", "skip") in [finding[:2] for finding in await examine(client, quick=True)]


async def test_other_added_tokens(failures, tmp_path):
    tokenizer = build_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(build_model(tmp_path))
    assert list(await failures(model=tmp_path, tokenize=True)) == ["tokenizer"]


async def test_a_template_that_rewrites_history(failures, tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.content if m.role == 'user' else '...' }}")
    assert list(await failures(model=build_model(tmp_path, chat_template=template))) == ["chat template"]


async def test_a_plugin_that_is_off_is_named_on_the_stock_route(fake):
    fake.routes[ROUTE] = {"protocol": 0, "warnings": ["the plugin is off"]}
    async with Client(fake.url, limits=Limits(retries=0)) as client:
        found = {check: detail for check, status, detail in await examine(client) if status == "fail"}
    assert fake.route == "/inference/v1/generate" and "the plugin is off" in found["fast path"]
