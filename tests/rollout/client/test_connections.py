"""Engines that are down at start-up, and the limit on open files."""

import asyncio
import errno
import resource
import time

import aiohttp
import pytest
from yarl import URL

from rollout import Client, InputError, RolloutError, Sampling
from rollout.client.core import core_of
from rollout.client.doctor import examine
from rollout.errors import warn_once
from tests.rollout.client.simulation import PROMPT, QUICK, all_serving, assert_right, connect, update
from tests.support.fake_engine import until
from tests.support.simulated_engines import SimulatedEngine


async def bring_up(cluster, tiny_model, **attributes):
    engine = SimulatedEngine(tiny_model)
    vars(engine).update(attributes)
    cluster.engines[0] = await engine.start(URL(cluster.engines[0].url).port)
    return engine


async def test_an_engine_that_is_down_at_first_joins_with_the_current_weights(cluster, tiny_model, tmp_path, caplog):
    down, up = cluster.engines
    await down.kill()
    async with connect(cluster, restarts=False) as client:
        assert f"{down.url} is not up yet" in caplog.text and list(client.routes) == [up.url] and client.can_score
        assert not [finding for finding in await examine(client, quick=True) if finding.status == "fail"]
        assert (await examine(client))[0][:2] == ("engine", "fail")
        assert len((await update(client, tmp_path, 3)).left_out) == 1
        late = await bring_up(cluster, tiny_model, context_length=64)
        await all_serving(client)
        before = late.generated
        for out in await asyncio.gather(*(client.generate(PROMPT, Sampling(max_tokens=100)) for _ in range(2))):
            assert_right(out, 62)
            assert set(out.versions) == {3}
        assert late.generated == before + 62
        with pytest.raises(InputError, match="context of 64"):
            await client.generate([5] * 64)


async def test_a_late_engine_with_older_weights_than_the_others_waits_for_an_update(cluster, tiny_model):
    await cluster.engines[0].kill()
    cluster.engines[1].label = "7"
    async with connect(cluster, restarts=False) as client:
        await bring_up(cluster, tiny_model)
        await until(lambda: "only an update" in "".join(core_of(client).health.recovery_errors.values()))
        assert len(core_of(client).pool.serving) == 1


async def test_a_client_does_not_open_if_all_engines_are_down(cluster):
    for engine in cluster.engines:
        await engine.kill()
    with pytest.raises(RolloutError, match=f"cannot use engine {cluster.engines[0].url}.*No other of the 2"):
        await connect(cluster, restarts=False).__aenter__()


async def test_a_url_that_is_no_engine_is_still_refused(cluster):
    with pytest.raises(RolloutError, match="it speaks none of"):
        await Client([cluster.engines[0].url, cluster.url]).__aenter__()


async def test_requests_past_the_limit_on_open_files_wait(cluster, monkeypatch, caplog):
    warn_once.cache_clear()
    monkeypatch.setattr(resource, "getrlimit", lambda _: (128, 128))
    async with connect(cluster, limits={"straggler_ratio": float("inf")}) as client:
        calls, most = asyncio.gather(*(client.generate(PROMPT, Sampling(max_tokens=50)) for _ in range(100))), 0
        while not calls.done():
            most = max(most, sum(replica.load for replica in core_of(client).pool.replicas))
            await asyncio.sleep(0.001)
    assert most == 32 and len(calls.result()) == 100 and caplog.text.count("only 128 open files") == 1


async def test_no_engine_is_blamed_while_the_process_has_no_file_left(cluster, monkeypatch, caplog):
    warn_once.cache_clear()
    open_socket = aiohttp.TCPConnector.connect

    async def lacking_files(*arguments, **keywords):
        if time.monotonic() < end:
            raise OSError(errno.EMFILE, "Too many open files")
        return await open_socket(*arguments, **keywords)

    async with connect(cluster) as client:
        end = time.monotonic() + 2 * QUICK["stall_timeout"]
        monkeypatch.setattr(aiohttp.TCPConnector, "connect", lacking_files)
        assert_right(await client.generate(PROMPT, Sampling(max_tokens=5)), 5)
    assert (client.counters.engine_faults, client.counters.retries) == (0, 0)
    assert caplog.text.count("open files") == 1
