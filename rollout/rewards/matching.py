"""Rewards that compare text."""

import re

from rollout.errors import InputError, require, suggest
from rollout.records import Completion, Task
from rollout.rewards.values import Reward


def expected_answer(task: Task) -> str:
    """The task's `answer`, or what follows `####` in it."""
    if "answer" not in task:
        raise InputError(f"this reward needs a field named 'answer': rename one. {suggest('answer', map(str, task))}")
    final = "" if task["answer"] is None else str(task["answer"]).rpartition("####")[2].strip()
    require(final, "field 'answer' is empty")
    return final


def exact(task: Task, completion: Completion) -> float:
    """1 if the reply is the task's answer, apart from space around it. Otherwise 0."""
    return float(completion.text.strip() == expected_answer(task))


def regex(pattern: str) -> Reward:
    """A reward of 1 if `pattern` is found. If it has a group, that must also be the answer, in the last match."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}") from None

    def reward(task: Task, completion: Completion) -> float:
        matches = list(compiled.finditer(completion.text))
        if not compiled.groups:
            return float(bool(matches))
        return float(expected_answer(task) == (matches and (matches[-1][1] or "").strip()))

    return reward
