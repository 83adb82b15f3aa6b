"""The shipped suite on every real set-up, with what only our own set-ups promise."""

import asyncio
import contextlib
import json
import re
from typing import ClassVar

import aiohttp
import numpy as np
import pytest

from engine_launcher import EngineSpec, launch
from engine_launcher.conformance import EngineConformance
from engine_launcher.conformance.models import CONTEXT, VOCAB_SIZE, Reference, build_model, build_tokenizer
from rollout import BlockingClient, Client, Limits, RolloutError, Sampling
from rollout.blocking import examine_blocking
from rollout.client.core import core_of
from tests.support.servers import engine_settings

KEY = "the-secret-key"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


async def post(engines, route, body=None, headers=AUTHORIZED):
    async with aiohttp.ClientSession() as http:
        response = await http.post(engines.endpoints()[0].url + route, json=body, headers=headers)
        return response.status, await response.text()


async def generated_tokens(engines):
    async with aiohttp.ClientSession(headers=AUTHORIZED) as http:
        lines = (await (await http.get(f"{engines.endpoints()[0].url}/metrics")).text()).splitlines()
    return sum(float(line.split()[-1]) for line in lines if re.match(r"\w+:generation_tokens_total", line))


@contextlib.contextmanager
def launched(kind, model, logs, **settings):
    spec = EngineSpec(model=model, gpus=0, threads=1, **engine_settings(kind), **settings)
    with launch(spec, log_dir=logs, api_key=KEY) as engines:
        yield engines
    assert KEY not in (logs / "engine-0.log").read_text()


@pytest.fixture(scope="module")
def stock_vllm(tiny_model, tmp_path_factory):
    with launched("vllm_paced", tiny_model, tmp_path_factory.mktemp("logs"), plugin=False) as engines:
        yield engines


class Launched(EngineConformance):
    settings: ClassVar = {}

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tiny_model):
        return tiny_model

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, model, tmp_path_factory):
        with launched(cls.kind, model, tmp_path_factory.mktemp("logs"), **cls.settings) as engines:
            yield engines

    def test_a_url_and_a_key_are_enough_to_get_the_best_route_and_its_text(self, engines):
        url = engines.endpoints()[0].url
        for text, local_decodes in (("auto", self.route == "/inference/v1/generate"), ("engine", 0)):
            with BlockingClient(url, api_key=KEY, text=text, **self.client_options) as client:
                client.generate("one", Sampling(max_tokens=2))
                assert (client.routes, client.counters.local_decodes) == ({url: self.route}, local_decodes)
        with pytest.raises(RolloutError, match="API key"):
            BlockingClient(url).__enter__()

    async def test_the_route_needs_the_key(self, engines):
        assert (await post(engines, self.route, {}, headers={}))[0] == 401

    def test_the_doctor_skips_only_the_tools_that_the_template_lacks(self, client):
        assert [finding.check for finding in examine_blocking(client) if finding.status != "pass"] == ["tool calls"]

    async def test_a_busy_engine_shows_progress(self, engines):
        async with Client(engines, **self.client_options) as client, asyncio.timeout(60):
            progress = asyncio.create_task(core_of(client).pool.replicas[0].dialect.wait_for_progress())
            while not progress.done():
                await client.generate([50], Sampling(max_tokens=50, ignore_eos=True))
            await progress

    @pytest.mark.parametrize("keep", [False, True])
    def test_an_old_prefix_serves_new_weights_only_on_request(self, engines, model, next_model, keep):
        if keep and self.kind == "vllm_paced":
            pytest.skip("the paced worker has no cache")
        prompt, sampling = list(range(50, 200)), Sampling(max_tokens=8, ignore_eos=True)
        with (
            BlockingClient(engines, keep_prefix_cache=keep, **self.client_options) as client,
            BlockingClient(engines) as restorer,
        ):
            client.generate(prompt, sampling)
            assert client.load_weights(next_model, 1, check=Reference(next_model)).verified
            out = client.generate(prompt, sampling)
            restorer.load_weights(model, 0)
        assert (np.abs(out.logprobs - Reference(next_model).of_reply(prompt, out.token_ids)).mean() > 0.05) == keep

    def test_the_doctor_names_a_wrong_tokenizer(self, engines, tmp_path):
        build_model(tmp_path)
        build_tokenizer(corpus="Invent a name for a boat and say why").save_pretrained(tmp_path)
        with BlockingClient(engines, model=tmp_path, **self.client_options) as client:
            failed = [(check, detail) for check, status, detail in examine_blocking(client) if status == "fail"]
        assert [check for check, _ in failed] == ["tokenizer"] and "not the engine's model" in failed[0][1]


