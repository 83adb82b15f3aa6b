"""Compares the last number of a reply. It is quick, and needs no worker process."""

import re
from fractions import Fraction

from rollout.errors import InputError
from rollout.records import Completion, Task
from rollout.rewards.builtin.final_answer import is_denied, offers_another
from rollout.rewards.builtin.matching import expected_answer
from rollout.rewards.builtin.notation import MAX_EXPONENT, UNITS, with_ascii_symbols

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])-\$?)?                              # not the minus of "7-2"
    (?:(?P<whole>\d{1,9})\ (?=\d+/\d))?
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)
    (?:/(?P<denominator>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?))?
    (?:
        (?:[eE]|\ *(?:\\times|\\cdot|[x*])\ *10\^[{(]?)(?P<exponent>[-+]?\d+)
        | \^[{(]?(?P<power>-?\d+)(?![\d./])
    )?
    """,
    re.VERBOSE | re.ASCII,
)
_LATEX_DECORATION = re.compile(r"\\[!$]|(?<=\d)\\,(?=\d{3})")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?[\d.,]+)\}|(\d))(?:\{([\d.,]+)\}|(\d))")
_UNIT_POWER = re.compile(rf"(?<![a-zA-Z])(?:{'|'.join(filter(str.islower, UNITS))}|units?)\}}?\^\{{?-?\d\}}?")
# A number there is only a part of the value, as in 2\sqrt{3}, x^2, 52_8 and 4\pi.
_PART_BEFORE = re.compile(r"(?:[\^_]|sqrt ?|\\pi ?/|\}/|\}(?=\{))[{(]?$")
_PART_AFTER = re.compile(r" ?(?:\\pi|\\sqrt|pi\b|sqrt)|\^(?!\{?\\circ|\{?\\text)|_\{?\d|\}\{")
# A model can repeat digits until Python refuses to convert them.
_MAX_DIGITS = 1000


def last_number(task: Task, completion: Completion) -> float:
    """1 if the reply's last number equals the task's `answer`, or what follows `####` in it. Otherwise 0."""
    return float(_last_number_in(completion.answer) == expected_number(task))


def _last_number_in(reply: str) -> Fraction | None:
    text = _plain(reply)
    matches = list(_NUMBER.finditer(text))
    if not matches:
        return None
    last = matches.pop()
    is_part = _PART_BEFORE.search(text[max(0, last.start() - 8) : last.start()]) or _PART_AFTER.match(text, last.end())
    if is_part or is_denied(text, last.start()):
        return None
    is_hedge = matches and offers_another(text[matches[-1].end() : last.start()])
    if is_hedge and _value(matches[-1]) != _value(last):
        return None
    return _value(last)


def expected_number(task: Task) -> Fraction:
    final = expected_answer(task)
    plain = _plain(final)
    match = _NUMBER.fullmatch(plain.strip("$%.} ") if not final.startswith(".") else final)
    value = _value(match) if match else None
    if value is None:
        raise InputError(f"field 'answer' is {final!r:.60}: last_number needs a number, alone or after ####")
    return value


def _plain(text: str) -> str:
    text = _UNIT_POWER.sub("", _LATEX_DECORATION.sub("", with_ascii_symbols(text).replace("{,}", ",")))
    # The space keeps the whole part of a mixed number apart from its fraction.
    return _LATEX_FRACTION.sub(r"\1\2/\3\4", re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text))


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _MAX_DIGITS or abs(int(match["exponent"] or match["power"] or 0)) > MAX_EXPONENT:
        return None
    value, denominator = (Fraction((match[name] or "1").replace(",", "")) for name in ("digits", "denominator"))
    power = int(match["power"] or 1)
    if not denominator or (not value and power < 0):
        return None
    # The power of 1/2^3 is the denominator's.
    value = value / denominator**power if match["denominator"] else value**power
    value = (int(match["whole"] or 0) + value) * Fraction(10) ** int(match["exponent"] or 0)
    return -value if match["minus"] else value
