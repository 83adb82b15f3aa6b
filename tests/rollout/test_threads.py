import asyncio
import contextlib
import threading
import time
import types

import pytest

from rollout import Client, collect, single_turn, threads
from rollout.fleet import UrlFleet
from tests.support.fake_engine import fake_weights, until


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(threads, "_reward_threads", threads.UserThreads(2))


def with_cpu_use(monkeypatch, cores):
    clocks = types.SimpleNamespace(monotonic=time.monotonic, process_time=lambda: cores * time.monotonic())
    monkeypatch.setattr(threads, "time", clocks)
    monkeypatch.setattr(threads, "HUNG_SECONDS", 0.04)


async def test_waiting_for_a_thread_is_not_an_episodes_time(client, two_threads, release, monkeypatch):
    monkeypatch.setattr(threads, "HUNG_SECONDS", 1000)
    ahead = asyncio.gather(*(threads.call_reward(release.wait) for _ in range(2)))
    asyncio.get_running_loop().call_later(1.5, release.set)
    ((episode,),) = await collect(
        client, lambda session, task: session.score(lambda *_: 1, task, None), [{}], episode_timeout=1
    )
    assert episode.reward == 1 and await ahead == [True, True]


async def test_an_episodes_own_tokenizing_is_its_time(client):
    """As when it retries a prompt that does not fit."""

    async def agent(session, task):
        for _ in range(20):
            await threads.off_loop(time.sleep, 0.1)
        return 1

    ((episode,),) = await collect(client, agent, [{}], episode_timeout=0.5)
    assert episode.stop_reason == "episode_timeout"


async def test_hung_graders_make_room_for_sound_ones(client, two_threads, release, monkeypatch):
    with_cpu_use(monkeypatch, 0)
    graded = []
    agent = single_turn(lambda task, completion: release.wait() if task["hangs"] else graded.append(1) or 1)
    call = asyncio.create_task(collect(client, agent, [{"prompt": "one", "hangs": n < 7} for n in range(20)]))
    await until(lambda: len(graded) == 13)
    release.set()
    assert [episode.reward for (episode,) in await call] == [1] * 20


@pytest.mark.parametrize(("cores", "expected"), [(1, 2), (0, 5)], ids=["computing", "waiting"])
async def test_threads_are_added_only_while_the_process_idles_and_up_to_a_bound(
    two_threads, release, monkeypatch, cores, expected
):
    with_cpu_use(monkeypatch, cores)
    monkeypatch.setattr(threads, "MAX_THREADS", 5)
    started = []
    calls = asyncio.gather(*(threads.call_reward(lambda: started.append(1) or release.wait()) for _ in range(9)))
    await until(lambda: len(started) >= expected)
    await asyncio.sleep(0.3)
    assert len(started) == expected
    release.set()
    assert await calls == [True] * 9


async def test_shipping_weights_holds_up_no_tokenizing(fake, release, tmp_path):
    shipping = []

    class SlowFleet(UrlFleet):
        def endpoints(self):
            return super().endpoints() * 40

        @contextlib.contextmanager
        def stage_weights(self, folder):
            yield lambda index: shipping.append(index) or (release.wait() and str(folder))

    async with Client(SlowFleet(fake.url)) as client:
        update = asyncio.create_task(client.load_weights(fake_weights(tmp_path / "weights", -1.0), 1))
        await until(lambda: len(shipping) == 40)
        assert len(await client.encode("one two"))
        release.set()
        await update
