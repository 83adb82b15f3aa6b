import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
from aiohttp import web

from rollout import Client, Limits, RolloutError
from rollout.dialects.scores import parse_prompt_logprobs
from tests.support.fake_engine import fake_weights, hang, until


def scored(request, body, logprob=-1.0):
    positions = [{token: {"logprob": logprob}, 9: {"logprob": -9999.0}} for token in body["token_ids"][1:]]
    return {"prompt_logprobs": [None, *positions]}


def test_the_recorded_vllm_scores():
    body = (Path(__file__).parents[1] / "dialects/replies/vllm-0.32.0/generate_prompt_logprobs.json").read_bytes()
    entries = [next(iter(position.items())) for position in json.loads(body)["prompt_logprobs"][1:]]
    ids = [1, *(int(token) for token, _ in entries)]
    assert parse_prompt_logprobs(body, ids, 0).logprobs.tolist() == [entry["logprob"] for _, entry in entries]
    with pytest.raises(RolloutError, match="position 3 has no logprob"):
        parse_prompt_logprobs(body, [*ids[:3], 7, *ids[4:]], 0)


async def test_an_alternative_may_be_impossible_but_a_given_token_may_not(fake, client):
    fake.default = scored
    scores = await client.score([4, 5, 6], start=2, top_k=2)
    assert (scores.logprobs.tolist(), scores.top_token_ids.tolist()) == ([-1], [[6, 9]])
    assert scores.top_logprobs.tolist() == [[-1, -np.inf]]
    fake.default = lambda *arguments: scored(*arguments, logprob=-9999.0)
    with pytest.raises(RolloutError, match="-9999"):
        await client.score([4, 5, 6])


async def test_scoring_keeps_to_its_token_budget_and_does_not_hold_up_generation(fake):
    release, in_flight, peaks = asyncio.Event(), [], []

    async def answer(request, body):
        if "prompt_logprobs" not in body["sampling_params"]:
            return fake.sample(request, body)
        in_flight.append(len(body["token_ids"]))
        peaks.append(sum(in_flight))
        await release.wait()
        in_flight.remove(len(body["token_ids"]))
        return scored(request, body)

    fake.default = answer
    async with Client(fake.url, limits=Limits(score_tokens=100)) as client:
        lengths = [40, 60, 100, 10, 30, 70, 2]
        calls = asyncio.gather(*(client.score([5] * length) for length in lengths))
        await until(lambda: len(in_flight) == 2)
        await client.generate([5])
        release.set()
        assert [len(scores.logprobs) + 1 for scores in await calls] == lengths
        assert max(peaks) == 100
        with pytest.raises(RolloutError, match="score_tokens"):
            await client.score([5] * 101)


async def test_one_input_reaches_at_most_two_engines(new_fake):
    fakes = [await new_fake() for _ in range(4)]
    for fake in fakes:
        fake.default = lambda *_: web.Response(status=500)
    async with Client([fake.url for fake in fakes], limits=Limits(backoff=0)) as client:
        with pytest.raises(RolloutError, match="after 5 tries"):
            await client.score([5, 6])
    assert sum(bool(fake.requests) for fake in fakes) == 2


async def test_scoring_that_an_update_interrupts_is_repeated_after_it(fake, client, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.client.weights.update.DRAIN_GRACE", 0)
    fake.script += [hang, scored]
    call = asyncio.create_task(client.score([5, 6]))
    await until(lambda: fake.open_requests)
    await client.load_weights(fake_weights(tmp_path / "new", -2.0), 1)
    assert (await call).logprobs.tolist() == [-1] and fake.calls[-2:] == ["/resume", "generate"]


@pytest.mark.parametrize(("ids", "options"), [([5], {}), ([5, 6], {"start": 0}), ([5, 6], {"top_k": -1}), ("ab", {})])
async def test_a_bad_input_is_refused_before_it_is_sent(fake, client, ids, options):
    with pytest.raises(RolloutError):
        await client.score(ids, **options)
    assert not fake.requests
