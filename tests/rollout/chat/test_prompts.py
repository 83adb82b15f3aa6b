"""One path from a task to its prompt, whichever way an agent takes."""

import json

import numpy as np
import openai
import pytest

from rollout import InputError, Sampling, read_tasks, single_turn, task_messages, task_tools, tool_loop
from tests.rollout.chat.test_history import LOOK_UP, assert_each_token_is_trained_once_in_its_context, user
from tests.rollout.chat.test_tools import add, call
from tests.support import templates

THINKS = templates.CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
START = "<|im_start|>assistant\n"
HISTORY = [
    user("one"),
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "two"},
]


def reply(text):
    return {"role": "assistant", "content": text}


async def by_chat(session, task):
    await session.chat(task_messages(task), task_tools(task), chat_template_kwargs=task.get("chat_template_kwargs"))


async def by_endpoint(session, task):
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as sdk:
        extra = {"tools": task_tools(task), "chat_template_kwargs": task.get("chat_template_kwargs")}
        await sdk.chat.completions.create(model="any", messages=task_messages(task), extra_body=extra)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ({"prompt": [user([{"type": "text", "text": "one "}, {"type": "text", "text": "two"}])]}, "user\none two<|"),
        ({"prompt": [{"role": "developer", "content": "two"}, user("one")]}, "<|im_start|>system\ntwo<|"),
        ({"prompt": HISTORY}, '{"name": "f", "arguments": {"a": 1}}'),
        ({"prompt": "one", "tools": [LOOK_UP]}, json.dumps(LOOK_UP)),
        ({"prompt": "one", "tools": json.dumps([LOOK_UP["function"]])}, json.dumps(LOOK_UP)),
        ({"prompt": "one", "chat_template_kwargs": {"enable_thinking": False}}, START + "<think></think>$"),
        ({"prompt": [user("one"), reply("It is")]}, START + "It is$"),
        ({"prompt": [user("one"), reply("")]}, f"one<|im_end|>\n{START}$"),
    ],
    ids=["parts", "developer", "calls", "tools", "tools as text", "variables", "prefill", "empty prefill"],
)
async def test_every_way_gives_the_same_prompt(scripted, task, expected):
    engine = await scripted(THINKS)
    for agent in (single_turn(None), tool_loop(None, []), by_chat, by_endpoint):
        engine.say("two")
        assert (await engine.play(agent, task)).error is None
    (prompt,) = set(engine.prompts())
    assert expected in prompt + "$"


async def test_a_task_overrides_the_clients_variables_and_an_unread_one_is_named(scripted, caplog):
    engine = await scripted(THINKS, chat_template_kwargs={"enable_thinking": False, "enable_thinkng": False})
    for variables in (None, {"enable_thinking": None}, '{"enable_thinking": true}'):
        engine.say("two")
        await engine.play(single_turn(None), {"prompt": "one", "chat_template_kwargs": variables})
    assert [prompt.endswith("</think>") for prompt in engine.prompts()] == [True, True, False]
    assert caplog.text.count("never reads") == caplog.text.count("never reads 'enable_thinkng'") == 1


@pytest.mark.parametrize("variables", [{"chat_template": "{{ 1 }}"}, {"tokenize": True}, {"messages": []}, "on", [1]])
async def test_bad_variables_are_refused(scripted, variables):
    episode = await (await scripted()).play(single_turn(None), {"prompt": "one", "chat_template_kwargs": variables})
    assert "InputError: chat_template_kwargs" in episode.error


async def test_a_prefill_and_its_reply_become_one_turn(scripted):
    engine = await scripted()
    engine.say(f" see.{call(a=2)}")
    engine.say("two")
    task = {"prompt": [user("one"), reply("Let me")]}
    episode = await engine.play(tool_loop(None, [add]), task, sampling=Sampling(max_tokens=200))
    assert_each_token_is_trained_once_in_its_context(engine, episode)
    assert len(episode.rows) == 1 and [m["content"] for m in episode.messages] == ["one", "Let me see.", "2", "two"]


async def test_the_models_own_reply_is_no_prefill_and_neither_is_one_that_is_not_to_be_continued(scripted):
    engine = await scripted()

    async def agent(session, task):
        await session.chat([user("one"), await session.chat([user("one")])])
        await session.chat_turn([user("one"), reply("six")], continue_final_message=False)

    for _ in range(3):
        engine.say("two")
    episode = await engine.play(agent)
    assert all(prompt.endswith(START) for prompt in engine.prompts()) and len(episode.rows) == 2


