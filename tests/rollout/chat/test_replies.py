import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest

from rollout import Client, Completion, InputError, Sampling, single_turn, tool_loop
from rollout.chat.arguments import BareText, typed_arguments
from rollout.chat.call_formats import CALL_FORMATS
from tests.rollout.chat.test_history import user
from tests.rollout.chat.test_tools import add, call, play
from tests.support import templates

OWN_FORMAT = templates.CHATML.replace("<tool_call>", "[CALL]").replace("</tool_call>", "[/CALL]")
OWN_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {"open": "[CALL]", "close": "[/CALL]", "content": "json", "repeats": True},
        "content": {"close": "<|im_end|>"},
    },
}
# As SmolLM3's: it asks for calls, and leaves them and the reasoning in the content.
LEAVES_CALLS_AS_TEXT = templates.CHATML.replace("message.tool_calls or []", "[]") + "{# <think> #}"


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (" 42\n", None, " 42\n"),
        ("<think>a</think>\n42", "a", "42"),
        ("<think></think>42", "", "42"),
        ("a</think>42", "a", "42"),
        ("So <think>a</think>4<think>b</think>2", "a\n\nb", "So 42"),
        ("<think>a</think>42\n<think>or 17", "a\n\nor 17", ""),
        ("The <think> tag opens it. 42", None, "The <think> tag opens it. 42"),
        ("<think>End with `</think>`, so 17</think>42", "End with `</think>`, so 17", "42"),
        ('<think>Say "a"</think>"a"', 'Say "a"', '"a"'),
        ("<think>a</think>Write `<think>` first, and </think> last", "a", "Write `<think>` first, and </think> last"),
        ("reply.split('</think>')", None, "reply.split('</think>')"),
    ],
)
def test_a_completion_that_users_build_is_split_by_its_text(text, reasoning, answer):
    completion = Completion(np.zeros(1, np.int32), np.zeros(1, np.float32), text, "stop", ())
    assert (completion.reasoning, completion.answer, completion.text) == (reasoning, answer, text)


async def test_the_parts_survive_copies_and_follow_a_new_text(with_template):
    engine = await with_template(templates.CHATML, special_tags=True)
    engine.say_tokens("<think>17</think>42<|im_end|>")
    completion = await engine.client.generate([5, 6])
    pickled = pickle.loads(pickle.dumps(completion))
    assert completion.text == dataclasses.asdict(completion)["text"] == "1742" and len(pickle.dumps(completion)) < 2000
    assert [one.answer for one in (completion, pickled, copy.deepcopy(completion))] == ["42"] * 3
    assert '"1742"' in json.dumps(dataclasses.asdict(completion), default=np.ndarray.tolist)
    assert [dataclasses.replace(one, text="7").answer for one in (completion, pickled)] == ["7"] * 2


async def test_a_model_without_a_tokenizer_still_has_answers(fake, tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"vocab_size": 384}')
    async with Client(fake.url, model=tmp_path) as client:
        assert (await client.generate([5, 6])).answer == "text"
    assert "only by its tags" in caplog.text


async def test_think_tags_stay_in_the_content_for_a_template_that_knows_none(scripted):
    engine, seen = await scripted(), []
    engine.say("<think>a</think> two")
    episode = await engine.play(single_turn(lambda task, completion: seen.append(completion) or 0))
    assert episode.messages[-1] == {"role": "assistant", "content": "<think>a</think> two"} and seen[0].answer == "two"


async def test_a_call_inside_an_unfinished_thought_goes_back_as_an_error(scripted):
    _, results = await play(await scripted(templates.DROPS_REASONING), f"<think>So {call(a=1)}", "Sorry.")
    assert "end your reasoning" in results[0]


async def test_a_template_that_leaves_calls_as_text_keeps_one_row_and_shows_given_calls(scripted):
    engine = await scripted(LEAVES_CALLS_AS_TEXT)
    episode, results = await play(engine, f"<think>a</think>{call(a=2)}{call(a=3)}", "Five.")
    assert (results, len(episode.rows), episode.messages[1]["reasoning_content"]) == (["2", "3"], 1, "a")
    assert f"{call(a=2)}\n{call(a=3)}" in engine.tokenizer.decode(await engine.client.encode(episode.messages[:-1]))


async def test_a_template_that_ignores_tools_may_have_them_described_in_a_message(scripted):
    engine = await scripted(templates.CHATML.replace("if tools", "if false"))
    assert "describe each in the system message" in (await engine.play(tool_loop(None, [add]))).error
    engine.say(call(a=2))
    engine.say("two")
    episode = await engine.play(tool_loop(None, [add], system="Call add(a, b)."))
    assert episode.messages[3]["content"] == "2"


@pytest.mark.parametrize("source", ["argument", "file", "tokenizer"])
async def test_a_response_template_reads_a_format_of_its_own(scripted, tmp_path, source):
    (tmp_path / "response.json").write_text(json.dumps(OWN_RESPONSE), encoding="utf-8-sig")
    given = {"argument": OWN_RESPONSE, "file": tmp_path / "response.json"}.get(source)
    engine = await scripted(OWN_FORMAT, response_template=given)
    if not given:
        engine.tokenizer.response_template = OWN_RESPONSE
    episode, results = await play(
        engine, '[CALL]{"name": "add", "arguments": {"a": "4"}}[/CALL]', "[CALL]{[/CALL]", "4"
    )
    assert results[0] == "4" and "malformed" in results[1] and len(episode.rows) == 1
    assert episode.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": 4}


