"""The parts of `Session` that the built-in agents are made of, as a user's agent calls them."""

import asyncio

import numpy as np

from rollout import Client, Scores, collect, single_turn, task_messages, with_teacher
from tests.rollout.chat.test_tools import add, call


async def test_a_hand_written_tool_loop(scripted):
    engine, seen = await scripted(), {}
    for text in ("<tool_call>{", call(a=2, b=3), "5"):
        engine.say(text)

    async def agent(session, task):
        messages = task_messages(task, prompt_field="sum", system="be exact")
        seen["malformed"] = await session.chat_turn(messages, [add])
        turn = await session.chat_turn(messages, [add])
        (tool_call,) = turn.message["tool_calls"]
        messages += [turn.message, {"role": "tool", "content": await session.run_tool([add], tool_call)}]
        last = await session.chat_turn(messages, [add])
        session.reward_turn(0.5, turn)
        session.stop_reason = "done"
        seen["conversation"] = session.conversation(last.completion, [*messages, last.message], 2)
        seen["prompt_tokens"] = last.prompt_tokens

    episode = await engine.play(agent, {"sum": "2 + 3"})
    assert (episode.error, episode.stop_reason, episode.rows[1].turn_rewards) == (None, "done", (0.5, None))
    assert seen["malformed"].tool_call_error and "tool_calls" not in seen["malformed"].message
    conversation = seen["conversation"]
    assert [message["content"] for message in conversation.messages] == ["be exact", "2 + 3", "", "5", "5"]
    assert (conversation.text, conversation.stop_reason, conversation.prompt_messages) == ("5", "done", 2)
    assert seen["prompt_tokens"] == len(engine.sampled[-1][0]) and episode.seconds["tools"] > 0


async def test_answer_records_the_tasks_messages_and_timeout_expires(scripted):
    engine = await scripted()
    engine.say("two")

    async def agent(session, task):
        async with session.timeout(None):
            completion = await session.answer(task, system="count")
        try:
            async with session.timeout(0.01):
                await asyncio.Event().wait()
        except TimeoutError:
            return float(completion.text == "two")

    episode = await engine.play(agent)
    assert episode.reward == 1 and [message["content"] for message in episode.messages] == ["count", "one", "two"]


async def test_sessions_and_teachers_call_a_subclasss_methods(fake):
    class Mine(Client):
        async def encode(self, prompt):
            return await super().encode([9, *prompt])

        async def score(self, token_ids, *, start):
            return Scores(np.full(len(token_ids) - start, -7, np.float32), None, None)

    async def agent(session, task):
        await session.generate([5])

    async with Mine(fake.url) as client:
        ((episode,),) = await collect(client, with_teacher(agent, client), [{}])
    (row,) = episode.rows
    assert row.token_ids[:2].tolist() == [9, 5] and row.teacher_logprobs[2:].tolist() == [-7] * 3


async def test_episodes_fail_if_their_client_closes_before_they_start(fake):
    async with Client(fake.url) as client:
        collecting = asyncio.create_task(collect(client, single_turn(None), [{"prompt": "one"}]))
        await asyncio.sleep(0)
    ((episode,),) = await collecting
    assert "not open" in episode.error
