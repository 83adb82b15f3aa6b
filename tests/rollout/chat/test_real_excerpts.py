"""Excerpts of long conversations on real chat templates."""

import random
from unittest import mock

import pytest

from rollout.client.core import core_of
from tests.rollout.chat.template_oracle import DOCUMENTED, LONG, SYSTEM, TOOLS, WITH_TOOLS, Oracle, random_reply
from tests.rollout.chat.test_history import user
from tests.support.real_templates import template_text

pytestmark = pytest.mark.trainers


async def converse_at_length(engine, rng, tools, kinds):
    """Builds each prompt from an excerpt and from the whole, and returns how many were from an excerpt.

    `kinds` says for each turn whether it should have calls, and whether reasoning.
    """
    codec, oracle, from_excerpts = core_of(engine.client).codec, Oracle(engine.tokenizer), []
    build = codec.prompt

    def build_both(*arguments):
        prompt = build(*arguments)
        with mock.patch.object(codec.template, "takes_excerpts", lambda _: False):
            whole = build(*arguments)
        assert (prompt.token_ids.tolist(), prompt.parent) == (whole.token_ids.tolist(), whole.parent)
        assert prompt.rendering.whole == whole.rendering.whole
        from_excerpts.append(prompt.text != whole.text)
        return prompt

    async def agent(session, task):
        messages = [SYSTEM, user("Go.")] if tools else [user("Go.")]
        for turn, (has_calls, has_thought) in enumerate(kinds):
            rng.shuffle(replies)
            fits = [
                (("tool_calls" in one) == has_calls, ("reasoning_content" in one) == has_thought) for one, _ in replies
            ]
            engine.say_tokens(replies[fits.index(max(fits))][1])
            message = await session.chat(messages, tools)
            calls = message.get("tool_calls", ())
            results = [{"role": "tool", "tool_call_id": call["id"], "content": f"got {turn}"} for call in calls]
            messages += [message, *(results or [user(f"Next {turn}.")])]

    replies = [random_reply(rng, oracle, tools) for _ in range(20)]
    with mock.patch.object(codec, "prompt", build_both):
        episode = await engine.play(agent, sampling=LONG)
    assert episode.error is None, episode.error
    return sum(from_excerpts)


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if "r1" not in name])
async def test_an_excerpt_gives_the_ids_that_the_whole_conversation_does(with_template, caplog, name):
    engine = await with_template(template_text(name))
    tools = TOOLS if name in WITH_TOOLS else None
    # Long stretches of one kind of reply, since most templates rewrite history where the kind changes.
    kinds = [*[(True, True)] * 10, *[(True, False)] * 4, *[(False, False)] * 9, (False, True), (True, True)]
    from_excerpts = await converse_at_length(engine, random.Random(1), tools, kinds)
    # These two have numbers for their levels of effort.
    assert bool(from_excerpts) == (name not in ("deepseekv4_1_flash", "muse_spark"))
    assert "turns long before" not in caplog.text
