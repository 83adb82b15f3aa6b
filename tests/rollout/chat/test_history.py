import asyncio
import json
import random
from collections import Counter

import numpy as np
import pytest

from rollout import Sampling
from rollout.client.core import core_of
from tests.rollout.conftest import logprob_of, prefix_hashes
from tests.support import templates

LOOK_UP = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
TEMPLATES = {name: getattr(templates, name) for name in ("CHATML", "LLAMA", "DROPS_REASONING", "PLAIN")}


def user(text):
    return {"role": "user", "content": text}


def assert_each_token_is_trained_once_in_its_context(engine, episode):
    assert episode.error is None
    trained = Counter()
    for row in episode.rows:
        hashes = prefix_hashes(row.token_ids.tolist())
        assert np.isnan(row.logprobs[~row.loss_mask]).all()
        for position in np.flatnonzero(row.loss_mask):
            assert row.logprobs[position] == logprob_of(hashes[position])
            trained[hashes[position]] += 1
    sampled = Counter(crc for prompt, ids in engine.sampled for crc in prefix_hashes(prompt + ids)[len(prompt) :])
    assert trained == sampled


def script_reply(engine, rng, name, has_tools):
    """Among them: half characters, ids past the tokenizer, and the end token spelt out in plain text."""
    end = "<|eot|>" if name == "LLAMA" else "<|im_end|>"
    thought = f"<think>{rng.random()}</think>" if name == "DROPS_REASONING" else ""
    match rng.randrange(5):
        case 0 if has_tools and name == "LLAMA":
            engine.say('{"name":"look_up","parameters":{"q":"\\u00e9"}}', rng.choice(["<|eom|>", end]))
        case 0 if has_tools:
            engine.say(thought + 'So<tool_call>{"arguments":{"q":"\\u00e9"},"name":"look_up"}</tool_call>', end)
        case 1:
            engine.say_ids([rng.choice([rng.randrange(3, 259), 383]) for _ in range(rng.randint(1, 6))], end)
        case 2:
            engine.say(f"{thought} one two{end} three \n", end)
        case 3:
            engine.say(thought + "seven eight", None)
        case _:
            engine.say(thought + rng.choice(["", " four five ", "é夏"]), end)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("rewrites", [False, True])
async def test_any_conversation_trains_each_sampled_token_once_in_its_own_context(scripted, name, rewrites):
    engine = await scripted(TEMPLATES[name])
    for seed in range(25):
        rng, tools = random.Random(seed), [LOOK_UP] if seed % 2 and name != "PLAIN" else None

        async def agent(session, task, rng=rng, tools=tools):
            messages = [user("what is")]
            for turn in range(rng.randint(2, 6)):
                move = rng.choice(["retry", "fork", "summary", "edit", "go on"]) if rewrites else "go on"
                for _ in range(1 + (move in ("retry", "fork"))):
                    script_reply(engine, rng, name, tools)
                if move == "summary":
                    messages = [user(f"summary {turn}")]
                if move == "retry":
                    await session.chat(messages, tools)
                sides = [session.chat([*messages, user("aside")], tools)] if move == "fork" else []
                message, *_ = await asyncio.gather(session.chat(messages, tools), *sides)
                messages.append({**message, "content": "edited"} if move == "edit" else json.loads(json.dumps(message)))
                results = [{"role": "tool", "content": f"result {turn}"} for _ in message.get("tool_calls", ())]
                messages += results or [user(f"number {turn}")]

        engine.sampled.clear()
        episode = await engine.play(agent)
        assert_each_token_is_trained_once_in_its_context(engine, episode)
        if not rewrites and name != "DROPS_REASONING":
            assert len(episode.rows) == 1, seed


@pytest.mark.parametrize(("name", "end"), [("CHATML", "<|im_end|>"), ("LLAMA", "<|eot|>")])
@pytest.mark.parametrize("is_cut", [False, True])
async def test_joining_tokens_are_the_templates_own_and_are_masked(scripted, name, end, is_cut):
    engine, messages = await scripted(TEMPLATES[name]), [user("one")]

    async def agent(session, task):
        for question in ("two", "three", "four"):
            engine.say("five six", None if is_cut else end)
            messages.extend([await session.chat(messages), user(question)])

    (row,) = (await engine.play(agent)).rows
    whole = engine.tokenizer.apply_chat_template(messages[:-1], tokenize=False)
    assert engine.text_of(row) + end * is_cut == whole.rstrip()
    assert engine.tokenizer.decode(row.token_ids[row.loss_mask]) == ("five six" + end * (not is_cut)) * 3
    assert len(row.token_ids) > len(engine.tokenizer.encode(whole))


