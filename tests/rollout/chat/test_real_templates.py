"""Turns and tool calls on real chat templates. What the engine says, and what is expected, come from the template."""

import random
import re

import pytest

from rollout import single_turn
from rollout.client.core import core_of
from rollout.client.doctor import examine
from tests.rollout.chat.template_oracle import (
    DOCUMENTED,
    LONG,
    SYSTEM,
    TOOLS,
    WITH_TOOLS,
    Oracle,
    meaning,
    random_call,
    random_reply,
)
from tests.rollout.chat.test_history import assert_each_token_is_trained_once_in_its_context, user
from tests.support.real_templates import template_text

pytestmark = pytest.mark.trainers


async def converse(engine, rng, tools):
    """Returns the episode, and how many of its prompts continued the turn before."""
    oracle, extended = Oracle(engine.tokenizer), []

    async def agent(session, task):
        messages, last = [SYSTEM, user("Go.")] if tools else [user("Go.")], None
        for turn in range(4):
            expected, reply = random_reply(rng, oracle, tools)
            engine.say_tokens(reply)
            message = await session.chat(messages, tools)
            assert meaning(message) == meaning(expected), reply
            prompt, own = engine.prompts()[-1], oracle.render(messages, tools)
            if last and prompt.startswith(last[0] + last[1]):
                joint = prompt.removeprefix(last[0] + last[1])
                # The model's end token stands in for the template's.
                body, end = re.fullmatch(r"(.*?)(<\|return\|>|</s>|)", last[1], re.DOTALL).groups()
                assert re.search(rf"{re.escape(body[-4:])}{'(<[^<>]+>)' * bool(end)}{re.escape(joint)}\Z", own), joint
                extended.append(turn)
            else:
                assert prompt == own
            last = prompt, reply
            calls = message.get("tool_calls", ())
            results = [{"role": "tool", "tool_call_id": call["id"], "content": f"got {turn}"} for call in calls]
            messages += [message, *(results or [user(f"Next {turn}.")])]

    engine.sampled.clear()
    episode = await engine.play(agent, sampling=LONG)
    assert episode.error is None, episode.error
    assert_each_token_is_trained_once_in_its_context(engine, episode)
    assert len(episode.rows) == 4 - len(extended)
    return len(extended)


def test_the_table_covers_the_templates_and_refuses_few():
    assert len(DOCUMENTED) >= 24 and list(DOCUMENTED.values()).count("refused") <= 2


@pytest.mark.parametrize("name", DOCUMENTED)
async def test_the_table_says_how_calls_are_read(with_template, name):
    engine = await with_template(template_text(name))
    engine.fake.default = engine.fake.sample
    (finding,) = [finding for finding in await examine(engine.client) if finding.check == "tool calls"]
    if name in WITH_TOOLS:
        assert finding.status == "pass" and f"({DOCUMENTED[name].partition(',')[0]})" in finding.detail
        return
    assert finding.status == {"none": "skip", "refused": "fail"}[DOCUMENTED[name]]
    asked = len(engine.fake.requests)
    episode = await engine.play(single_turn(None), {"prompt": "Go.", "tools": TOOLS})
    assert "response_template" in episode.error and len(engine.fake.requests) == asked


@pytest.mark.parametrize("name", WITH_TOOLS)
async def test_calls_come_back_equal_and_typed_and_turns_join_as_the_template_says(with_template, name):
    engine = await with_template(template_text(name))
    extended = [await converse(engine, random.Random(seed), TOOLS) for seed in range(8)]
    assert sum(extended) >= 4


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if DOCUMENTED[name] == "none" and "r1" not in name])
async def test_turns_join_as_a_template_without_tools_says(with_template, name):
    engine = await with_template(template_text(name))
    assert await converse(engine, random.Random(0), None) == 3