class WithSeedsAndMetrics(Launched):
    @pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
    async def test_every_control_route_needs_the_key(self, engines, headers):
        routes = "collective_rpc update_weight_version update_weights init_weight_transfer_engine pause resume sleep"
        routes += " reset_prefix_cache abort_requests invocations tokenize"
        statuses = {route: (await post(engines, f"/{route}", {}, headers))[0] for route in routes.split()}
        assert statuses == dict.fromkeys(statuses, 401)

    async def test_an_idle_engine_shows_no_progress(self, engines):
        async with Client(engines, **self.client_options) as client:
            await client.generate([50], Sampling(max_tokens=1))
            await asyncio.sleep(0.2)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(core_of(client).pool.replicas[0].dialect.wait_for_progress(), 1)

    def test_a_seed_repeats_its_sample(self, client):
        first, again, other = (client.generate([50], Sampling(max_tokens=12, seed=seed)) for seed in (1, 1, 2))
        assert first.token_ids.tolist() == again.token_ids.tolist() != other.token_ids.tolist()

    @pytest.mark.parametrize("flush_tokens", [None, 2])
    async def test_a_closed_connection_frees_the_slot(self, engines, flush_tokens, monkeypatch):
        monkeypatch.setattr("rollout.client.replica.Replica._abort_soon", lambda *_: None)
        before, sampling = await generated_tokens(engines), Sampling(max_tokens=CONTEXT - 1, ignore_eos=True)
        async with Client(engines, flush_tokens=flush_tokens, **self.client_options) as client:
            calls = [asyncio.create_task(client.generate([50], sampling)) for _ in range(32)]
            while await generated_tokens(engines) < before + 100:
                await asyncio.sleep(0.002)
            for call in calls:
                call.cancel()
            # Had the cancelled requests gone on, they would end before this one, which is as long and came later.
            await client.generate([50], sampling)
        assert await generated_tokens(engines) - before < 24 * sampling.max_tokens


class Vllm(WithSeedsAndMetrics):
    def test_more_stops_and_alternatives_than_its_own_limits_allow(self, client):
        stops = {"stop": tuple(f"never {n}" for n in range(9)), "stop_token_ids": tuple(range(100, 300))}
        assert len(client.generate([50], Sampling(max_tokens=2, **stops)).token_ids)
        assert client.score([50, 51], top_k=64).top_logprobs.shape == (1, 64)

    async def test_requests_outlast_a_pause_by_someone_else(self, engines, model):
        sampling, limits = Sampling(max_tokens=60, ignore_eos=True), Limits(retries=1, outage_timeout=0)
        async with Client(engines, limits=limits, **self.client_options) as client:
            calls = [asyncio.create_task(client.generate([50], sampling)) for _ in range(8)]
            await asyncio.sleep(0.05)
            await post(engines, "/pause?mode=abort")
            calls += [asyncio.create_task(client.generate([50], sampling)) for _ in range(8)]
            await asyncio.sleep(2)
            assert not any(call.done() for call in calls[8:])
            await post(engines, "/resume")
            outs, reference = await asyncio.gather(*calls), Reference(model)
        assert client.counters.engine_faults == 0 and {len(out.token_ids) for out in outs} == {60}
        for out in outs:
            np.testing.assert_allclose(out.logprobs, reference.of_reply([50], out.token_ids), atol=1e-3)


