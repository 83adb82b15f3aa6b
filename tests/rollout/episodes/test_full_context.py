"""An episode keeps its turns' rewards when its context is full, and after no other exception."""

import asyncio

import aiohttp
import openai
import pytest

from rollout import ContextFullError

SHORT = [{"role": "user", "content": "one"}]
LONG = [{"role": "user", "content": "long " * 200}]


async def by_session(session):
    await session.chat(LONG)


async def by_sdk(session, messages=LONG, **options):
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        await client.chat.completions.create(model="any", messages=messages, **options)


async def by_http(session):
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {session.api_key}"}) as http:
        await http.post(f"{session.base_url}/chat/completions", json={"messages": LONG}, raise_for_status=True)


async def wrapped_by_a_framework(session):
    try:
        await by_sdk(session)
    except openai.BadRequestError as error:
        raise RuntimeError("the model call failed") from error


async def in_a_task_group(session):
    async with asyncio.TaskGroup() as group:
        group.create_task(by_session(session))


async def with_its_own_stop_reason(session):
    try:
        await by_session(session)
    finally:
        session.stop_reason = "over"


async def quoting_the_code(session):
    raise RuntimeError("the judge said: context_length_exceeded")


async def from_another_client(session):
    raise ContextFullError("the judge's prompt has 9000 tokens")


async def a_fault_in_the_handler(session):
    try:
        await by_session(session)
    except ContextFullError as error:
        return {}[error.code]


async def another_bad_request(session):
    await by_sdk(session, SHORT, n=2)


async def play(scripted, ending):
    async def agent(session, task):
        await session.chat(SHORT)
        session.reward_turn(0.5)
        await ending(session)

    engine = await scripted(context=200)
    engine.say("two")
    return await engine.play(agent)


@pytest.mark.parametrize("ending", [by_session, by_sdk, by_http, wrapped_by_a_framework, in_a_task_group])
async def test_a_full_context_keeps_the_turns_rewards_however_its_error_arrives(scripted, ending):
    episode = await play(scripted, ending)
    assert (episode.error, episode.reward, episode.stop_reason) == (None, 0.5, "context")


@pytest.mark.parametrize("ending", [quoting_the_code, from_another_client, a_fault_in_the_handler, another_bad_request])
async def test_any_other_exception_fails_the_episode(scripted, ending):
    episode = await play(scripted, ending)
    assert (episode.status, episode.reward) == ("failed", None) and ending.__name__ in episode.error


async def test_the_agents_own_stop_reason_does_not_hide_a_full_context(scripted):
    episode = await play(scripted, with_its_own_stop_reason)
    assert (episode.reward, episode.stop_reason) == (0.5, "over")
