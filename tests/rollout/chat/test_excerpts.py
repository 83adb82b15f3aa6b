"""A long conversation is rendered as an excerpt, and its prompts are still the template's own."""

import numpy as np
import pytest

from rollout.chat.messages import MessageReader, read_messages
from rollout.client.core import core_of
from tests.rollout.chat.test_history import LOOK_UP, user
from tests.support import templates

CALL = '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call>'


def showing(content):
    return templates.HERMES.replace("CONTENT", content)


def count_rendered(engine, monkeypatch):
    """A list that gets the number of messages in each rendering."""
    template, counts = core_of(engine.client).codec.template, []
    render = template.render
    monkeypatch.setattr(
        template, "render", lambda given, *rest, **named: counts.append(len(given)) or render(given, *rest, **named)
    )
    return counts


async def converse(engine, replies, before_turn=lambda turn, messages: None, **options):
    """Runs a turn for each reply. Returns the episode, and the turns whose prompt is not the template's."""
    expected = []

    async def agent(session, task):
        messages = [user("one")]
        for turn, reply in enumerate(replies):
            before_turn(turn, messages)
            engine.say(reply)
            given = read_messages(messages)
            for message in given:
                if thought := message.pop("reasoning_content", None):
                    message["content"] = f"<think>\n{thought}\n</think>\n{message['content']}"
            variables = options.get("chat_template_kwargs", {})
            expected.append(
                engine.tokenizer.apply_chat_template(
                    given, tools=[LOOK_UP], tokenize=False, add_generation_prompt=True, **variables
                )
            )
            messages.append(message := await session.chat(messages, [LOOK_UP], **options))
            messages.append({"role": "tool" if "tool_calls" in message else "user", "content": f"number {turn}"})

    episode = await engine.play(agent)
    assert episode.error is None, episode.error
    pairs = zip(engine.prompts(), expected, strict=True)
    return episode, [turn for turn, (sent, own) in enumerate(pairs) if sent != own]


async def test_a_late_turn_renders_no_more_than_an_early_one(scripted, monkeypatch):
    engine, starts = await scripted(), []
    counts = count_rendered(engine, monkeypatch)
    episode, wrong = await converse(engine, ["two"] * 100, lambda *_: starts.append(len(counts)))
    assert (wrong, len(episode.rows), len(episode.messages)) == ([], 1, 200)
    assert max(counts[starts[70] :]) <= 20


@pytest.mark.parametrize(
    ("content", "variables"),
    [
        ("message.content + (loop.index | string) * (message.role == 'user')", {}),
        ("message.content if loop.revindex < 40 else 'left out'", {}),
        ("message.content if keep is undefined or loop.revindex < keep else 'left out'", {"keep": 40}),
        ("message.content + ('Be brief.' if loop.index % 37 == 0 else '')", {}),
    ],
)
async def test_a_template_that_counts_gets_its_own_prompts(scripted, content, variables):
    _, wrong = await converse(await scripted(showing(content)), ["two"] * 26, chat_template_kwargs=variables)
    assert wrong == []


async def test_a_template_that_hides_its_count_is_caught_when_the_conversation_has_doubled(scripted, caplog):
    engine = await scripted(showing("message.content if loop.revindex < '40' | int else 'left out'"))
    _, wrong = await converse(engine, ["two"] * 36)
    assert max(wrong) < 32 and caplog.text.count("depends on turns long before it") == 1


async def test_reasoning_that_is_dropped_long_after_it_was_sampled_starts_a_row(scripted, caplog):
    replies = [*[CALL] * 4, f"<think>\nso\n</think>\n\n{CALL}", *[CALL] * 17, "two", "three"]
    engine = await scripted(templates.DROPS_REASONING)
    episode, _ = await converse(engine, replies)
    assert [len(row.turn_ends) for row in episode.rows] == [23, 1]
    assert "<think>" not in engine.prompts()[-1] and not caplog.text


async def test_an_edit_in_place_of_a_message_outside_the_excerpt_starts_a_row(scripted, caplog):
    def edit(turn, messages):
        if turn == 22:
            messages[20]["content"] = "edited"

    episode, wrong = await converse(await scripted(), ["two"] * 25, edit)
    assert wrong == [] and [len(row.turn_ends) for row in episode.rows] == [22, 3] and not caplog.text


