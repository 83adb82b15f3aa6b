"""Compares mathematical answers with math-verify."""

import logging
import re

from rollout.errors import InputError
from rollout.records import Completion, Task
from rollout.rewards.builtin.matching import expected_answer
from rollout.rewards.isolation import Isolated

_HAS_DELIMITERS = re.compile(r"\\boxed|\\\(|\\\[|\$.+\$", re.DOTALL)
_EXPONENT_FORM = re.compile(r"(-?\d+(?:\.\d+)?)e([-+]?\d+)")


def math(task: Task, completion: Completion) -> float:
    """1 if the reply's final answer equals the task's `answer`, or what follows `####` in it. Otherwise 0.

    It waits for a worker process, so call it from a sync reward, not from an async one.
    """
    return float(_in_worker(expected_answer(task), completion.text))


def _equals(answer: str, reply: str) -> bool:
    from math_verify import parse, verify

    # Its own timeouts are off, which it warns about: they would give a score of 0. The worker has a deadline.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    if number := _EXPONENT_FORM.fullmatch(answer):
        answer = rf"{number[1]} \times 10^{{{int(number[2])}}}"
    latex = answer if _HAS_DELIMITERS.search(answer) else f"${answer.removeprefix('$')}$"
    expected = parse(latex, parsing_timeout=None)
    if not expected:
        raise InputError(f"field 'answer' is {answer!r:.60}, which is no number, formula or LaTeX")
    return bool(verify(expected, parse(reply, parsing_timeout=None), timeout_seconds=None))


_in_worker = Isolated(_equals, timeout=10.0, workers=None, imports=("math_verify",))
