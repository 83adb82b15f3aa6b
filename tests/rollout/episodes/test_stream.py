import asyncio
import itertools

import msgspec
import pytest

from rollout import BlockingClient, Client, Limits, Position, RolloutError, Sampling, Stream, collect
from tests.support.fake_engine import fake_weights, hang, until
from tests.support.simulated_engines import SimulatedCluster

TASKS = [{"id": number} for number in range(20)]


@pytest.fixture
def weights(tmp_path):
    return fake_weights(tmp_path / "weights", -1.0)


async def answer(session, task):
    await session.generate([5])
    return task["id"]


def ids(groups):
    return [group[0].task_id for group in groups]


def oldest(groups):
    return min(span.version for group in groups for e in group for row in e.rows for span in row.version_spans)


def assert_balanced(position):
    assert position.issued == position.delivered + len(position.pending) + sum(position.dropped.values())


@pytest.mark.parametrize("staleness", [0, 1, 3])
async def test_the_bound_holds_and_slow_episodes_are_kept(client, weights, staleness):
    played = []

    async def agent(session, task):
        played.append(task["id"])
        await session.generate([5])
        await asyncio.sleep(0.1 * (task["id"] % 5 == 0))
        return await answer(session, task)

    delivered, ages = [], []
    async with Stream(client, agent, TASKS, group_size=1, groups_per_step=2, max_staleness=staleness) as stream:
        async for groups in stream:
            delivered += ids(groups)
            ages.append(client.version - oldest(groups))
            await client.load_weights(weights, client.version + 1)
    assert delivered == played == list(range(20))
    assert max(ages) == staleness


async def test_a_stalled_consumer_stops_generation_and_one_that_loads_no_weights_never_hangs(fake, client):
    async with Stream(client, answer, TASKS, group_size=2, groups_per_step=3, max_staleness=2) as stream:
        await anext(stream)
        await until(lambda: len(fake.requests) == 18)
        await asyncio.sleep(0.1)
        assert len(fake.requests) == 18 and stream.live_position.pending == (3, 4, 5, 6, 7, 8)
        assert [task_id async for groups in stream for task_id in ids(groups)] == list(range(3, 20))


@pytest.mark.parametrize("versions", [(0, 4, 8, 12), (9, 7, 5, 3)], ids=["jumps", "goes back"])
async def test_the_bound_holds_for_a_consumer_whose_versions_do_not_follow_its_steps(client, weights, versions):
    delivered = []
    async with Stream(client, answer, TASKS[:8], group_size=1, groups_per_step=2, max_staleness=1) as stream:
        for version in versions:
            await client.load_weights(weights, version)
            groups = await anext(stream)
            assert oldest(groups) == version
            delivered += ids(groups)
            await asyncio.sleep(0.05)
    assert delivered == list(range(8))


async def test_nothing_is_generated_past_the_last_step(fake, client):
    stream = Stream(client, answer, TASKS, group_size=1, groups_per_step=2, max_staleness=3, steps=2)
    assert [ids(groups) async for groups in stream] == [[0, 1], [2, 3]] and len(fake.requests) == 4


async def test_equal_rewards_are_replaced_within_the_step_up_to_a_bound(client):
    samples = itertools.count()

    async def agent(session, task):
        return next(samples) if task["id"] in (0, 3) else 0.35

    options = {"group_size": 2, "groups_per_step": 2, "drop_equal_rewards": True, "max_refills": 3}
    async with Stream(client, agent, TASKS, **options) as stream:
        assert ids(await anext(stream)) == [0, 3]
        assert [(reason, group[0].task_id) for reason, group in stream.dropped] == [
            ("equal_rewards", n) for n in (1, 2)
        ]
        assert ids(await anext(stream)) == [7, 8]
        assert stream.position.dropped == {"equal_rewards": 5}
        assert_balanced(stream.position)


async def test_a_wholly_failed_group_is_dropped_with_its_traceback_and_the_account_always_balances(client):
    samples = itertools.count()

    async def agent(session, task):
        assert_balanced(stream.live_position)
        await answer(session, task)
        if task["id"] == 1 or (task["id"] == 2 and next(samples)):
            raise KeyError("answer")
        return 1

    async with Stream(client, agent, TASKS[:5], group_size=2, groups_per_step=2) as stream:
        first = await anext(stream)
        assert ids(first) == [0, 2] and sorted(episode.status for episode in first[1]) == ["failed", "ok"]
        ((reason, group),) = stream.dropped
        assert reason == "failed" and "KeyError: 'answer'" in group[0].error
        assert [ids(groups) async for groups in stream] == [[3, 4]]
    assert (stream.position.issued, stream.position.delivered, stream.position.pending) == (5, 4, ())