async def test_an_end_token_that_is_not_special_is_not_written_twice(with_template):
    engine, messages = await with_template(templates.CHATML.replace("<|im_end|>", "</tool_response>")), [user("one")]

    async def agent(session, task):
        for _ in range(2):
            engine.say("two", "</tool_response>")
            messages.extend([await session.chat(messages), user("ten")])

    await engine.play(agent)
    assert (
        engine.prompts()[1]
        == engine.tokenizer.apply_chat_template(messages[:3], tokenize=False) + "<|im_start|>assistant\n"
    )


async def test_dropped_reasoning_starts_a_row_and_a_tools_result_does_not(scripted):
    engine = await scripted(templates.DROPS_REASONING)
    engine.say('<think>a</think><tool_call>{"name": "look_up"}</tool_call>')
    engine.say("<think>b</think>two")
    engine.say("four")

    async def agent(session, task):
        messages = [user("one")]
        for then in ({"role": "tool", "content": "found"}, user("three"), None):
            messages += [await session.chat(messages, [LOOK_UP]), then]

    first, second = (await engine.play(agent)).rows
    assert (len(first.turn_ends), len(second.turn_ends)) == (2, 1)
    assert "<think>b" in engine.text_of(first) and "<think>" not in engine.text_of(second)


async def test_a_retry_branches_from_the_sampled_ids_and_another_temperature_gets_its_own_row(scripted):
    engine = await scripted()
    for text in ("two three", "four", "five", "six"):
        engine.say(text)

    async def agent(session, task):
        messages = [user("one")]
        messages += [await session.chat(messages), user("ten")]
        await session.chat(messages)
        messages += [await session.chat(messages), user("ten")]
        await session.chat(messages, sampling=Sampling(temperature=0.5))

    episode = await engine.play(agent)
    assert_each_token_is_trained_once_in_its_context(engine, episode)
    assert [(len(row.turn_ends), row.temperature) for row in episode.rows] == [(2, 1), (1, 1), (1, 0.5)]
    assert engine.sampled[1][0] == engine.sampled[2][0]


async def test_only_new_messages_are_tokenized(scripted, monkeypatch):
    engine, encoded = await scripted(), []
    encode = core_of(engine.client).model.encode
    monkeypatch.setattr(core_of(engine.client).model, "encode", lambda text: encoded.append(text) or encode(text))

    async def agent(session, task):
        messages = [user("one")]
        for _ in range(20):
            engine.say("sampled")
            messages += [await session.chat(messages), user("ten")]

    await engine.play(agent)
    assert encoded[1:] == ["<|im_end|>\n<|im_start|>user\nten<|im_end|>\n<|im_start|>assistant\n"] * 19


async def test_turn_rewards_add_to_the_final_one_and_stay_with_their_turns(scripted):
    engine = await scripted()

    async def agent(session, task):
        messages = [user("one")]
        for _ in range(3):
            engine.say("two")
            messages += [await session.chat(messages), user("ten")]
        session.reward_turn(0.25)
        session.reward_turn(0.5, messages[1])
        return 1

    episode = await engine.play(agent)
    assert (episode.reward, episode.reward_parts) == (1.75, {"final": 1, "turns": 0.75})
    assert episode.rows[0].turn_rewards == (0.5, None, 0.25) and len(episode.messages) == 6


@pytest.mark.parametrize("rewards_turns", [True, False])
async def test_outgrowing_the_context_ends_the_episode_by_name_and_invents_no_reward(scripted, rewards_turns):
    engine = await scripted(context=60)

    async def agent(session, task):
        engine.say("two")
        messages = [user("one")]
        messages += [await session.chat(messages), user("long " * 60)]
        if rewards_turns:
            session.reward_turn(0.5)
        await session.chat(messages)

    episode = await engine.play(agent)
    assert (episode.stop_reason, episode.reward) == ("context", 0.5 if rewards_turns else None)
    assert episode.status == ("ok" if rewards_turns else "failed")