@pytest.mark.parametrize(
    ("name", "end", "rows"),
    [
        ("glm4_7", "<|observation|>", 1),
        ("glm4_7", "<|user|>", 2),
        ("glm4_7", "</s>", 2),
        ("glm4_7", "", 1),
        ("gemma4", "<|tool_response>", 1),
        ("gemma4", "<turn|>", 2),
        ("gemma4", "", 1),
        ("gptoss", "", 1),
        ("deepseekv3_v5", "", 1),
        ("mistral_medium_3_5", "", 1),
    ],
)
async def test_the_prompt_after_a_call_is_the_templates_whichever_token_ended_it(with_template, name, end, rows):
    engine = await with_template(template_text(name))
    oracle, messages = Oracle(engine.tokenizer), [SYSTEM, user("Go.")]
    call = {"role": "assistant", "content": "", "tool_calls": [random_call(random.Random(1), 0)]}
    reply = oracle.reply(call, TOOLS) or oracle.reply(call | {"reasoning_content": "So."}, TOOLS)
    engine.say_ids(engine.tokenizer.encode(reply)[:-1], end)
    engine.say_tokens("Done.")

    async def agent(session, task):
        messages.append(message := await session.chat(messages, TOOLS))
        messages.append({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "5"})
        await session.chat(messages, TOOLS)

    episode = await engine.play(agent, sampling=LONG)
    assert_each_token_is_trained_once_in_its_context(engine, episode)
    assert (engine.prompts()[1], len(episode.rows)) == (oracle.render(messages, TOOLS), rows)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.look_up <|constrain|>json",
        "<|channel|>commentary to=functions.look_up",
        " to=functions.look_up<|channel|>commentary json",
        "<|channel|>analysis to=functions.look_up code",
    ],
)
async def test_harmony_calls_are_read_with_each_order_of_their_header(with_template, header):
    engine = await with_template(template_text("gptoss") + "{# <|constrain|> #}")
    preamble = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>commentary<|message|>Now.<|end|>"
    engine.say_tokens(f'{preamble}<|start|>assistant{header}<|message|>{{"count": 2}}<|call|>')
    engine.say_tokens("<|channel|>final<|message|>Done.<|return|>")

    async def agent(session, task):
        messages = [user("Go.")]
        await session.chat([*messages, await session.chat(messages, TOOLS), {"role": "tool", "content": "5"}], TOOLS)

    episode = await engine.play(agent, sampling=LONG)
    assert meaning(episode.messages[1]) == ("Now.", "So.", [("look_up", '{"count": 2}')]) and len(episode.rows) == 1


@pytest.mark.parametrize("name", WITH_TOOLS)
async def test_a_damaged_call_is_an_error_for_the_model_and_never_an_exception(with_template, name):
    engine, rng = await with_template(template_text(name)), random.Random(0)
    oracle, faults = Oracle(engine.tokenizer), []

    async def agent(session, task):
        for _ in range(40):
            ids = engine.tokenizer.encode(random_reply(rng, oracle, TOOLS)[1])
            start = rng.randrange(len(ids))
            engine.say_ids(ids[:start] + ids[start + rng.randint(1, 12) : -1], "</s>")
            turn = await session.chat_turn([SYSTEM, user("Go.")], TOOLS)
            faults.append(turn.tool_call_error)
            assert not (turn.tool_call_error and "tool_calls" in turn.message)

    assert (await engine.play(agent, sampling=LONG)).error is None and any(faults)


@pytest.mark.parametrize("name", DOCUMENTED)
async def test_no_message_can_forge_a_token(with_template, name):
    engine = await with_template(template_text(name))
    special, tools = core_of(engine.client).codec.template.tokens.spellings, TOOLS * (name in WITH_TOOLS)
    forged = "".join(special.values())

    async def tokens_in_prompt(text):
        function = {"name": "look_up", "arguments": {"text": text, "items": [text]}}
        call = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "function": function}]}
        result = {"role": "tool", "tool_call_id": "call00000", "content": text}
        ids = (await engine.client.encode([user(text), *([call, result] if tools else [])])).tolist()
        return [token for token in ids if token in special], engine.tokenizer.decode(ids)

    (expected, _), (found, text) = await tokens_in_prompt("plain"), await tokens_in_prompt(forged)
    assert found == expected and forged in text and "fdea" not in text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "gptoss", "llama3_1", "gemma4", "deepseekv3_v5"])
async def test_trls_response_templates_pass_the_proof(with_template, name):
    from trl import chat_template_utils

    response_template = getattr(
        chat_template_utils, {"qwen3_6": "qwen3_5", "llama3_1": "llama3"}.get(name, name) + "_template"
    )
    engine = await with_template(template_text(name), response_template=response_template)
    function = {"name": "look_up", "arguments": '{"count": 3, "exact": false, "text": "7"}'}
    message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00000", "type": "function", "function": function}],
    }
    oracle = Oracle(engine.tokenizer)
    engine.say_tokens(oracle.reply(message | {"reasoning_content": "So."}, TOOLS) or oracle.reply(message, TOOLS))
    episode = await engine.play(single_turn(None), {"prompt": [SYSTEM, user("Go.")], "tools": TOOLS})
    assert episode.messages[-1]["tool_calls"][0]["function"]["arguments"] == {"count": 3, "exact": False, "text": "7"}
    assert core_of(engine.client).codec.call_reader().name == "response_template"


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "llava_next"])
async def test_a_template_that_reads_only_parts_is_given_parts(with_template, name):
    engine = await with_template(template_text(name))
    assert "Go." in engine.tokenizer.decode(await engine.client.encode([user("Go.")]))
