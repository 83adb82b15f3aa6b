import asyncio
import json

import pytest

from rollout import RolloutError, Sampling, tool_loop
from rollout.episodes.tools import run_tool
from tests.support import templates


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if a == 13:
        raise ValueError("unlucky")
    if a == 15:
        raise SystemExit(2)
    if a == 14:
        raise RolloutError("the sandbox is down")
    return a + b


async def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "done"


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def play(engine, *replies, end="<|im_end|>", sampling=None, **limits):
    seen = []
    for text in replies:
        engine.say(text, end)
    agent = tool_loop(lambda task, conversation: seen.append(conversation) or 1, [add, wait], **limits)
    episode = await engine.play(agent, sampling=sampling or Sampling(max_tokens=500))
    return episode, seen and [message["content"] for message in seen[0].messages if message["role"] != "assistant"][1:]


ONE_AT_A_TIME = "Error: the tool call is malformed: make one call at a time, with nothing after it"
LLAMA_CALL = '{"name": "add", "parameters": {"a": 2, "b": 3}}'


@pytest.mark.parametrize(
    ("template", "end", "calls", "expected"),
    [
        (templates.CHATML, "<|im_end|>", f"Let me see.\n{call(a=2, b='3')}\n{call('wait', seconds=0)}", ["5", "done"]),
        (templates.LLAMA, "<|eot|>", LLAMA_CALL, ["5"]),
        (templates.LLAMA, "<|eot|>", f"{LLAMA_CALL}; {LLAMA_CALL}", [ONE_AT_A_TIME]),
    ],
    ids=["hermes", "llama", "two llama calls"],
)
async def test_the_loop_runs_sync_and_async_tools_and_masks_their_results(scripted, template, end, calls, expected):
    engine = await scripted(template)
    episode, results = await play(engine, calls, "It is 5.", end=end)
    (row,) = episode.rows
    assert (results, episode.stop_reason, episode.reward) == (expected, "answered", 1)
    assert engine.tokenizer.decode(row.token_ids[row.loss_mask]) == f"{calls}{end}It is 5.{end}"
    assert "Adds two numbers." in engine.text_of(row)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('<tool_call>{"name": "add", "arguments": {"a": </tool_call>', "malformed: Expecting value"),
        ('<tool_call>["add"]</tool_call>', "must be a JSON object"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "arguments must be"),
        ('<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>', "malformed"),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>', "malformed"),
        ('<tool_call>{"name": "add"} and</tool_call>', "expected </tool_call>"),
        (call("ad", a=1), "Did you mean 'add'"),
        (call(a="one"), "argument 'a': Expected `int`"),
        (call(b=1), "missing a required argument"),
        (call(a=1, c=1), "unexpected keyword"),
        (call(a=15), "SystemExit: 2"),
        (call(a=13), "ValueError: unlucky"),
    ],
)
async def test_a_bad_call_goes_back_to_the_model_as_an_error(scripted, text, error):
    episode, (result,) = await play(await scripted(), text, "Sorry.")
    assert result.startswith("Error") and error in result
    assert (episode.status, len(episode.rows)) == ("ok", 1)


@pytest.mark.parametrize(
    ("template", "text"),
    [(templates.LLAMA, '{"name": "Ada", "age": 36}'), (templates.CHATML, f"<think>{call(a=1)}</think>No need.")],
    ids=["json answer", "a call in reasoning"],
)
async def test_what_only_looks_like_a_call_is_an_answer(scripted, template, text):
    episode, results = await play(await scripted(template), text)
    assert (episode.stop_reason, results) == ("answered", [])


async def test_a_tools_own_outage_fails_the_episode(scripted):
    episode, _ = await play(await scripted(), call(a=14))
    assert episode.reward is None and "the sandbox is down" in episode.error


@pytest.mark.parametrize(
    ("reason", "options", "context"),
    [
        ("max_turns", {"max_turns": 2}, 10**5),
        ("max_tokens", {"max_tokens": 100}, 10**5),
        ("length", {"sampling": Sampling(max_tokens=10)}, 10**5),
        ("max_seconds", {"max_seconds": 1.5}, 10**5),
        ("context", {}, 800),
    ],
)
async def test_each_limit_is_a_named_stop_reason_and_the_episode_is_still_scored(scripted, reason, options, context):
    engine = await scripted(context=context)
    episode, _ = await play(engine, *[call("wait", seconds=1000 * (reason == "max_seconds"))] * 10, **options)
    assert (episode.stop_reason, episode.reward) == (reason, 1)
    if reason == "max_turns":
        assert len(episode.rows[0].turn_ends) == 2
    if reason == "max_tokens":
        assert episode.rows[0].sampled_tokens == 100


async def test_a_template_that_ignores_tools_is_an_error(scripted):
    episode, _ = await play(await scripted(template=None))
    assert "ignores tools" in episode.error and "chat_template" in episode.error


async def test_an_argument_of_a_type_that_cannot_be_checked_is_passed_on():
    def total(numbers: list[int] | list[float]) -> float:
        return sum(numbers)

    assert await run_tool([total], {"function": {"name": "total", "arguments": '{"numbers": [1, 2]}'}}) == "3"
