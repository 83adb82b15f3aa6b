import asyncio
import re
import shutil

import pytest
from aiohttp import web
from safetensors.numpy import load_file, save_file

from rollout import Client, Limits, RolloutError, Sampling
from rollout.client.weights import update as updates
from tests.support.fake_engine import TOKEN, check_for, fake_weights, hang, reply, until

PROMPT = [10, 11]


@pytest.fixture
def new_weights(tmp_path):
    return fake_weights(tmp_path / "new", -2.0)


async def test_an_update_takes_its_steps_in_order(fake, client, new_weights):
    update = await client.load_weights(new_weights, 7, check=check_for(-2.0625))
    steps = ["/pause", "/collective_rpc", "/reset_prefix_cache", "/update_weight_version", "/resume"]
    assert fake.calls == ["/pause", "/resume", "generate", *steps, "generate"]
    assert fake.requests[0]["token_ids"] == fake.requests[1]["token_ids"]
    assert (update.version, update.verified, update.probe_gap, client.version) == (7, True, 0.0625, 7)
    assert (await client.generate(PROMPT)).versions.tolist() == [7, 7, 7]
    async with Client(fake.url) as later:
        assert later.version == 7


async def test_an_update_without_a_check_says_that_it_is_unverified(client, new_weights):
    assert not (await client.load_weights(new_weights, 1)).verified


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda fake: fake.routes.update({"/collective_rpc": {}}), "differ from the trainer's by 1.5"),
        (lambda fake: setattr(fake, "keeps_cache", True), "differ from the trainer's by 1.5"),
        (lambda fake: fake.routes.update({"/collective_rpc": web.Response(status=500, text="no disk")}), "no disk"),
        (lambda fake: fake.routes.update({"/reset_prefix_cache": {"success": False}}), "reset_prefix_cache"),
        (lambda fake: fake.routes.update({"/pause": web.Response(status=404)}), "VLLM_SERVER_DEV_MODE"),
        (lambda fake: fake.routes.update({"/update_weight_version": {}}), "version default"),
    ],
)
async def test_an_engine_in_doubt_gets_no_requests_until_an_update_succeeds(
    new_fake, new_weights, fault, message, monkeypatch
):
    monkeypatch.setattr("rollout.dialects.vllm.CACHE_RESET_DELAYS", (0, 0))
    faulty, sound = await new_fake(), await new_fake()
    fault(faulty)
    async with Client([faulty.url, sound.url]) as client:
        (reason,) = (await client.load_weights(new_weights, 1, check=check_for(-2.0))).left_out
        assert re.search(f"{faulty.url}.*{message}", reason)
        await asyncio.sleep(0.1)
        outs = await asyncio.gather(*(client.generate(PROMPT) for _ in range(4)))
        assert PROMPT not in [request["token_ids"] for request in faulty.requests]
        assert {out.logprobs[0] for out in outs} == {-2}

        faulty.routes, faulty.keeps_cache = {}, False
        await client.load_weights(new_weights, 2, check=check_for(-2.0))
        await asyncio.gather(*(client.generate(PROMPT) for _ in range(4)))
        assert PROMPT in [request["token_ids"] for request in faulty.requests]


@pytest.mark.parametrize("check", [check_for(-9.0), check_for(float("nan")), lambda ids: [-2.0]])
async def test_held_requests_fail_when_no_engine_passes(fake, client, new_weights, check):
    held = []

    async def start_request_then_check(token_ids):
        held.append(asyncio.create_task(client.generate(PROMPT)))
        await asyncio.sleep(0.05)
        return check(token_ids)

    with pytest.raises(RolloutError):
        await client.load_weights(new_weights, 1, check=start_request_then_check)
    with pytest.raises(RolloutError, match=r"no engine is healthy.*did not take version 1"):
        await held[0]
    assert PROMPT not in [request["token_ids"] for request in fake.requests]


