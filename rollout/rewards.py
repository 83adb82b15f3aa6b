"""Built-in rewards."""

import re
from fractions import Fraction

from rollout.errors import InputError, suggest
from rollout.records import Completion, Task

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


def math(task: Task, completion: Completion) -> float:
    """1 if the reply's last number equals the task's `answer`, or what follows `####` in it. Otherwise 0."""
    return float(last_number(completion.text) == expected_number(task))


def last_number(text: str) -> Fraction | None:
    plain = _LATEX_FRACTION.sub(r"\1/\2", _LATEX_DECORATION.sub("", text.replace("{,}", ",")))
    matches = list(_NUMBER.finditer(plain))
    return _value(matches[-1]) if matches else None


def expected_number(task: Task) -> Fraction:
    if "answer" not in task:
        raise InputError(
            f"the math reward needs a field named 'answer': rename one. {suggest('answer', map(str, task))}"
        )
    answer = task["answer"]
    final = str(answer).rpartition("####")[2].strip()
    if isinstance(answer, float) and "e" in final:
        return Fraction(final)
    match = _NUMBER.fullmatch(final.strip("$%. ") if not final.startswith(".") else final)
    value = _value(match) if match else None
    if value is None:
        raise InputError(f"field 'answer' is {final!r:.60}: the math reward needs a number, alone or after ####")
    return value


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_DIGITS:
        return None
    value = Fraction(match["digits"].replace(",", "")) / int(match["denominator"] or 1)
    return -value if match["minus"] else value
