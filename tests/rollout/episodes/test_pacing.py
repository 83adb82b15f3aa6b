"""However many episodes are due, the event loop gets to other work after a bounded number of them."""

import asyncio
import contextlib

import pytest

from rollout import Sampling, Stream, collect
from rollout.episodes import runner
from rollout.runtime.pacing import CALLS_PER_ITERATION
from rollout.tasks.order import Assignment
from tests.support.fake_engine import until

EPISODES = 1024


async def by_collect(client, agent, size):
    return await collect(client, agent, [{}] * (EPISODES // size), group_size=size)


async def by_stream(client, agent, size):
    async with Stream(client, agent, [{}] * (EPISODES // size), group_size=size, groups_per_step=EPISODES) as stream:
        return await anext(stream)


@pytest.mark.parametrize("size", [1, EPISODES])
@pytest.mark.parametrize("run", [by_collect, by_stream])
@pytest.mark.parametrize("ending", ["finished", "cancelled"])
async def test_episodes_start_and_end_a_few_at_a_time(client, iterations, monkeypatch, run, size, ending):
    release, judge = asyncio.Event(), runner.judge
    monkeypatch.setattr(runner, "judge", lambda *arguments: iterations.note("finished") or judge(*arguments))

    async def agent(session, task):
        iterations.note("started")
        try:
            await release.wait()
        except asyncio.CancelledError:
            iterations.note("cancelled")
            raise

    call = asyncio.create_task(run(client, agent, size))
    await until(lambda: iterations.total("started") == EPISODES)
    call.cancel() if ending == "cancelled" else release.set()
    await asyncio.wait([call])
    assert iterations.total(ending) == EPISODES
    assert max(max(iterations.events[event].values()) for event in ("started", ending)) <= CALLS_PER_ITERATION


async def test_a_cancelled_call_hands_over_the_groups_that_had_finished_and_no_later_one(client):
    started, release, late, kept = [], asyncio.Event(), asyncio.Event(), []

    async def agent(session, task):
        started.append(task["id"])
        await (release if task["id"] < 500 else late).wait()
        if task["id"] == 499:
            asyncio.get_running_loop().call_soon(call.cancel)
            asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, late.set)
        return 1

    assignments = [Assignment(0, number, {"id": number}) for number in range(1000)]
    groups = runner.GroupRunner(client, agent, 1, Sampling(), 0, 60)
    call = asyncio.create_task(groups.run_each(assignments, lambda position, _: kept.append(position)))
    await until(lambda: len(started) == 1000)
    release.set()
    with contextlib.suppress(asyncio.CancelledError):
        await call
    assert kept == list(range(500))