@pytest.mark.parametrize(("epochs", "count"), [(None, "33"), (1, "20")])
async def test_too_many_failures_stop_the_stream_with_a_traceback(client, epochs, count):
    async def broken(session, task):
        raise KeyError("answer")

    stream = Stream(client, broken, TASKS, group_size=1, groups_per_step=1, epochs=epochs)
    with pytest.raises(RolloutError, match=rf"(?s){count} of the latest.*max_failed_share.*KeyError"):
        await anext(stream)


async def test_a_minority_of_tasks_that_fail_at_once_does_not_stop_the_stream(client):
    async def agent(session, task):
        assert task["id"] % 3
        await asyncio.sleep(0.02)
        return 1

    tasks = [{"id": number} for number in range(900)]
    stream = Stream(client, agent, tasks, group_size=1, groups_per_step=64, max_staleness=3)
    assert sum([len(groups) async for groups in stream]) == 600


async def test_a_position_carries_what_was_in_flight_across_an_epoch(client):
    options = {"group_size": 1, "groups_per_step": 3, "max_staleness": 2, "epochs": 2, "shuffle": True}
    whole = [task_id async for groups in Stream(client, answer, TASKS, seed=5, **options) for task_id in ids(groups)]
    async with Stream(client, answer, TASKS, seed=5, **options) as stream:
        before = [task_id for _ in range(6) for task_id in ids(await anext(stream))]
    start = msgspec.json.decode(msgspec.json.encode(stream.position), type=Position)
    assert start.pending == (18, 19, 20, 21, 22, 23)
    rest = Stream(client, answer, TASKS, start=start, **options)
    assert before + [task_id async for groups in rest for task_id in ids(groups)] == whole
    with pytest.raises(RolloutError, match="tasks=20, but this one has tasks=19"):
        Stream(client, answer, TASKS[1:], start=start, **options)


async def test_a_cancelled_wait_skips_nothing_and_closing_ends_every_episode(fake, client):
    release = asyncio.Event()

    async def agent(session, task):
        await release.wait()
        return 1 if task["id"] < 2 else await answer(session, task)

    fake.default = hang
    async with Stream(client, agent, TASKS, group_size=1, groups_per_step=2, max_staleness=1) as stream:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.02)
        release.set()
        assert ids(await anext(stream)) == [0, 1]
        await until(lambda: fake.open_requests == 2)
    await until(lambda: fake.open_requests == 0)


async def test_an_episode_fails_at_its_deadline_and_shows_where_it_was(client):
    async def stuck(session, task):
        await answer(session, task)
        await asyncio.Event().wait()

    ((episode,),) = await collect(client, stuck, TASKS[:1], episode_timeout=0.5)
    assert "episode_timeout of 0.5 s" in episode.error and "in stuck" in episode.error


async def test_time_in_the_queue_is_not_an_episodes_time(fake):
    fake.script.append(hang)
    async with Client(fake.url, limits=Limits(requests_per_engine=1)) as client:
        ahead = asyncio.create_task(client.generate([5]))
        await until(lambda: fake.open_requests)
        asyncio.get_running_loop().call_later(1.5, ahead.cancel)
        ((episode,),) = await collect(client, answer, TASKS[:1], episode_timeout=1)
    assert episode.status == "ok"


async def test_ten_thousand_episodes_are_in_flight_at_once(tiny_model):
    everyone = asyncio.Barrier(10_000)

    async def agent(session, task):
        await everyone.wait()
        return len((await session.generate([5], Sampling(max_tokens=3))).token_ids)

    async with SimulatedCluster(tiny_model, 4) as cluster, Client([e.url for e in cluster.engines]) as client:
        options = {"group_size": 8, "groups_per_step": 625, "max_staleness": 1}
        rewards = [e.reward async for step in Stream(client, agent, [{}] * 1250, **options) for g in step for e in g]
    assert rewards == [3] * 10_000


async def test_the_blocking_stream_generates_while_its_caller_is_busy(fake):
    def consume():
        with BlockingClient(fake.url) as client:
            stream = client.stream(answer, TASKS, group_size=1, groups_per_step=2, max_staleness=1)
            assert ids(next(stream)) == [0, 1] and stream.position.pending == (2, 3) == stream.live_position.pending
            next(stream)
            asyncio.run(until(lambda: len(fake.requests) == 6))

    await asyncio.to_thread(consume)