async def test_an_edit_of_the_sessions_own_messages_counts_only_if_they_are_passed(scripted):
    engine = await scripted()

    async def agent(session, task):
        messages = [user("one")]
        for _ in range(3):
            engine.say("two")
        messages += [await session.chat(messages), user("ten")]
        edited = session.messages
        edited[0]["content"] = "edited"
        await session.chat(messages)
        await session.chat([*edited, user("ten")])

    await engine.play(agent)
    assert ["edited" in prompt for prompt in engine.prompts()] == [False, False, True]


def test_a_message_is_read_again_only_if_it_or_one_before_it_has_changed():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look_up", "arguments": {"q": ["a"]}}}]}
    reader, messages = MessageReader(), [user("one"), call, user("two")]
    first = reader.read(messages)
    reader.read([user("another conversation")])
    assert all(old is new for old, new in zip(first, reader.read([*messages, user("three")]), strict=False))
    call["tool_calls"][0]["function"]["arguments"]["q"].append("b")
    changed = reader.read(messages)
    assert changed == read_messages(messages) != first
    assert [old is new for old, new in zip(first, changed, strict=True)] == [True, False, False]


def test_messages_that_are_not_plain_json_are_always_read_again():
    reader, parts = MessageReader(), np.array(["one", "two"])
    reader.read([user(["one", "two"])])
    assert reader.read([user(parts)]) == [user("onetwo")]
    parts[0] = "ten"
    assert reader.read([user(parts)]) == [user("tentwo")]


def strip_reasoning(turn, messages):
    for message in messages:
        message.pop("reasoning_content", None)


@pytest.mark.parametrize(
    ("template", "before_turn", "cause"),
    [
        (templates.DROPS_REASONING, None, "drops the reasoning of earlier turns. Pass a chat_template"),
        (templates.DROPS_REASONING + "{# preserve_thinking #}", None, "Set preserve_thinking = true"),
        (showing("message.content + ('!' if loop.last else '')"), None, "writes earlier turns differently"),
        (templates.DROPS_REASONING, strip_reasoning, "without their reasoning_content"),
    ],
)
async def test_what_splits_an_episode_into_many_rows_is_named_once(scripted, caplog, template, before_turn, cause):
    engine, before_turn = await scripted(template), before_turn or (lambda *_: None)
    await converse(engine, ["<think>so</think>two"] * 2, before_turn)
    assert not caplog.text
    engine.sampled.clear()
    episode, _ = await converse(engine, ["<think>so</think>two"] * 6, before_turn)
    assert len(episode.rows) == 6 and len(caplog.records) == 1 and cause in caplog.text


async def test_an_agent_that_changes_its_tools_is_named_and_not_the_template(scripted, caplog):
    engine = await scripted()

    async def agent(session, task):
        messages = [user("one")]
        for turn in range(6):
            engine.say("two")
            messages += [await session.chat(messages, [LOOK_UP | {"number": turn}]), user("ten")]

    await engine.play(agent)
    assert len(caplog.records) == 1 and "the agent changes its tools" in caplog.text


async def test_a_template_that_numbers_results_gets_its_own_prompts_when_calls_start_late(scripted, caplog):
    number = "messages[: loop.index] | selectattr('role', 'equalto', 'tool') | list | length | string"
    engine = await scripted(templates.CHATML.replace("'</tool_response>'", f"({number}) + '</tool_response>'"))
    episode, wrong = await converse(engine, [*["two"] * 16, *[f"\n{CALL}"] * 12])
    assert (wrong, len(episode.rows), caplog.text) == ([], 1, "")


async def test_a_template_that_writes_nothing_after_a_reply_starts_a_row(scripted):
    engine = await scripted("{% for message in messages %}{{ message.content }}{% endfor %}")

    async def agent(session, task):
        for _ in range(2):
            engine.say("two")
        await session.chat([user("one"), await session.chat([user("one")])])

    episode = await engine.play(agent)
    assert episode.error is None and engine.prompts() == ["one", "onetwo"]


async def test_an_edit_of_a_reply_in_the_sessions_own_messages_reaches_the_prompt(scripted):
    engine = await scripted()

    async def agent(session, task):
        for _ in range(2):
            engine.say("two")
        await session.chat([user("one")])
        edited = session.messages
        edited[-1]["content"] += " edited"
        await session.chat([*edited, user("ten")])

    episode = await engine.play(agent)
    assert "two edited" in engine.prompts()[-1] and len(episode.rows) == 2
