"""Routing, health and recovery, on simulated engines."""

import asyncio
import shutil

import pytest

from rollout import RolloutError, Sampling, collect
from rollout.client.core import core_of
from rollout.client.monitors.health import MAX_RESTARTS
from tests.rollout.client.simulation import PROMPT, QUICK, all_serving, assert_right, connect, update
from tests.support.fake_engine import until
from tests.support.simulated_engines import logits_of
from tests.support.simulated_run import write_weights


@pytest.mark.parametrize("flushes", [True, False])
async def test_a_crash_loses_at_most_the_unflushed_tokens(cluster, flushes):
    first, second = cluster.engines
    async with connect(cluster, restarts=False, flush_tokens=100, split_requests=True) as client:
        for engine in core_of(client).pool.replicas:
            engine.dialect.flushes = flushes
        call = asyncio.create_task(client.generate(PROMPT, Sampling(max_tokens=1000, seed=1)))
        await until(lambda: first.generated >= 300)
        await asyncio.sleep(0.05)
        await first.kill()
        assert_right(await call, 1000)
    continuation = second.requests[0]
    assert len(continuation["token_ids"]) - len(PROMPT) >= max(300, first.generated - 100)
    assert continuation["sampling_params"]["seed"] != first.requests[0]["sampling_params"]["seed"]
    assert second.requests[-1]["sampling_params"]["max_tokens"] + len(second.requests[-1]["token_ids"]) == 1002


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("fault", ["dead", "frozen", "babbles"])
async def test_a_faulty_engines_work_moves_and_it_returns_with_the_current_weights(
    cluster, tmp_path, fault, temperature
):
    async with connect(cluster, flush_tokens=20) as client:
        await update(client, tmp_path, 3, temperature)
        calls = asyncio.gather(*(client.generate(PROMPT, Sampling(max_tokens=200)) for _ in range(8)))
        if fault == "dead":
            await until(lambda: cluster.engines[0].load)
            await cluster.engines[0].kill()
        setattr(cluster.engines[0], fault, True)
        outs = await calls
        await all_serving(client)
        before = cluster.engines[0].generated
        outs += await asyncio.gather(*(client.generate(PROMPT, Sampling(max_tokens=200)) for _ in range(2)))
    assert cluster.engines[0].generated == before + 200 and (client.counters.engine_faults, len(cluster.retired)) == (
        1,
        1,
    )
    for out in outs:
        assert_right(out, 200)
        assert set(out.versions) == {3}


@pytest.mark.parametrize("cluster", [{"count": 1, "slots": 1}], indirect=True)
async def test_an_engine_that_is_silent_because_it_is_busy_stays(cluster):
    async with connect(cluster, flush_tokens=None) as client:
        assert_right(await client.generate(PROMPT, Sampling(max_tokens=2500)), 2500)
    assert client.counters.engine_faults == 0 and len(cluster.engines[0].requests) > 1


@pytest.mark.parametrize("cluster", [{"count": 1}], indirect=True)
@pytest.mark.parametrize("fault", ["dead", "update_breaks", "update_ignored"])
async def test_an_update_outlasts_a_fault_of_the_only_engine(cluster, tmp_path, fault):
    async with connect(cluster) as client:
        await update(client, tmp_path, 1)
        call = asyncio.create_task(client.generate(PROMPT, Sampling(max_tokens=600)))
        cluster.engines[0].update_faults.append(fault)
        if fault == "dead":
            await cluster.engines[0].kill()
        assert (await update(client, tmp_path, 2)).verified and client.version == 2
        assert_right(await call, 600)


async def test_a_restarted_engine_that_ignores_the_weights_is_not_readmitted(cluster, tmp_path):
    restart = cluster.restart

    async def restart_deaf_once(index):
        await restart(index)
        cluster.engines[index].update_faults += ["update_ignored"] * (len(cluster.retired) == 1)

    cluster.restart = restart_deaf_once
    async with connect(cluster) as client:
        await update(client, tmp_path, 1)
        await cluster.engines[0].kill()
        while len(cluster.retired) < 2 or core_of(client).pool.replicas[0].state.fault:
            assert_right(await client.generate(PROMPT, Sampling(max_tokens=5)), 5)
    assert cluster.retired[1].struck == ["update_ignored"]


@pytest.mark.parametrize("cluster", [{"count": 1}, {"count": 2}], indirect=True)
@pytest.mark.parametrize("fault", ["never starts", "never takes the weights"])
async def test_an_engine_that_can_never_load_its_model_is_given_up(cluster, tmp_path, caplog, fault):
    restart = cluster.restart

    async def restart_in_vain(index):
        await restart(index)
        if fault == "never starts":
            await cluster.engines[index].kill()
        cluster.engines[index].update_faults += ["update_ignored"] * 9

    cluster.restart = restart_in_vain
    async with connect(cluster, limits={**QUICK, "outage_timeout": 10**6}) as client:
        await update(client, tmp_path, 1)
        await cluster.engines[0].kill()
        if len(cluster.engines) == 1:
            with pytest.raises(RolloutError, match=f"no engine is healthy.*restarted {MAX_RESTARTS} times in vain"):
                await client.generate(PROMPT, Sampling(max_tokens=5))
        else:
            assert_right(await client.generate(PROMPT, Sampling(max_tokens=5)), 5)
            await until(lambda: "is given up" in caplog.text)
            assert_right(await client.generate(PROMPT, Sampling(max_tokens=5)), 5)
        await asyncio.sleep(0.3)
    assert client.counters.restarts == len(cluster.retired) == MAX_RESTARTS


