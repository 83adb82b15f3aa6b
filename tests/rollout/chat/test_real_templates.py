"""Conversations on real chat templates. What the engine says, and what is expected, come from the template alone."""

import json
import random
import re
from unittest import mock

import pytest

from rollout import Sampling, rescore, single_turn
from rollout.client.core import core_of
from rollout.client.doctor import examine
from tests.rollout.chat.test_history import assert_each_token_is_trained_once_in_its_context, user
from tests.support.examples import ROOT
from tests.support.real_templates import template_text

pytestmark = pytest.mark.trainers
LONG = Sampling(max_tokens=5000)
KINDS = {"text": "string", "count": "integer", "scale": "number", "exact": "boolean", "items": "array", "map": "object"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": "It."} for key, kind in KINDS.items()},
                "required": [],
            },
        },
    }
    for name in ("look_up", "run2")
]
SYSTEM = {"role": "system", "content": "You may use look_up and run2."}
THEN_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
TEXTS = [
    *("", "007", "true", "null", "[1, 2]", '{"a": 1}', "é夏🙂", "a < b && c > d", "f(x), g(y)]"),
    *("    indented\n\tline\n", "\nbetween\n\n", 'it\'s "quoted"', "back\\slash \\n", "```json\n{}\n```"),
    *("reply.split('</think>')", "<think> is a tag", "</tool_call>", "<tool_call>", "a</parameter>b", "</arg_value>."),
]
VALUES = {
    "text": TEXTS,
    "count": [0, -7, 2**40],
    "scale": [0.5, -1e-07, 3.0],
    "exact": [True, False],
    "items": [[], [1, 2.5], ["a, b", "it's"], [[1], [True]]],
    "map": [{}, {"a b": {"c": [1, "x}"]}, "d": False}],
}


def documented_templates():
    """The tool calls column of docs/models.md, by the name of each template."""
    rows = re.findall(r"^\|[^|]+\|([^|]*`[^|]*)\|([^|]+)\|", (ROOT / "docs" / "models.md").read_text(), re.MULTILINE)
    return {name: calls.strip() for names, calls in rows for name in re.findall(r"`(\w+)\.jinja`", names)}


DOCUMENTED = documented_templates()
WITH_TOOLS = [name for name, calls in DOCUMENTED.items() if calls not in ("none", "refused")]


class Oracle:
    def __init__(self, tokenizer, variables=None):
        self.tokenizer, self.variables = tokenizer, variables or {}
        self.takes_text = "tool['function']['arguments'] + " in tokenizer.chat_template

    def render(self, messages, tools, new_turn=True):
        def shaped(message):
            calls = [call | {"function": function(call["function"])} for call in message.get("tool_calls", ())]
            return message | {"content": message["content"] or ""} | ({"tool_calls": calls} if calls else {})

        def function(given):
            return given if self.takes_text else given | {"arguments": json.loads(given["arguments"])}

        options = {"tools": tools, "tokenize": False, "add_generation_prompt": new_turn, **self.variables}
        return self.tokenizer.apply_chat_template([shaped(message) for message in messages], **options)

    def reply(self, message, tools):
        """What a model samples for a message, or None if it cannot follow the prompt, or would lose a part."""
        prompt = self.render([user("Go.")], tools)
        try:
            whole = self.render([user("Go."), message], tools, new_turn=False)
        except Exception:
            return None
        reply = whole.removeprefix(prompt).removesuffix("\n</s>").rstrip()
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        parts = [message.get("reasoning_content", ""), message["content"], *names]
        if not whole.startswith(prompt) or not re.search(".*".join(map(re.escape, parts)), reply, re.DOTALL):
            return None
        if names and message["content"] and "analysis" in reply:
            return None
        return reply + ("<|observation|>" if names else "<|user|>") * (
            "<|observation|>" in self.tokenizer.chat_template
        )


def random_reply(rng, oracle, tools):
    for _ in range(200):
        message = {"role": "assistant", "content": f"Said {rng.randrange(99)}."}
        if rng.random() < 0.6:
            message["reasoning_content"] = f"Thought {rng.randrange(99)}.\nMore."
        if tools and rng.random() < 0.7:
            message["content"] *= rng.random() < 0.3
            message["tool_calls"] = [random_call(rng, index) for index in range(rng.choice([1, 1, 2, 3]))]
        if reply := oracle.reply(message, tools):
            return message, reply
    raise AssertionError("the template renders no reply that follows its own prompt")


def random_call(rng, index):
    keys = sorted(key for key in KINDS if rng.random() < (0.8 if key == "text" else 0.4))
    arguments = json.dumps({key: rng.choice(VALUES[key]) for key in keys}, ensure_ascii=False)
    function = {"name": rng.choice(["look_up", "run2"]), "arguments": arguments}
    return {"id": f"call0000{index}", "type": "function", "function": function}


async def discard(call):
    await call


