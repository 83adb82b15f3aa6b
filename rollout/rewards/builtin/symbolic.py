"""The math reward: finds a reply's final answer, and compares it as a word, a choice or a value."""

import logging
import re

from rollout.errors import require
from rollout.records import Completion, Task
from rollout.rewards.builtin.final_answer import final_values, final_words, has_box, other_choices
from rollout.rewards.builtin.matching import expected_answer
from rollout.rewards.builtin.notation import (
    ALTERNATIVE,
    as_latex,
    as_words,
    split_size,
    split_unit,
    undecorated,
    with_power_applied,
)
from rollout.rewards.isolation import Isolated

# A model can repeat itself until the parser takes minutes.
MAX_ANSWER_LENGTH = 1500

_HAS_DELIMITERS = re.compile(r"(?<!\\)\\[(\[]|(?<!\\)\$.+(?<!\\)\$(?!\d)", re.DOTALL)
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")
_CHOICE = re.compile(r"\(?([a-zA-Z])\)?")
# A letter, and perhaps the text of that choice.
_CHOSEN = re.compile(r"(?i:option |choice )?(?:\(([a-zA-Z])\)|([a-zA-Z])(?:$|[.:)](?= |$))|([A-Z])(?=,| because| \())")
_OTHER_CHOICE = re.compile(r"\(([A-H])\)|(?:,|\band|\bor|\bmaybe|\bperhaps) \(?([A-H])\b|\b([A-H])[.):](?: |$)")
_IN_BASE = re.compile(r"(-?)\(?([\dA-F.]+)\)?(?: ?_ ?\{?(\d+)\}?| \(?(?:in )?base (\d+)\)?)")
_CLOCK = re.compile(r"0?(\d{1,2}:\d\d(?::\d\d)?)")


def math(task: Task, completion: Completion) -> float:
    """1 if the reply's final answer equals the task's `answer`, or what follows `####` in it. Otherwise 0.

    It waits for a worker process, so call it from a sync reward, not from an async one.
    """
    return float(_in_worker(expected_answer(task), completion.answer))


def _is_right(answer: str, reply: str) -> bool:
    # Its own timeouts are off, which it warns about: they would give a score of 0. The worker has a deadline.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    marked = final_values(answer) if has_box(answer) or _HAS_DELIMITERS.search(answer) else []
    expected = ", ".join(map(undecorated, marked or [answer]))
    require(expected, f"field 'answer' is {answer!r:.60}, which is no number, formula or LaTeX")
    if _squeezed(undecorated(reply)) == _squeezed(expected):
        return True
    given = list(dict.fromkeys(map(undecorated, final_values(reply))))
    words = as_words(expected)
    if (choice := _CHOICE.fullmatch(words)) or (_WORDS.fullmatch(words) and words != "pi"):
        stated = as_words(", ".join(given) if has_box(reply) else undecorated(final_words(reply)))
        if _is_choice(choice[1], stated) if choice else _says(words, stated):
            return True
    if not given or sum(map(len, given)) > MAX_ANSWER_LENGTH + len(expected):
        return False
    # Several values are one answer in several forms, or the members of a list.
    first, *others = given
    if _is_same(expected, first) and all(_is_same(expected, other) or _restates(first, other) for other in others):
        return True
    return len(given) > 1 and _is_same(expected, ", ".join(split_unit(as_latex(value))[0] for value in given))


def _is_choice(letter: str, stated: str) -> bool:
    found = _CHOSEN.match(stated)
    if not found:
        return False
    others = [other for groups in _OTHER_CHOICE.findall(stated[found.end() :]) for other in groups if other]
    letters = {letter, found[found.lastindex or 0], *others, *other_choices(stated, found.end())}
    # Later letters are variables, and R is not r.
    return len({chosen.upper() if chosen in "abcdefgh" else chosen for chosen in letters}) == 1


def _says(words: str, stated: str) -> bool:
    first, *rest = re.split(r"[,.;!](?: |$)| because ", stated, maxsplit=1)
    # What follows may give a reason, but no further answer.
    is_hedged = any(re.match(rf"(?:{ALTERNATIVE})\b", text, re.I) or len(text.split()) == 1 for text in rest)
    return first.casefold() == words.casefold() and not is_hedged


def _is_same(expected: str, given: str) -> bool:
    from rollout.rewards.builtin.equality import are_equal

    if _squeezed(expected) == _squeezed(given):
        return True
    words = as_words(expected), as_words(given)
    # The parser would multiply their letters.
    if _WORDS.fullmatch(words[0]) and words[0] != "pi":
        is_product = len(words[0]) <= 3 and re.search(r"\\cdot|\\times|\*|\^|\\frac", given)
        if not is_product:
            return words[0].casefold() == words[1].rpartition("=")[2].strip().casefold()
    if any(bases := [_IN_BASE.fullmatch(side) for side in words]):
        # The parser ignores a base. The question may have named it, so it can be left out.
        digits = {found[1] + found[2] if found else side for found, side in zip(bases, words, strict=True)}
        return len(digits) == 1 and len({found[3] or found[4] for found in bases if found}) == 1
    latex = as_latex(expected), as_latex(given)
    (first, first_unit), (second, second_unit) = map(split_unit, latex)
    if not first_unit:
        first, first_unit = split_unit(latex[0], beside=second_unit)
    if not second_unit:
        second, second_unit = split_unit(latex[1], beside=first_unit)
    # One may say less than the other, as km does beside km/h.
    if any(one != other for one, other in zip(first_unit, second_unit, strict=False)):
        return False
    # The parser would divide.
    if (clock := _CLOCK.fullmatch(first)) and (other := _CLOCK.fullmatch(second)):
        return clock[1] == other[1]
    if are_equal(with_power_applied(first), with_power_applied(second)):
        return True
    # The m of "2 m" may be a variable.
    return any(re.search(r" [a-zA-Z]{1,2}(?:\^\S+)?$", side) for side in latex) and are_equal(*latex)


def _restates(value: str, other: str) -> bool:
    """Whether `other` is only `value` again: rounded, as a percentage, or in another unit."""
    from rollout.rewards.builtin.equality import is_restated

    (first, first_size), (second, second_size) = (split_size(as_latex(side)) for side in (value, other))
    return is_restated(first.rpartition("=")[2], with_power_applied(second), first_size / second_size)


def _squeezed(text: str) -> str:
    """Without the spaces that carry no meaning."""
    return re.sub(r"(?<![\w,]) | (?!\w)", "", text)


_in_worker = Isolated(_is_right, timeout=10.0, workers=None, imports=("rollout.rewards.builtin.equality",))
