"""Recorded replies of the routes that have a parser of their own, and their faults."""

import json
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web

from rollout import Client, RolloutError, Sampling
from rollout.client.core import core_of
from rollout.dialects import EngineError, RefusedError, ReplyError, Request
from rollout.dialects.base import Preferences, encode_body
from rollout.dialects.sglang import SglangDialect, _ModelInfo, _parse_answers, _ServerInfo
from rollout.dialects.vllm_completions import CompletionsDialect

RECORDED = Path(__file__).parent / "replies"
SGLANG = SglangDialect(None, Preferences("packed", True, None), _ModelInfo("m"), _ServerInfo(), [])


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def parse(dialect, document):
    return dialect.parse(SGLANG if dialect is SglangDialect else dialect, json.dumps(document).encode(), 49152)


@pytest.mark.parametrize("name", ["abort", "abort_by_pause", "eos", "length", "stop_string", "retract_across_update"])
def test_recorded_sglang_replies(name):
    document = recorded(f"sglang-1.0.1/{name}")
    reply, meta = parse(SglangDialect, document), document["meta_info"]
    assert (reply.token_ids.tolist(), reply.text) == (document["output_ids"], document["text"])
    assert reply.logprobs.tolist() == [entry[0] for entry in meta["output_token_logprobs"]]
    assert reply.finish_reason == meta["finish_reason"]["type"]
    assert [span.end for span in reply.label_spans] == [span["end"] for span in meta["weight_versions"]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda meta: meta["output_token_logprobs"].append([-1, 5, None]), ReplyError, "unequal lengths"),
        (lambda meta: meta["output_token_logprobs"].reverse(), ReplyError, "disagree at position 0"),
        (lambda meta: meta["output_token_logprobs"][2].__setitem__(0, None), ReplyError, r"logprobs\[2\]"),
        (lambda meta: meta["output_token_logprobs"][2].__setitem__(0, float("nan")), ReplyError, r"logprobs\[2\]"),
        (lambda meta: meta.pop("output_token_logprobs"), ReplyError, "unequal lengths"),
        (lambda meta: meta.update(finish_reason={"type": "abort", "status_code": 400}), RefusedError, "400"),
        (lambda meta: meta.update(finish_reason={"type": "abort", "status_code": 503}), EngineError, "503"),
        (lambda meta: meta.update(finish_reason={"type": "stop", "matched": "NaN happened"}), EngineError, "finite"),
    ],
)
def test_faults_in_an_sglang_reply(change, error, message):
    document = recorded("sglang-1.0.1/eos")
    change(document["meta_info"])
    with pytest.raises(error, match=message):
        parse(SglangDialect, document)


def test_an_sglang_error_is_quoted():
    with pytest.raises(ReplyError, match="context length"):
        parse(SglangDialect, recorded("sglang-1.0.1/too_long"))


def test_the_recorded_completions_reply():
    document = recorded("vllm-0.32.0/completions_length")
    reply, (choice,) = parse(CompletionsDialect, document), document["choices"]
    assert (reply.token_ids.tolist(), reply.text) == (choice["token_ids"], "To find 2+3, let")
    assert reply.logprobs.tolist() == choice["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda choice: choice.pop("token_ids"), RefusedError, "--enable-scale-out"),
        (lambda choice: choice["token_ids"].pop(), ReplyError, "unequal lengths"),
        (lambda choice: choice.update(logprobs=None), ReplyError, "logprobs is missing"),
        (lambda choice: choice["logprobs"]["token_logprobs"].__setitem__(3, -9999.0), ReplyError, r"\[3\]"),
        (lambda choice: choice["logprobs"]["token_logprobs"].__setitem__(3, None), ReplyError, r"\[3\]"),
    ],
)
def test_faults_in_a_completions_reply(change, error, message):
    document = recorded("vllm-0.32.0/completions_length")
    change(document["choices"][0])
    with pytest.raises(error, match=message):
        parse(CompletionsDialect, document)


async def test_a_server_that_is_no_engine_is_refused(new_fake):
    fake = await new_fake(compact=False)
    fake.routes["/v1/models"] = lambda *_: web.Response(status=404)
    with pytest.raises(RolloutError, match="speaks none of"):
        await Client(fake.url).__aenter__()


