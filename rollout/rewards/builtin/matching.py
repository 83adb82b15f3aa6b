"""Rewards that compare text."""

import math
import re
from decimal import Decimal
from unicodedata import normalize

from rollout.errors import InputError, require, suggest
from rollout.records import Completion, Task
from rollout.rewards.values import Reward


def expected_answer(task: Task) -> str:
    """The task's `answer`, or what follows `####` in it."""
    if "answer" not in task:
        raise InputError(f"this reward needs a field named 'answer': rename one. {suggest('answer', map(str, task))}")
    answer = task["answer"]
    if isinstance(answer, list | dict | bytes):
        raise InputError(f"field 'answer' is {answer!r:.60}: this reward needs one answer, as text or a number")
    # pandas spells a missing value as NaN, and turns the whole numbers of such a column into floats.
    if isinstance(answer, float) and math.isnan(answer):
        answer = None
    elif isinstance(answer, float):
        answer = str(answer).removesuffix(".0")
    final = "" if answer is None else str(answer).rpartition("####")[2].strip()
    require(final, "field 'answer' is empty")
    return final


def exact(task: Task, completion: Completion) -> float:
    """1 if the reply is the task's answer, apart from space around it. Otherwise 0."""
    return float(_is_answer(completion.answer, task))


def regex(pattern: str) -> Reward:
    """A reward of 1 if `pattern` is found. If it has a group, that must also be the answer, in the last match.

    It searches the reply's answer, or the whole text if the pattern has a think tag.
    """
    try:
        re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}") from None

    def reward(task: Task, completion: Completion) -> float:
        compiled = re.compile(pattern, re.DOTALL)
        answer = completion.text if "think>" in pattern else completion.answer
        has_answer = answer.strip() or completion.reasoning is None
        matches = list(compiled.finditer(answer)) if has_answer else []
        if not compiled.groups:
            return float(bool(matches))
        return float(_is_answer((matches[-1][1] or "") if matches else "", task))

    return reward


def _is_answer(text: str, task: Task) -> bool:
    expected, text = expected_answer(task), text.strip()
    # A float has no one spelling: 12 or 12.0, 1e-05 or 0.00001.
    if isinstance(task["answer"], float):
        return text in (expected, str(task["answer"]), f"{Decimal(expected):f}")
    # Nor has an accent, which may be a character of its own.
    return normalize("NFC", text) == normalize("NFC", expected)