async def test_a_single_turns_reward_gets_the_calls_to_a_tasks_tools(scripted):
    engine, seen = await scripted(), []
    engine.say(call("look_up", q="a"))
    await engine.play(single_turn(lambda task, chat: seen.append(chat) or 0), {"prompt": "one", "tools": [LOOK_UP]})
    assert seen[0].messages[seen[0].prompt_messages]["tool_calls"][0]["function"]["arguments"] == {"q": "a"}


async def test_a_call_to_a_tasks_tool_that_has_no_function_is_not_the_models_fault(scripted):
    engine = await scripted()
    engine.say(call("look_up"))
    episode = await engine.play(tool_loop(None, [add]), {"prompt": "one", "tools": [LOOK_UP]})
    assert "no function of that name" in episode.error


@pytest.mark.parametrize("tools", [["hammer"], "a saw", [{"name": "saw"}], None, float("nan"), [], ""])
def test_tools_that_are_not_schemas_are_data(tools):
    assert task_tools({"tools": tools}) == []


def test_a_schema_from_parquet_lacks_the_parameters_of_the_others():
    def schema(**properties):
        return {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}

    stored = schema(a={"type": "string", "enum": None, "default": None}, b=None)
    assert task_tools({"tools": [stored]}) == [schema(a={"type": "string", "default": None})]


async def test_a_template_that_leaves_out_the_users_text_is_refused(scripted):
    episode = await (await scripted("{% for message in messages %}{{ message.text }}{% endfor %}Go")).play(
        single_turn(None)
    )
    assert "leaves out what the user says" in episode.error


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ({"type": "image_url", "image_url": {"url": "a.png"}}, "an image"),
        ({"type": "image", "text": None}, "an image"),
        ({"type": "image", "text": ""}, "an image"),
        ({"image": "a.png"}, "an image"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, "audio"),
        ({"type": "video", "video": "a.mp4"}, "a video"),
    ],
)
async def test_media_is_refused_by_name_in_a_file_and_in_a_chat(scripted, tmp_path, part, name):
    task = {"messages": [user([{"type": "text", "text": "What is it?"}, part])]}
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "one"}\n' + json.dumps(task))
    with pytest.raises(InputError, match=f"line 2: field 'messages': message 0 has {name}"):
        read_tasks(tmp_path / "tasks.jsonl")
    with pytest.raises(InputError, match=name):
        await (await scripted()).client.encode(task["messages"])


@pytest.mark.parametrize(
    ("field", "value", "is_media"),
    [
        ("images", [{"bytes": b"\x89PNG", "path": None}], True),
        ("image", "cats/1.JPG", True),
        ("audio", {"array": np.zeros(4), "sampling_rate": 16000}, True),
        ("image", "python:3.12-slim", False),
        ("images", [], False),
        ("image", None, False),
    ],
)
def test_media_beside_the_prompt_is_refused(field, value, is_media):
    task = {"prompt": "What is it?", field: value}
    if is_media:
        with pytest.raises(InputError, match=f"field '{field}' holds"):
            task_messages(task)
    else:
        assert task_messages(task) == [user("What is it?")]


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([user("one"), reply("two"), {"role": "system", "content": "six"}], "leave out message 2"),
        ([user("one"), {"role": "critic", "content": "six"}], "role is 'critic'"),
        (HISTORY, "cannot show the 1 tool call"),
    ],
)
async def test_what_a_template_would_drop_is_refused(scripted, messages, error):
    template = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.role }}{{ m.content }}{% endfor %}"
    with pytest.raises(InputError, match=error):
        await (await scripted(template)).client.encode(messages)


async def test_the_endpoint_names_a_field_that_it_does_not_use(scripted, caplog):
    engine = await scripted()

    async def agent(session, task):
        async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as sdk:
            for _ in range(2):
                engine.say("two")
                await sdk.chat.completions.create(model="any", messages=[user("one")], logprobs=True, user="me")

    assert (await engine.play(agent)).error is None
    assert caplog.text.count("sets logprobs, which has no effect") == 1