@pytest.mark.parametrize("cluster", [{"count": 1}], indirect=True)
async def test_restarts_that_succeed_are_not_limited(cluster):
    async with connect(cluster) as client:
        for _ in range(MAX_RESTARTS + 1):
            await cluster.engines[0].kill()
            assert_right(await client.generate(PROMPT, Sampling(max_tokens=5)), 5)
    assert client.counters.restarts == MAX_RESTARTS + 1


async def test_an_engine_that_hangs_in_an_update_is_left_behind_and_brought_back(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.client.weights.update.STRAGGLER_SECONDS", 0.2)
    async with connect(cluster, limits={"backoff": 0.001, "stall_timeout": 10**6}) as client:
        cluster.engines[0].update_faults.append("update_hangs")
        (reason,) = (await update(client, tmp_path, 1)).left_out
        assert "did not finish in time" in reason
        await all_serving(client)
    assert [engine.label for engine in cluster.engines] == ["1", "1"]


async def test_an_engine_that_returns_while_an_update_drops_it_gets_later_updates(cluster, tmp_path):
    async with connect(cluster) as client:
        await update(client, tmp_path, 1)
        cluster.engines[0].update_faults.append("update_hangs")
        updating = asyncio.create_task(update(client, tmp_path, 2))
        await until(lambda: core_of(client).pool.in_maintenance)
        core_of(client).pool.remove(core_of(client).pool.replicas[0], "failed three requests")
        await updating
        await all_serving(client)
        assert not (await update(client, tmp_path, 3)).left_out
    assert [engine.label for engine in cluster.engines] == ["3", "3"]


@pytest.mark.parametrize("error", [asyncio.CancelledError, RolloutError])
async def test_a_cancelled_update_or_a_failed_check_restarts_nothing(cluster, tmp_path, error):
    async def check(token_ids):
        if error is RolloutError:
            raise RolloutError("the trainer died")
        updating.cancel()
        await asyncio.sleep(10)

    async with connect(cluster) as client:
        await update(client, tmp_path, 1)
        folder = write_weights(tmp_path / "next", logits_of(2))
        updating = asyncio.create_task(client.load_weights(folder, 2, check=check))
        with pytest.raises(error, match="^the trainer died$" if error is RolloutError else None):
            await updating
        await all_serving(client)
        assert_right(await client.generate(PROMPT, Sampling(max_tokens=5)), 5)
    assert not cluster.retired and [engine.label for engine in cluster.engines] == ["1", "1"]


@pytest.mark.parametrize("export_is_gone", [False, True])
async def test_a_url_engine_that_lost_its_weights_is_reloaded_or_waits_for_an_update(cluster, tmp_path, export_is_gone):
    async with connect(cluster, restarts=False) as client:
        await update(client, tmp_path, 1)
        if export_is_gone:
            shutil.rmtree(tmp_path / "1")
        cluster.engines[0].forget_weights()
        assert set((await client.generate(PROMPT, Sampling(max_tokens=5))).versions) == {1}
        if export_is_gone:
            await until(lambda: "are gone" in "".join(core_of(client).health.recovery_errors.values()))
            assert not (await update(client, tmp_path, 2)).left_out
        await all_serving(client)
        assert {engine.label for engine in cluster.engines} == {str(client.version)}


async def test_requests_fail_with_every_engines_fault_once_an_outage_lasts(cluster):
    async with connect(cluster, restarts=False, limits={**QUICK, "outage_timeout": 0.2}) as client:
        for engine in cluster.engines:
            await engine.kill()
        for _ in range(2):
            with pytest.raises(
                RolloutError, match=rf"no engine is healthy.*{cluster.engines[1].url} cannot be reached"
            ):
                await client.generate(PROMPT)


@pytest.mark.parametrize("slots", [256, 4])
async def test_groups_and_conversations_keep_to_one_engine_and_load_is_shared(cluster, slots):
    async def two_turns(session, task):
        for turn in range(2):
            await session.generate([task["id"], turn], Sampling(max_tokens=20))

    async with connect(cluster, limits={"requests_per_engine": slots}) as client:
        await collect(client, two_turns, [{"id": number} for number in range(16)], group_size=4)
    seen = [[request["token_ids"][0] for request in engine.requests] for engine in cluster.engines]
    # With full engines, an idle slot takes any request, which at the start and the end is another engine's.
    assert len(set(seen[0]) & set(seen[1])) <= (0 if slots == 256 else 4)
    assert min(map(len, seen)) >= 48


async def test_one_large_group_spreads_over_the_engines(cluster):
    async with connect(cluster) as client:
        await collect(client, lambda session, _: session.generate(PROMPT, Sampling(max_tokens=50)), [{}], group_size=64)
    assert min(len(engine.requests) for engine in cluster.engines) >= 24


@pytest.mark.parametrize("cluster", [{"count": 1}], indirect=True)
async def test_an_older_episodes_next_turn_goes_before_newer_episodes(cluster):
    async def two_turns(session, task):
        for turn in range(2):
            await session.generate([task["id"], turn], Sampling(max_tokens=5))

    async with connect(cluster, limits={"requests_per_engine": 1}) as client:
        await collect(client, two_turns, [{"id": number} for number in range(6)])
    order = [request["token_ids"] for request in cluster.engines[0].requests]
    assert order.index([0, 1]) < order.index([2, 0])