@pytest.mark.parametrize(("template", "given"), [(OWN_FORMAT, None), (templates.CHATML, OWN_RESPONSE)])
async def test_tools_are_refused_before_any_request_if_a_call_is_not_read_back(scripted, template, given):
    engine = await scripted(template, response_template=given)
    episode, _ = await play(engine)
    assert "TemplateError" in episode.error and "response_template" in episode.error and not engine.fake.requests


async def test_a_tokenizers_response_template_does_not_cost_an_argument_its_closing_tag(scripted, caplog):
    engine = await scripted()
    engine.tokenizer.response_template = json.loads(
        json.dumps(OWN_RESPONSE).replace("[CALL]", "<tool_call>").replace("[/CALL]", "</tool_call>")
    )
    episode, _ = await play(engine, call(a="</tool_call>"), "two")
    assert episode.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": "</tool_call>"} and not caplog.text


async def test_a_tokenizers_wrong_response_template_gives_way_with_a_warning(scripted, caplog):
    engine = await scripted()
    engine.tokenizer.response_template = OWN_RESPONSE
    assert (await play(engine, call(a=2), "two"))[1] == ["2"] and "read as Hermes" in caplog.text


@pytest.mark.parametrize("given", ["missing.json", {"content": {}}, {"fields": {"content": {"content": "yaml"}}}])
async def test_a_bad_response_template_is_refused_when_the_client_opens(scripted, given):
    with pytest.raises(InputError, match="response_template"):
        await scripted(response_template=given)


async def test_a_stop_string_may_take_the_place_of_a_calls_last_tag(scripted):
    engine = await scripted()
    engine.say(call(a=2))

    async def agent(session, task):
        return len((await session.chat([user("one")], [add], Sampling(stop=("</tool_call>",))))["tool_calls"])

    assert (await engine.play(agent)).reward == 1


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "string"}, BareText("007"), "007"),
        ({"type": "string"}, BareText("null"), "null"),
        ({"type": "string"}, 7, "7"),
        ({"type": "string", "nullable": True}, BareText("None"), None),
        ({"type": "string", "nullable": True}, "None", "None"),
        ({"type": "string"}, 1.10, 1.1),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, 2.0, 2),
        ({"type": "int"}, BareText("7"), 7),
        ({"type": "List[int]"}, BareText("[7]"), [7]),
        ({"type": "array", "items": {"$ref": "#/$defs/Zip"}}, BareText("[12345]"), ["12345"]),
        ({"type": "object", "properties": {"b": {"type": "number"}}}, {"b": "1.5", "c": "2"}, {"b": 1.5, "c": "2"}),
        ({"type": "integer"}, BareText("7.0"), 7),
        ({"type": "integer"}, BareText("7.5"), "7.5"),
        ({"type": "integer"}, BareText("true"), "true"),
        ({"type": "number"}, BareText("NaN"), "NaN"),
        ({"type": "boolean"}, BareText("False"), False),
        ({"type": "array"}, BareText("['a', None]"), ["a", None]),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, BareText("[1]"), [1]),
        ({"enum": ["1", "2"]}, BareText("1"), "1"),
        ({"$ref": "#/$defs/Zip"}, BareText("12345"), "12345"),
        ({}, BareText("12"), 12),
        ({}, "12", "12"),
    ],
)
def test_arguments_get_the_schemas_types(schema, value, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"Zip": {"type": "string"}}}
    typed = typed_arguments("f", {"a": value}, [{"function": {"name": "f", "parameters": parameters}}])
    assert json.dumps(typed) == json.dumps({"a": expected})


def test_mistrals_older_list_of_calls_is_read():
    text = '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "abcdefghi"}, {"name": "g", "arguments": {}}]'
    assert format_named("Mistral").parse(text) == ("", [("f", {"a": 1}), ("g", {})])


def format_named(name):
    return next(call_format for call_format in CALL_FORMATS if call_format.name == name)


@pytest.mark.parametrize(
    ("name", "text", "has_ended"),
    [
        ("Qwen XML", "<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>", True),
        ("GLM XML", "f<arg_key>a</arg_key><arg_value>1<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>", True),
        ("GLM XML", "f<arg_key>a</arg_key><arg_value>1</arg_value>", False),
        ("GLM XML", "look_", False),
        ("Hermes", '{"name": "f", "args": {"a": 1}}</tool_call>', True),
    ],
)
def test_a_call_that_would_lose_an_argument_is_malformed(name, text, has_ended):
    with pytest.raises(ValueError, match=r"expected|must"):
        format_named(name).parse(f"<tool_call>{text}", has_ended)


def test_an_answer_in_broken_json_is_no_llama_call():
    assert format_named("Llama").parse('{"name": "Ada", "age": }') == ('{"name": "Ada", "age": }', [])


async def test_a_malformed_call_stays_in_the_message_and_out_of_the_answer(scripted):
    engine, seen = await scripted(), []
    engine.say(text := 'So. <tool_call>{"name": "add", "arguments": {"a": 42', end=None)
    episode = await engine.play(tool_loop(lambda task, conversation: seen.append(conversation.answer) or 0, [add]))
    assert (episode.messages[-1]["content"], seen) == (text, ["So."])
