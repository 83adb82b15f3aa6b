import asyncio

import aiohttp
import pytest

from engine_launcher.conformance.models import CONTEXT, VOCAB_SIZE
from rollout import Client, Sampling

ROUTE = "/inference/v1/rollout"


async def post(url, body=None):
    async with aiohttp.ClientSession() as http, http.post(url, json=body) as response:
        return response.status, await response.json()


async def test_pairs_are_the_default_encoding(embedded_url):
    _, body = await post(embedded_url + ROUTE, {"token_ids": [5], "sampling_params": {"max_tokens": 1}})
    ((logprob, token_id),) = body["choices"][0]["compact_logprobs"]
    assert logprob < 0 and 0 <= token_id < VOCAB_SIZE


@pytest.mark.parametrize(
    ("token_ids", "parameters", "message"),
    [
        ([], {}, "token_ids"),
        ([-1], {}, "token_ids"),
        ([VOCAB_SIZE], {}, "out of vocabulary"),
        ([5] * CONTEXT, {}, "maximum model length"),
        ([5], {"max_tokens": 0}, "max_tokens"),
        ([5], {"repetition_penalty": 1.1}, "repetition_penalty"),
        ([5], {"n": 2}, ".n"),
        ([5], {"bad_words": ["x"]}, "bad_words"),
    ],
)
async def test_a_request_that_it_cannot_honour_is_a_400(embedded_url, token_ids, parameters, message):
    status, body = await post(embedded_url + ROUTE, {"token_ids": token_ids, "sampling_params": parameters})
    assert status == 400 and message in body["error"]["message"]


async def test_generation_goes_on_while_scoring_never_stops(embedded_url):
    async def score_for_ever():
        while True:
            await client.score([5] * CONTEXT)

    async with Client(embedded_url) as client:
        scorers = [asyncio.create_task(score_for_ever()) for _ in range(4)]
        out = await client.generate([5], Sampling(max_tokens=20, ignore_eos=True))
        assert len(out.token_ids) == 20 and all(scorer.cancel() for scorer in scorers)
        await asyncio.wait(scorers)
