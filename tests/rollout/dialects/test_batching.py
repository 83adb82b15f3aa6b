"""Batches under faults. What real engines do with them is in the conformance tests."""

import asyncio
import json

import pytest
from aiohttp import web

from rollout import Client, Limits, RolloutError, Sampling
from rollout.client.core import core_of
from rollout.runtime.pacing import CALLS_PER_ITERATION
from tests.support.fake_engine import TOKEN, reply, until

ROUTE = "/inference/v1/rollout"


@pytest.fixture
async def client(fake):
    fake.routes[ROUTE] = {"protocol": 1, "encodings": ["pairs"], "features": ["flush", "batch"]}
    async with Client(fake.url, limits=Limits(retries=2, backoff=0, outage_timeout=0)) as client:
        yield client


def answer_batches(fake, lines_for, then=None):
    """Returns the list that collects the batches. `lines_for(ids)` gives (request id, line) pairs.

    `then(send)` may send more of them before the reply ends.
    """
    batches = []

    async def answer(request, body):
        batches.append(body["groups"])
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)

        async def send(name, line):
            await response.write(json.dumps({"request_id": name, **line}).encode() + b"\n")

        for name, line in lines_for([sample["request_id"] for group in body["groups"] for sample in group["samples"]]):
            await send(name, line)
        if then:
            await then(send)
        return response

    fake.routes[f"{ROUTE}/batch"] = answer
    return batches


def numbered(ids):
    return [(name, reply([10 + index])) for index, name in enumerate(ids)]


async def generate(client, count):
    outs = await asyncio.gather(*(client.generate([5]) for _ in range(count)), return_exceptions=True)
    return [out if isinstance(out, Exception) else out.token_ids.tolist() for out in outs]


async def test_a_shared_prompt_is_sent_once_and_results_find_their_requests(fake, client):
    batches = answer_batches(fake, lambda ids: reversed(numbered(ids)))
    asked = [([5], {"seed": 1}), ([5], {"seed": 2}), ([6], {}), ([6], {"temperature": 0.5}), ([6], {"max_tokens": 9})]
    outs = await asyncio.gather(*(client.generate(prompt, Sampling(**fields)) for prompt, fields in asked))
    assert [out.token_ids.tolist() for out in outs] == [[10], [11], [12], [13], [14]]
    (groups,) = batches
    assert [group["token_ids"] for group in groups] == [[5], [6], [6], [6]]
    assert [sample["seed"] for sample in groups[0]["samples"]] == [1, 2]


async def test_replies_that_arrive_at_once_are_read_a_few_at_a_time(fake, client, iterations):
    answer_batches(fake, numbered)

    async def generate_one():
        await client.generate([5])
        iterations.note("returned")

    await asyncio.gather(*(generate_one() for _ in range(200)))
    assert iterations.total("returned") == 200
    # Those that had waited go on one iteration after they were let through.
    assert max(iterations.events["returned"].values()) <= 2 * CALLS_PER_ITERATION


async def test_a_lone_request_and_a_server_without_batches_use_the_plain_route(fake, client, new_fake):
    old = await new_fake()
    async with Client(old.url) as old_client:
        assert await generate(old_client, 3) + await generate(client, 1) == [[TOKEN] * 3] * 4
    assert old.calls + fake.calls == ["generate"] * 4


async def test_a_refusal_fails_only_its_own_request(fake, client):
    answer_batches(fake, lambda ids: [(ids[1], {"error": {"code": 400, "message": "too long"}}), *numbered(ids)[::2]])
    first, refused, last = await generate(client, 3)
    assert (first, last) == ([10], [12]) and isinstance(refused, RolloutError) and "too long" in str(refused)


async def test_a_batch_that_is_refused_whole_is_sent_one_by_one(fake, client):
    fake.routes[f"{ROUTE}/batch"] = lambda *_: web.Response(status=413)
    assert await generate(client, 3) == [[TOKEN] * 3] * 3 and client.counters.retries == 0


