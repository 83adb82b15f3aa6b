"""Compares the last number of a reply. It is quick, and needs no worker process."""

import re
from fractions import Fraction

from rollout.errors import InputError
from rollout.records import Completion, Task
from rollout.rewards.builtin.matching import expected_answer

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212]\$?)?                      # not the minus of "7-2"
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
    (?:/(?P<denominator>0*[1-9]\d*))?
    """,
    re.VERBOSE | re.ASCII,
)
_LATEX_DECORATION = re.compile(r"\\[!$]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# A model can repeat digits until Python refuses to convert them.
_MAX_DIGITS = 1000


def last_number(task: Task, completion: Completion) -> float:
    """1 if the reply's last number equals the task's `answer`, or what follows `####` in it. Otherwise 0."""
    return float(_last_number_in(completion.text) == expected_number(task))


def _last_number_in(text: str) -> Fraction | None:
    plain = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_DECORATION.sub("", text.replace("{,}", ",")))
    matches = list(_NUMBER.finditer(plain))
    return _value(matches[-1]) if matches else None


def expected_number(task: Task) -> Fraction:
    final = expected_answer(task)
    if isinstance(task["answer"], float) and "e" in final:
        return Fraction(final)
    match = _NUMBER.fullmatch(final.strip("$%. ") if not final.startswith(".") else final)
    value = _value(match) if match else None
    if value is None:
        raise InputError(f"field 'answer' is {final!r:.60}: last_number needs a number, alone or after ####")
    return value


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_DIGITS:
        return None
    value = Fraction(match["digits"].replace(",", "")) / int(match["denominator"] or 1)
    return -value if match["minus"] else value