@pytest.mark.parametrize(
    ("server", "warning"),
    [({"device": "cpu"}, "no seeds on a CPU"), ({"speculative_algorithm": "EAGLE"}, "ignores"), ({}, "slower sampler")],
)
async def test_what_a_seed_does_to_sglang_is_said_once(fake, tiny_model, caplog, server, warning):
    fake.routes = {"/model_info": {"model_path": tiny_model}, "/server_info": server | {"max_req_input_len": 94}}
    async with Client(fake.url, engine="sglang") as client:
        dialect = core_of(client).pool.replicas[0].dialect
    for seed in (None, 1, 2):
        dialect.encode(Request("id", [5], Sampling(), 1, seed))
        assert caplog.text.count(warning) == (seed is not None)
    assert dialect.context_length == 100


def sglang_with(fake, model, **server):
    controls = ("/pause_generation", "/flush_cache", "/release_memory_occupation")
    fake.routes = {"/model_info": {"model_path": model}, "/server_info": server} | dict.fromkeys(controls, ())
    return Client(fake.url, engine="sglang")


@pytest.mark.parametrize("flags", [(), ("enable_memory_saver",), ("enable_weights_cpu_backup",)])
async def test_sglang_is_not_put_to_sleep_if_it_would_keep_its_gpu_or_lose_its_weights(fake, tiny_model, flags):
    async with sglang_with(fake, tiny_model, device="cuda", **dict.fromkeys(flags, True)) as client:
        with pytest.raises(RefusedError, match="--enable-memory-saver --enable-weights-cpu-backup"):
            await core_of(client).pool.replicas[0].dialect.sleep()
    assert "/release_memory_occupation" not in fake.calls


@pytest.mark.parametrize("has_plugin", [False, True])
async def test_sglang_on_a_cpu_is_asked_to_release_memory_only_if_it_survives_that(fake, tiny_model, has_plugin):
    states = [{"rollout_sleeps_on_cpu": True} if has_plugin else {}]
    async with sglang_with(fake, tiny_model, device="cpu", internal_states=states) as client:
        await core_of(client).pool.replicas[0].dialect.sleep()
    assert "/pause_generation" in fake.calls and ("/release_memory_occupation" in fake.calls) == has_plugin


async def test_an_sglang_that_cannot_have_released_memory_is_not_asked_to_take_it_back(fake, tiny_model):
    async with sglang_with(fake, tiny_model, device="cuda") as client:
        await core_of(client).pool.replicas[0].dialect.wake()
    assert "/resume_memory_occupation" not in fake.calls


@pytest.mark.parametrize("parallelism", ["dp_size", "pp_size"])
async def test_sglang_takes_only_files_if_some_of_its_workers_cannot_answer(fake, tiny_model, parallelism):
    states = [{"rollout_receives_weights": True}]
    async with sglang_with(fake, tiny_model, internal_states=states, **{parallelism: 2}) as client:
        with pytest.raises(RefusedError, match="use replicas"):
            await core_of(client).pool.replicas[0].dialect.ask_receivers({"action": "describe"})


def test_the_answers_of_sglangs_attention_groups_are_joined_by_rank():
    message = '{"1": {"error": "b"}} | {"0": {}, "1": {"error": "b"}}'
    assert _parse_answers({"message": message}) == [{}, {"error": "b"}]
    for reply in ({"message": "Success"}, None):
        with pytest.raises(ReplyError, match="unexpected reply"):
            _parse_answers(reply)


async def test_an_sglang_without_adapters_says_how_to_start_it(fake, tiny_model):
    async with sglang_with(fake, tiny_model) as client:
        with pytest.raises(RefusedError, match="--enable-lora"):
            await core_of(client).pool.replicas[0].dialect.load_adapter("adapter", 1)


@pytest.mark.parametrize("largest", [0, 9, 10, 49151, 2**18, 2**31 - 1])
@pytest.mark.parametrize("length", [1, 511, 512, 5000])
def test_an_array_of_ids_is_written_as_its_list_would_be(largest, length):
    ids = np.random.default_rng(0).integers(0, largest, length, np.int32, endpoint=True)
    ids[-1] = largest
    assert json.loads(encode_body({"ids": ids[::-1], "n": 1})) == {"ids": ids[::-1].tolist(), "n": 1}
