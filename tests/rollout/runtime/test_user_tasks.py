"""The user's code can neither end a run, nor outlast a deadline, nor hold up a stop."""

import asyncio
import contextlib
import contextvars
import sys
import threading

import pytest

from rollout import (
    BlockingClient,
    Client,
    InputError,
    Stream,
    collect,
    load_reward,
    rescore,
    rewards,
    single_turn,
    tool_loop,
)
from rollout.runtime import user_tasks
from tests.support.commands import python
from tests.support.fake_engine import until
from tests.support.trajectories import chat

TASKS = [{"prompt": "one", "id": number} for number in range(3)]


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(user_tasks, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(user_tasks, "CLEANUP_SECONDS", 0.1)


async def exits():
    await asyncio.sleep(0)
    sys.exit(0)


async def in_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(exits())


async def in_grandchild():
    async def child():
        await asyncio.create_task(exits())

    await asyncio.wait_for(child(), 60)


async def never_gives_up(*_):
    while True:
        with contextlib.suppress(BaseException):
            await asyncio.sleep(1000)


async def scores_its_cancellation(*_):
    with contextlib.suppress(BaseException):
        await asyncio.sleep(1000)
    return 0


async def waits_for_a_stubborn_child(*_):
    await asyncio.gather(never_gives_up())


async def takes_the_cancellation_back(*_):
    await scores_its_cancellation()
    asyncio.current_task().uncancel()
    return 0


@pytest.mark.parametrize(
    "helper", [lambda: asyncio.gather(exits()), in_task_group, in_grandchild, lambda: asyncio.to_thread(sys.exit, 0)]
)
async def test_an_exit_in_a_helper_fails_only_its_episode(client, helper):
    async def reward(task, completion):
        if task["id"] == 1:
            await helper()
        return 1

    episodes = [episode for (episode,) in await collect(client, single_turn(reward), TASKS)]
    assert [episode.reward for episode in episodes] == [1, None, 1] and "SystemExit" in episodes[1].error


@pytest.mark.parametrize("error", [KeyboardInterrupt, GeneratorExit, asyncio.CancelledError])
async def test_what_a_thread_raises_is_no_stop(client, error):
    def reward(task, completion):
        raise error

    ((episode,),) = await collect(client, single_turn(reward), TASKS[:1])
    assert error.__name__ in episode.error


async def test_an_exit_in_a_group_reward_or_a_rescoring_is_a_failure(client):
    async def reward(task, completions):
        await asyncio.gather(exits())

    (played,) = await collect(client, single_turn(rewards.per_group(reward)), TASKS[:1], group_size=2)
    rescored = [(await rescore([[chat("a")]], one))[0][0] for one in (reward, lambda *_: sys.exit(0))]
    assert ["SystemExit" in episode.error for episode in [*played, *rescored]] == [True] * 4


def test_an_exit_while_a_reward_is_imported_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "exits_at_once.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(InputError, match="raised SystemExit"):
        load_reward(f"{tmp_path}/exits_at_once.py:score")


@pytest.mark.parametrize(
    "agent", [never_gives_up, scores_its_cancellation, waits_for_a_stubborn_child, takes_the_cancellation_back]
)
async def test_a_timeout_is_a_failure_whatever_the_agent_does_about_it(client, agent):
    ((episode,),) = await collect(client, agent, TASKS[:1], episode_timeout=0.05)
    assert (episode.status, episode.reward, episode.stop_reason) == ("failed", None, "episode_timeout")


async def test_so_is_a_group_rewards(client):
    async def reward(task, completions):
        return [await scores_its_cancellation()]

    async def agent(session, task):
        return await session.score(rewards.per_group(reward), task, None)

    ((episode,),) = await collect(client, agent, TASKS[:1], episode_timeout=0.3)
    assert episode.reward is None and "TimeoutError" in episode.error


async def test_a_tool_that_catches_max_seconds_gets_no_further_turn(scripted):
    async def wait() -> str:
        """Waits."""
        return str(await scores_its_cancellation())

    model = await scripted()
    for _ in range(2):
        model.say('<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>')
    episode = await model.play(tool_loop(None, [wait], max_seconds=1), episode_timeout=20)
    assert episode.stop_reason == "max_seconds" and len(model.sampled) <= 1


async def test_an_agent_that_retries_for_ever_holds_up_neither_the_stream_nor_the_loop(fake, caplog):
    async def agent(session, task):
        while True:
            with contextlib.suppress(BaseException):
                await session.generate([5])

    before = asyncio.all_tasks()
    async with Client(fake.url) as client, Stream(client, agent, TASKS, group_size=2, groups_per_step=3) as stream:
        step = asyncio.ensure_future(anext(stream, None))
        await until(lambda: fake.requests)
    assert await step is None and "bare `except:`" in caplog.text
    await until(lambda: not any(map(user_tasks.is_user_task, asyncio.all_tasks() - before)))


async def test_slow_cleaning_up_goes_on_after_the_episode_and_closing_waits_for_it(fake, monkeypatch):
    monkeypatch.setattr(user_tasks, "CLEANUP_SECONDS", 60)
    may_finish, cleaned = asyncio.Event(), []

    async def agent(session, task):
        try:
            await asyncio.sleep(1000)
        finally:
            await may_finish.wait()
            await asyncio.sleep(0.2)
            cleaned.append(True)

    async with Client(fake.url) as client:
        ((episode,),) = await collect(client, agent, TASKS[:1], episode_timeout=0.05)
        may_finish.set()
    assert episode.status == "failed" and cleaned


async def test_the_callers_context_and_task_factory_are_kept(client):
    variable, made = contextvars.ContextVar("variable"), []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def helper():
        return variable.get()

    async def agent(session, task):
        seen = await asyncio.create_task(helper())
        variable.set(0)
        return seen

    asyncio.get_running_loop().set_task_factory(factory)
    variable.set(7)
    (group,) = await collect(client, agent, TASKS[:1], group_size=2)
    assert [episode.reward for episode in group] == [7, 7] and made.count("helper") == 2


async def test_a_blocking_client_closes_though_an_agent_blocks_its_loop(fake, monkeypatch, caplog):
    monkeypatch.setattr("rollout.blocking.BLOCKED_SECONDS", 0.2)
    delivered, blocking, release = threading.Event(), threading.Event(), threading.Event()

    async def agent(session, task):
        if task["id"]:
            await until(delivered.is_set)
            blocking.set()
            release.wait()
        return 1

    def consume():
        with BlockingClient(fake.url) as client:
            loop_thread = client._thread
            next(client.stream(agent, TASKS[:2], group_size=1, groups_per_step=1, max_staleness=1))
            delivered.set()
            blocking.wait()
        release.set()
        loop_thread._stopped.get_loop().call_soon_threadsafe(loop_thread._stopped.set_result, None)

    await asyncio.to_thread(consume)
    assert "blocks the client's event loop" in caplog.text


async def test_python_exits_after_agents_and_their_tasks_that_catch_everything(fake):
    script = f"""
import asyncio
from rollout import Client, collect
from rollout.runtime import user_tasks
user_tasks.GRACE_SECONDS = user_tasks.CLEANUP_SECONDS = 0.05
async def stubborn():
    while True:
        try: await asyncio.sleep(1000)
        except: continue
async def agent(session, task):
    task["helper"] = asyncio.create_task(stubborn())
    await stubborn()
async def main():
    async with Client({fake.url!r}) as client:
        print((await collect(client, agent, [{{}}], episode_timeout=0.05))[0][0].status)
asyncio.run(main())
"""
    result = await asyncio.to_thread(python, "-c", script)
    assert (result.returncode, result.stdout) == (0, "failed\n") and "Traceback" not in result.stderr