async def test_an_engine_that_restarted_on_its_old_weights_is_not_believed(fake, client, new_weights):
    await client.load_weights(new_weights, 3)
    shutil.rmtree(new_weights)
    fake.label = "default"
    with pytest.raises(RolloutError, match=r"restarted.*version default, not 3"):
        await client.generate(PROMPT)


async def test_a_full_pool_does_not_hold_up_an_update(fake, new_weights, monkeypatch):
    monkeypatch.setattr(updates, "DRAIN_GRACE", 0)
    fake.script.append(hang)
    async with Client(fake.url, limits=Limits(requests_per_engine=1)) as client:
        running = asyncio.create_task(client.generate(PROMPT))
        await until(lambda: fake.open_requests)
        assert (await client.load_weights(new_weights, 1, check=check_for(-2.0))).verified
        assert (await running).versions[0] == 1


async def test_a_cancelled_update_leaves_the_engine_in_doubt(fake, client, new_weights):
    fake.routes["/collective_rpc"] = hang
    update = asyncio.create_task(client.load_weights(new_weights, 1))
    await until(lambda: "/collective_rpc" in fake.calls)
    update.cancel()
    with pytest.raises(RolloutError, match=r"no engine is healthy.*did not take version 1"):
        await client.generate(PROMPT)


async def test_running_and_parked_requests_go_on_after_the_update(fake, client, new_weights, monkeypatch):
    monkeypatch.setattr(updates, "DRAIN_GRACE", 0.3)

    async def abort_at_pause(request, body):
        await fake.paused.wait()
        return reply([5, 6], "abort")

    fake.script += [abort_at_pause, hang]
    running, parked = (asyncio.create_task(client.generate(PROMPT, Sampling(max_tokens=4))) for _ in range(2))
    await until(lambda: fake.open_requests == 2)
    await client.load_weights(new_weights, 1, check=check_for(-2.0))
    out = await running
    assert (out.token_ids.tolist(), out.versions.tolist()) == ([5, 6, TOKEN, TOKEN], [0, 0, 1, 1])
    assert out.logprobs.tolist() == [-0.5, -0.5, -2, -2]
    assert (await parked).versions.tolist() == [1, 1, 1]
    assert client.counters.retries == 0


async def test_a_request_that_arrives_after_the_pause_is_aborted_too(fake, client, new_weights):
    async def abort_at_second_pause(request, body):
        await until(lambda: fake.calls.count("/pause") == 2)
        return reply([5], "abort")

    fake.script.append(abort_at_second_pause)
    late = asyncio.create_task(client.generate(PROMPT))
    await until(lambda: fake.open_requests)
    await client.load_weights(new_weights, 1)
    assert (await late).versions.tolist() == [0, 1, 1, 1] and not fake.aborted_ids


async def test_the_prefix_cache_is_kept_only_on_request(fake, new_weights):
    async with Client(fake.url, keep_prefix_cache=True) as client:
        await client.generate(PROMPT)
        assert (await client.load_weights(new_weights, 1, check=check_for(-2.0))).verified
        assert (await client.generate(PROMPT)).logprobs[0] == -0.5


async def test_a_folder_without_weights_is_refused_before_any_engine_is_touched(fake, client, tmp_path):
    with pytest.raises(RolloutError, match="safetensors"):
        await client.load_weights(tmp_path, 1)
    assert not fake.calls


@pytest.mark.parametrize("dropped", [None, "model.norm.weight"])
async def test_an_unchecked_update_warns_of_missing_tensors(fake, client, tiny_model, tmp_path, caplog, dropped):
    tensors = load_file(f"{tiny_model}/model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if name != dropped}, tmp_path / "model.safetensors")
    fake.routes["/collective_rpc"] = {}
    await client.load_weights(tmp_path, 1)
    assert ("lacks 1 of the model's tensors, such as model.norm.weight" in caplog.text) == bool(dropped)
    assert ("lacks" in caplog.text) == bool(dropped)
