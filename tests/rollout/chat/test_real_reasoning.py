"""Reasoning, answers and prefilled replies on real chat templates."""

import re

import pytest

from rollout import rescore, single_turn
from tests.rollout.chat.template_oracle import meaning
from tests.rollout.chat.test_history import user
from tests.support.real_templates import template_text

pytestmark = pytest.mark.trainers
THEN_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


async def discard(call):
    await call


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


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4_7", "gemma4", "deepseekv3_v5", "gptoss", "qwen2_5"])
async def test_a_prefill_keeps_its_reasoning(with_template, name):
    engine = await with_template(template_text(name))
    ids = await engine.client.encode([user("Go."), {"role": "assistant", "content": "It is", "thinking": "Add."}])
    assert re.search(r"Add\.\s*<.*It is\Z", engine.tokenizer.decode(ids), re.DOTALL)


async def test_harmonys_answer_is_its_final_channel(with_template):
    engine, seen = await with_template(template_text("gptoss")), []
    engine.say_tokens(f"<|channel|>commentary<|message|>Maybe 17.{THEN_FINAL}42<|return|>")
    await engine.play(single_turn(lambda task, completion: seen.append(completion.answer) or 0))
    assert seen == ["42"]