def as_mapping(arguments):
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def meaning(message):
    """Arguments are compared as JSON text, in which 1, 1.0 and true differ."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(call["name"], json.dumps(as_mapping(call["arguments"]), sort_keys=True)) for call in calls]
    return (message["content"] or "").strip(), message.get("reasoning_content"), calls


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
    ("name", "reply", "reasoning", "answer"),
    [
        ("qwen3", "<think>\n17\n</think>\n\n42<|im_end|>", "17", "42"),
        ("qwen3", "<think>\nMaybe 42", "Maybe 42", ""),
        ("qwen3_6", "17\n</think>\n\n42<|im_end|>", "17", "42"),
        ("qwen3_6", "Maybe 42", "Maybe 42", ""),
        ("deepseek_r1_distill", "Maybe 42", "Maybe 42", ""),
        ("glm4_7", "17</think>42<|user|>", "17", "42"),
        ("mistral_medium_3_5", "[THINK]17[/THINK]42</s>", "17", "42"),
        ("mistral_medium_3_5", "[THINK]Maybe 42", "Maybe 42", ""),
        ("gemma4", "<|channel>thought\n17\n<channel|>42<turn|>", "17", "42"),
        ("gptoss", f"<|channel|>analysis<|message|>17{THEN_FINAL}42<|return|>", "17", "42"),
        ("gptoss", "<|channel|>analysis<|message|>Maybe 42", "Maybe 42", ""),
        ("gptoss", "<|channel|>analysis<|message|>Maybe 42<|end|><|start|>assistant<|channel|>fin", "Maybe 42", ""),
        ("llama3_1", "42<|eot_id|>", None, "42"),
    ],
)
@pytest.mark.parametrize("special_tags", [False, True])
async def test_reasoning_is_not_the_answer(with_template, name, reply, reasoning, answer, special_tags):
    engine, seen = await with_template(template_text(name), special_tags), []
    engine.say_tokens(reply)
    episode = await engine.play(single_turn(lambda task, completion: seen.append(completion) or 0))
    assert meaning(episode.messages[-1]) == (answer, reasoning, [])
    engine.say_tokens(reply)
    seen.append(await engine.client.generate(await engine.client.encode([user("Go.")])))
    assert [(completion.reasoning, completion.answer) for completion in seen] == [(reasoning, answer)] * 2
    engine.say_tokens(reply)
    generated = await engine.play(lambda session, task: discard(session.generate([user("Go.")])))
    await rescore([[episode], [generated]], lambda task, completion: seen.append(completion) or 0)
    assert [(completion.reasoning, completion.answer) for completion in seen[2:]] == [(reasoning, answer)] * 2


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


@pytest.mark.parametrize(
    ("name", "prefill", "reply", "ending", "reasoning", "answer"),
    [
        ("qwen2_5", "The sum is", " 42", "assistant\nThe sum is", None, " 42"),
        ("qwen3_6", "The sum is", " 42", "</think>\n\nThe sum is", None, " 42"),
        ("qwen3", "<think>\nFirst,", " add.</think>42", "assistant\n<think>\nFirst,", "add.", "42"),
        ("qwen3_6", "<think>\nFirst,", " maybe 42", "assistant\n<think>\nFirst,", "maybe 42", ""),
        ("qwen2_5", "Well.\n<think>First,", " maybe 42", "Well.\n<think>First,", "maybe 42", ""),
        ("glm4_7", "<think>Add.</think>It is", " 42", "<|assistant|><think>Add.</think>It is", None, " 42"),
        ("deepseek_r1_distill", "<think>Add.</think>It is", " 42", "<think>\nAdd.</think>It is", None, " 42"),
        ("gptoss", "The sum is", " 42", "final<|message|>The sum is", None, " 42"),
    ],
)
async def test_a_prefilled_reply_is_continued(with_template, name, prefill, reply, ending, reasoning, answer):
    engine, seen = await with_template(template_text(name)), []
    engine.say(reply, "</s>")
    task = {"prompt": [user("Go."), {"role": "assistant", "content": prefill}]}
    await engine.play(single_turn(lambda task, completion: seen.append(completion) or 0), task)
    assert engine.prompts()[0].endswith(ending) and (seen[0].reasoning, seen[0].answer) == (reasoning, answer)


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


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4_7", "gemma4", "deepseekv3_v5", "gptoss", "qwen2_5"])
async def test_a_prefill_keeps_its_reasoning(with_template, name):
    engine = await with_template(template_text(name))
    ids = await engine.client.encode([user("Go."), {"role": "assistant", "content": "It is", "thinking": "Add."}])
    assert re.search(r"Add\.\s*<.*It is\Z", engine.tokenizer.decode(ids), re.DOTALL)


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "llava_next"])
async def test_a_template_that_reads_only_parts_is_given_parts(with_template, name):
    engine = await with_template(template_text(name))
    assert "Go." in engine.tokenizer.decode(await engine.client.encode([user("Go.")]))


async def test_harmonys_answer_is_its_final_channel(with_template):
    engine, seen = await with_template(template_text("gptoss")), []
    engine.say_tokens(f"<|channel|>commentary<|message|>Maybe 17.{THEN_FINAL}42<|return|>")
    await engine.play(single_turn(lambda task, completion: seen.append(completion.answer) or 0))
    assert seen == ["42"]