@pytest.mark.parametrize("bad", [reply([10], logprob=1.0), {"error": {"code": 500, "message": "oops"}}, {}])
async def test_a_bad_line_has_only_its_own_request_tried_again(fake, client, bad):
    answer_batches(fake, lambda ids: [(ids[0], bad), *numbered(ids)[1:]])
    assert await generate(client, 3) == [[TOKEN] * 3, [11], [12]] and client.counters.retries == 1


async def test_a_cut_batch_keeps_what_came_and_is_one_failure(fake, client):
    answer_batches(fake, lambda ids: [(ids[0], reply([10])), (ids[1], reply([11], finish_reason=None))])
    assert await generate(client, 6) == [[10], [11, *[TOKEN] * 3], *[[TOKEN] * 3] * 4]
    assert client.counters.engine_faults == 0


async def test_a_line_for_a_request_that_has_ended_gives_no_one_its_tokens(fake, client):
    answer_batches(fake, lambda ids: [(ids[0], reply([10])), (ids[0], reply([11]))])
    assert await generate(client, 2) == [[10], [TOKEN] * 3]


async def test_a_cancelled_request_is_aborted_by_id_and_the_last_one_closes_the_connection(fake, client, monkeypatch):
    monkeypatch.setattr("rollout.dialects.batching.FIRST_REPEAT_SECONDS", 3600)
    closed = asyncio.Event()

    async def hang(send):
        try:
            await asyncio.Event().wait()
        finally:
            closed.set()

    batches = answer_batches(fake, lambda ids: [], hang)
    first, second = (asyncio.create_task(client.generate([5])) for _ in range(2))
    await until(lambda: batches)
    first.cancel()
    await until(lambda: fake.aborted_ids)
    assert fake.aborted_ids == [f"generate-tokens-{batches[0][0]['samples'][0]['request_id']}"] and not closed.is_set()
    second.cancel()
    await until(closed.is_set)


async def test_a_request_that_cannot_be_encoded_fails_alone(fake, client):
    answer_batches(fake, numbered)
    bad = client.generate([5], Sampling(stop=("\ud800",)))
    failure, others = await asyncio.gather(bad, generate(client, 2), return_exceptions=True)
    assert isinstance(failure, Exception) and others == [[TOKEN] * 3] * 2


@pytest.mark.parametrize("cause", ["cancelled", "bad line"])
async def test_an_unwanted_request_is_aborted_again_until_its_last_line(fake, client, monkeypatch, cause):
    monkeypatch.setattr("rollout.dialects.batching.FIRST_REPEAT_SECONDS", 0.01)
    stream = asyncio.Queue()

    async def relay(send):
        while item := await stream.get():
            await send(*item)

    batches = answer_batches(fake, lambda ids: [], relay)
    calls = [asyncio.create_task(client.generate([5])) for _ in range(3)]
    await until(lambda: batches)
    ids = [sample["request_id"] for sample in batches[0][0]["samples"]]
    if cause == "cancelled":
        calls[0].cancel()
    else:
        stream.put_nowait((ids[0], reply([-1], None)))
    await until(lambda: len(fake.aborted_ids) >= 3)
    for item in (ids[0], reply([], "abort")), (ids[1], reply([11])):
        stream.put_nowait(item)
    await calls[1]
    await core_of(client).pool.replicas[0].finish_aborts()
    aborts = len(fake.aborted_ids)
    await asyncio.sleep(0.3)
    assert fake.aborted_ids == [f"generate-tokens-{ids[0]}"] * aborts
    for item in (ids[2], reply([12])), None:
        stream.put_nowait(item)
    assert (await calls[2]).token_ids.tolist() == [12]
    await asyncio.wait(calls)


async def test_a_batch_route_that_a_proxy_hides_is_tried_once(fake, client, caplog):
    assert await generate(client, 2) + await generate(client, 2) == [[TOKEN] * 3] * 4
    assert fake.calls.count(f"{ROUTE}/batch") == 1 and "no longer batched" in caplog.text


async def test_batches_can_be_switched_off(fake, client):
    async with Client(fake.url, limits=Limits(requests_per_batch=1)) as unbatched:
        await generate(unbatched, 3)
    assert fake.calls == ["generate"] * 3
