"""Routing by speed, on simulated engines."""

import asyncio
import math

import pytest

from rollout import InputError, Limits, Sampling
from rollout.client.core import core_of
from rollout.client.monitors import speed
from rollout.client.slots import STRAGGLER
from tests.rollout.client.simulation import PROMPT, assert_right, connect
from tests.support.fake_engine import until

# So slow that a request which stayed there would outlast the test.
CRAWL = 10**4
PATIENT = {"stall_timeout": 10**6}


def generate(client, count, tokens=100):
    return asyncio.gather(*(client.generate(PROMPT, Sampling(max_tokens=tokens)) for _ in range(count)))


def slowness_of_first(client):
    pool = core_of(client).pool
    return pool.slots.slowness(pool.replicas[0])


@pytest.mark.parametrize("cluster", [{"count": 3}, {"count": 3, "batches": True}], indirect=True)
async def test_a_stragglers_work_moves_and_it_gets_no_more(cluster, caplog):
    slow = cluster.engines[0]
    slow.slowness = CRAWL
    async with connect(cluster, limits=PATIENT) as client:
        outs = await generate(client, 12) + await generate(client, 12)
    for out in outs:
        assert_right(out, 100)
    assert sum(request["token_ids"] == PROMPT for request in slow.requests) == 4 <= client.counters.moved
    assert (client.counters.engine_faults, client.counters.retries) == (0, 0)
    assert caplog.text.count(f"{slow.url} is over straggler_ratio times as slow") == 1


async def test_a_moved_request_keeps_its_tokens(cluster):
    slow, fast = cluster.engines
    slow.slowness = 200
    async with connect(cluster, limits=PATIENT) as client:
        for out in await generate(client, 2, 1000):
            assert_right(out, 1000)
    continuation = max(fast.requests, key=lambda request: len(request["token_ids"]))
    assert len(continuation["token_ids"]) > len(PROMPT)


async def test_an_engine_that_was_slow_only_under_load_returns_and_restrains_further_moves(cluster, monkeypatch):
    monkeypatch.setattr(speed, "RECHECK_SECONDS", 0.1)
    engine = cluster.engines[0]
    engine.slowness = CRAWL
    async with connect(cluster, limits=PATIENT) as client:
        calls = generate(client, 2)
        await until(lambda: slowness_of_first(client) == STRAGGLER)
        engine.slowness = 1
        engine._abort(engine._live)
        await calls
        await until(lambda: slowness_of_first(client) == 1)
        engine.slowness, calls = CRAWL, generate(client, 2)
        await until(lambda: slowness_of_first(client) > 1)
        assert slowness_of_first(client) == Limits().straggler_ratio
        calls.cancel()
        await asyncio.gather(calls, return_exceptions=True)


async def test_one_late_canary_moves_no_work(cluster):
    engine = cluster.engines[0]
    engine.slowness = CRAWL
    async with connect(cluster, limits=PATIENT) as client:
        calls = generate(client, 2)
        await until(lambda: engine.load == 2)
        engine.slowness = 1
        await until(lambda: len(engine.requests) > 2 or client.counters.moved)
        await asyncio.sleep(0.5)
        assert (slowness_of_first(client), client.counters.moved) == (1, 0)
        calls.cancel()
        await asyncio.gather(calls, return_exceptions=True)


async def test_long_replies_do_not_make_an_engine_a_straggler(cluster):
    async with connect(cluster, limits=PATIENT, flush_tokens=None) as client:
        long, short = (client.generate(PROMPT, Sampling(max_tokens=tokens)) for tokens in (1500, 20))
        await asyncio.gather(long, short)
    # It was suspected, and timed.
    assert len(cluster.engines[0].requests) > 1 and client.counters.moved == 0


async def test_speed_can_be_ignored(cluster):
    cluster.engines[0].slowness = 20
    async with connect(cluster, limits={"straggler_ratio": math.inf}) as client:
        await generate(client, 2, 50)
    assert [len(engine.requests) for engine in cluster.engines] == [1, 1]
    with pytest.raises(InputError, match="straggler_ratio must be 2 or more"):
        Limits(straggler_ratio=1)