class Compact(WithSeedsAndMetrics):
    route = "/inference/v1/rollout"

    @pytest.mark.parametrize("flush", [{}, {"flush_tokens": 2}])
    @pytest.mark.parametrize(
        ("token_ids", "parameters"),
        [([], {}), ([VOCAB_SIZE + 99], {}), ([5] * (CONTEXT + 1), {}), ([5], {"n": 2}), ([5], {"temperature": -1})],
    )
    async def test_a_bad_request_is_a_400(self, engines, token_ids, parameters, flush):
        status, body = await post(engines, self.route, {"token_ids": token_ids, "sampling_params": parameters, **flush})
        assert status == 400 and json.loads(body)["error"]["message"]

    async def test_flushed_lines_hold_only_what_is_new(self, engines):
        body = {"token_ids": [5], "sampling_params": {"max_tokens": 200, "ignore_eos": True}, "flush_tokens": 40}
        lines = [json.loads(line)["choices"][0] for line in (await post(engines, self.route, body))[1].splitlines()]
        counts = [len(line["compact_logprobs"]) for line in lines]
        assert sum(counts) == 200 and len(counts) >= 3
        assert [line["finish_reason"] for line in lines] == [None] * (len(lines) - 1) + ["length"]
        assert [line["weight_versions"][-1]["end"] for line in lines] == counts

    async def test_flushed_tokens_keep_their_versions_when_someone_else_updates(self, engines, model, next_model):
        async with Client(engines, flush_tokens=4) as client, Client(engines) as restorer:
            before = await generated_tokens(engines)
            call = asyncio.create_task(client.generate([50], Sampling(max_tokens=250, ignore_eos=True)))
            while await generated_tokens(engines) < before + 10:
                await asyncio.sleep(0.002)
            await post(engines, "/pause?mode=keep")
            with engines.stage_weights(next_model) as path_for:
                path = path_for(0)
                await post(engines, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            await post(engines, "/update_weight_version", {"new_version": "1"})
            await post(engines, "/resume")
            out = await call
            await restorer.load_weights(model, 0)
        assert [span.version for span in out.version_spans] == [0, 1] and client.counters.requests == 1
        old, new = (Reference(folder).of_reply([50], out.token_ids) for folder in (model, next_model))
        np.testing.assert_allclose(out.logprobs, np.where(out.versions, new, old), atol=1e-3)


class Batched(Compact):
    async def batch(self, engines, *groups):
        body = {"groups": [{"token_ids": [50], **group} for group in groups]}
        return [json.loads(line) for line in (await post(engines, f"{self.route}/batch", body))[1].splitlines()]

    async def test_each_request_of_a_batch_has_its_own_seed_end_and_error(self, engines, client):
        def group(tokens, *names, **fields):
            samples = [{"request_id": name, "seed": seed} for seed, name in enumerate(names)]
            return {"sampling_params": {"max_tokens": tokens, "ignore_eos": True}, "samples": samples, **fields}

        bad = group(2, "bad", token_ids=[VOCAB_SIZE + 99])
        lines = await self.batch(engines, group(40, "long"), bad, group(6, "a", "b"))
        by_name = {line["request_id"]: line for line in lines}
        assert len(lines) == 4 and lines[-1]["request_id"] == "long" and by_name["bad"]["error"]["code"] == 400
        for seed, name in enumerate("ab"):
            alone = client.generate([50], Sampling(max_tokens=6, ignore_eos=True, seed=seed))
            assert [pair[1] for pair in by_name[name]["choices"][0]["compact_logprobs"]] == alone.token_ids.tolist()

    async def test_a_batch_neither_waits_for_its_slowest_nor_runs_what_was_cancelled(self, engines, model):
        before, long = await generated_tokens(engines), Sampling(max_tokens=CONTEXT - 1, ignore_eos=True)
        async with Client(engines) as client:
            slow, *cancelled = (asyncio.create_task(client.generate([50], long)) for _ in range(9))
            await asyncio.create_task(client.generate([50], Sampling(max_tokens=2)))
            assert not slow.done()
            for call in cancelled:
                call.cancel()
            out = await slow
        assert client.counters.retries == 0 and await generated_tokens(engines) - before < 6 * long.max_tokens
        np.testing.assert_allclose(out.logprobs, Reference(model).of_reply([50], out.token_ids), atol=1e-3)


class TestEmbedded(Batched):
    kind = "embedded"


@pytest.mark.vllm
class VllmPlugin(Vllm, Compact):
    async def test_it_and_the_stock_route_share_a_batch_undisturbed(self, engines, model):
        body = {"token_ids": [50], "sampling_params": {"max_tokens": 100, "ignore_eos": True, "logprobs": 5}}
        async with Client(engines) as client:
            out, (_, stock) = await asyncio.gather(
                client.generate([60], Sampling(max_tokens=100, ignore_eos=True)),
                post(engines, "/inference/v1/generate", body),
            )
        np.testing.assert_allclose(out.logprobs, Reference(model).of_reply([60], out.token_ids), atol=1e-3)
        entries = json.loads(stock)["choices"][0]["logprobs"]["content"]
        assert [len(entry["top_logprobs"]) >= 5 for entry in entries] == [True] * 100


class TestVllmCpuBuild(VllmPlugin, Batched):
    kind = "vllm"


class TestOfficialVllm(VllmPlugin, Batched):
    kind = "vllm_paced"


@pytest.mark.chaos
class TestVllmDataParallel(TestOfficialVllm):
    settings: ClassVar = {"args": ("-dp", "2")}


@pytest.mark.chaos
class TestVllmWithTwoApiServers(VllmPlugin):
    kind = "vllm_paced"
    settings: ClassVar = {"args": ("--api-server-count", "2")}


@pytest.mark.vllm
def test_a_plugin_that_cannot_import_says_so_and_leaves_the_stock_route(tiny_model, tmp_path, monkeypatch, caplog):
    (tmp_path / "rollout_vllm_routes.py").write_text("import vllm.moved_away")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with launched("vllm_paced", tiny_model, tmp_path) as engines, BlockingClient(engines) as client:
        assert set(client.routes.values()) == {"/inference/v1/generate"}
        failed = {check: detail for check, status, detail in examine_blocking(client) if status == "fail"}
    assert "vllm.moved_away" in failed["fast path"] and "vllm.moved_away" in caplog.text


@pytest.mark.vllm
@pytest.mark.xdist_group("stock_vllm")
class StockVllm(Vllm):
    kind = "vllm_paced"

    @pytest.fixture(scope="class")
    @classmethod
    def engines(cls, stock_vllm):
        return stock_vllm


class TestVllmGenerateRoute(StockVllm):
    route = "/inference/v1/generate"


class TestVllmCompletionsRoute(StockVllm):
    """The test of raw logprobs, in test_train.py, shows that a server without token routes gets this one unasked."""

    route = "/v1/completions"
    client_options: ClassVar = {"engine": "vllm-completions"}


@pytest.mark.sglang
class TestSglang(Launched):
    kind, route = "sglang", "/generate"


@pytest.mark.sglang
def test_a_reply_ends_where_the_cache_of_sglang_does(tiny_model, tmp_path):
    with (
        launched("sglang", tiny_model, tmp_path, args=("--max-total-tokens", "128")) as engines,
        BlockingClient(engines) as client,
    ):
        out = client.generate([50] * 100, Sampling(max_tokens=100, ignore_eos=True))
    assert out.finish_reason == "length" and len(out.token_ids) == 25
