"""Finds what a reply gives as its final answer, with every alternative that it offers beside that."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollout.rewards.builtin.notation import ALTERNATIVE, FUNCTIONS, SCALES, as_words, known_unit, with_ascii_symbols

# Values that are further apart than this many characters belong to different statements.
NEARBY = 60

_MASK = "\0"
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_EMPTY_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{\s*\}")
_BRACE = re.compile(r"\\.|[{}]")
_ANNOUNCEMENT = re.compile(
    r"(?:\banswers?\b(?: (?:to|for) [^.\n:]{1,60}?)? (?:is|are|(?:would|should|must|will) be)\b[ :]*"
    r"|\banswers?(?: ?[:=]|(?= *\n))"
    r"|^####(?= *[-$\d.,/]+ *$)|\\boxed(?= +\w))\s*",
    re.IGNORECASE | re.MULTILINE,
)
# "This answer is correct because" and "Check the answer:" speak of an answer that was given before.
_APPROVES = re.compile(
    r"(?:[a-z]+ly |indeed |also )?(?:correct|right|valid|reasonable|plausible|consistent|unique"
    r"|verified|confirmed|supported|obtained|found|derived|based|because)\b"
)
_CHECKS = re.compile(r"\b(?:check|verify|confirm)(?:ing)? (?:the|this|our|my) $", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<!\b[ap]\.m)[.?!](?=\s|$)|\n")
_DELIMITED = re.compile(
    r"""
    \$\$ (.{1,2000}?) \$\$ | (?<!\\)\\\[ (.{1,2000}?) \\\] | \\\( (.{1,2000}?) \\\)
    | (?<![\\\d])\$ (?![\d.,]+\ +[a-zA-Z]{2}) ((?:\\\$|[^$\n]){1,2000}?) (?<!\\)\$ (?!\d)    # not two prices
    """,
    re.VERBOSE | re.DOTALL,
)
_ALIGNED = re.compile(r"\\begin\{align(?:ed|\*)?\}(.*)\\end\{[a-z*]+\}", re.DOTALL)
# Mathematics without delimiters: a run of everything but words and punctuation.
_BARE = re.compile(
    rf"""(?:
    \\(?:text|mathrm|begin|end)\{{[^{{}}]*\}} | \\(?!boxed)[a-zA-Z]+ | \\[{{}}%$,!\\]
    | \d+[a-zA-Z]* | \.(?=\d) | (?<=\d)[,:](?=\d) | ,(?=[^()\[\]{{}}\n]{{0,80}}(?:\([^()]*\)[^()]{{0,40}})?[)\]}}])
    | (?<![a-zA-Z'\u2019]) (?:
        (?:pi|[a-zA-Z])(?![a-zA-Z'\u2019]|\.m\b) | (?:{FUNCTIONS})(?=\ ?[(\d{{]|\ [a-z]\b) | [a-zA-Z]+(?=[+^_*\d])
    )
    | [-+*/^_=<>()\[\]{{}}|%&$\ ] | !(?=[^\s!])
    )+""",
    re.VERBOSE,
)
_LOOSE_START = re.compile(r"(?:[\s+*/^_=|&),\]]|- |[aAIx] (?=[\d$(])|\\(?:times|approx)\b)+")
_LOOSE_END = re.compile(r"(?:[-\s+*/^_=<>|&(\[,$]| [aAI]|\\times)$")
_ASIDE = re.compile(r"(?<=[\d%]) \([^()]*(?:\) *)?$")
_NEXT_WORD = re.compile(
    r"(?P<closing>\$|\\\))? ?(?P<unit>\\?%|(?:square |sq |cubic )?(?P<word>[a-zA-Z]+(?:\.m\b)?)"
    r"(?:(?:/| per )[a-z]+)?(?:\^\{?-?\d\}?| (?:squared|cubed|[CF]|Celsius|Fahrenheit)\b)?)"
)
# All of the text between two alternatives, as in "17 apples, or maybe it is 42". Not "3 or more people pay 42".
_OFFERS_ANOTHER = re.compile(
    rf"(?: ?[a-z]+){{0,2}}\W*(?:(?:but|it|that|the answer) )*(?:{ALTERNATIVE}|could|might|may)\b"
    rf"(?:\W|\b(?:{ALTERNATIVE}|it|s|that|the|answer|is|could|might|may|also|be|even|else|so|[a-z] ?="
    r"|about|approximately|roughly|around|option|choice))*",
    re.IGNORECASE,
)
_OTHER_WORD = re.compile(rf"(?:\W*\b(?:{ALTERNATIVE}))+ ([a-z]+) *(?:[.?!)\n]|$)", re.IGNORECASE)
_SEPARATOR = re.compile(r"\\[()\[\],; ]|\\q?quad|[$ ]")
_CALCULATION = re.compile(r"\d[^=]*[-+*/x][^=]*\d *=")
_CORRECTS = re.compile(r"\b(?:no|sorry|wait|actually|mistake|wrong|rather|instead|correction)\b", re.IGNORECASE)
_CONCLUDES = re.compile(r"\b(?:then|so|thus|hence|therefore|finally|total|altogether)\b", re.IGNORECASE)
_CONDITION = re.compile(r"(?: [a-z]+)?(?:\\text\{|\\quad|[ $,()\\])*(if|when|unless|otherwise|for)\b")
_BULLET = re.compile(r" *[-*+\u2022] ")
_DENIES = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot)(?: be| equal(?: to)?)?|\bis (?:more|less|greater|smaller) than) *(?:\$|\\\()?$",
    re.IGNORECASE,
)


class _Value(NamedTuple):
    text: str
    start: int
    end: int
    is_boxed: bool = False


def final_values(reply: str) -> list[str]:
    """The reply's final answer, or several, boxes first, where it lists values or hedges between them.

    That is its last box, else what it last announces as the answer, else its last piece of mathematics.
    """
    text = _plain(reply)
    values = _values(text)
    if not values:
        return []
    chosen = _choose(text, values)
    if chosen is None or is_denied(text, values[chosen].start):
        return []
    first = last = chosen
    while first and _are_listed(text, values[first - 1], values[first]):
        first -= 1
    while last + 1 < len(values) and _are_listed(text, values[last], values[last + 1]):
        last += 1
    offered = sorted({*values[first : last + 1], *_other_cases(text, values, values[chosen])}, key=_boxes_first)
    return [*(value.text for value in offered), *_other_words(text, values[last])]


def final_words(reply: str) -> str:
    """For an answer that is a word or a choice: the sentence that the reply last announces, or else its last line."""
    text = _plain(reply).strip()
    # A word that approves may itself be the answer.
    if announcements := _announcements(text) or list(_ANNOUNCEMENT.finditer(text)):
        rest = re.sub(rf"\n\s*(?=(?:{ALTERNATIVE})\b)", " ", text[announcements[-1].end() :], flags=re.IGNORECASE)
        return rest.partition("\n")[0]
    return text.rpartition("\n")[2]


def has_box(text: str) -> bool:
    return bool(_BOX.search(text))


def offers_another(between: str) -> bool:
    """Whether the text between two values makes the second an alternative to the first, and no correction of it."""
    return len(between) <= NEARBY and bool(_OFFERS_ANOTHER.fullmatch(between))


def other_choices(text: str, end: int) -> list[str]:
    """The letters of choices that are offered as alternatives to an answer that ends at `end`."""
    after = text[end : end + NEARBY]
    return [found[0] for found in re.finditer(r"\b[A-H]\b(?! ?=)", after) if offers_another(after[: found.start()])]


def is_denied(text: str, start: int) -> bool:
    return bool(_DENIES.search(text[max(0, start - NEARBY) : start]))


def _plain(reply: str) -> str:
    """The reply, or what it has in answer tags, without Markdown's emphasis."""
    reply = re.sub(r"</answer>(\W*(?:or\W*)?)<answer>", " or ", reply)
    reply = re.sub(r"\\text\{ *(or|and) *\}", r" \1 ", reply)
    # Markdown's quotes and numbered lists.
    reply = re.sub(r"^ {0,8}(?:> |\d{1,2}[.)] (?=[a-zA-Z*]{2}.*\n))", "", reply, flags=re.MULTILINE)
    reply = re.sub(r"^ {0,8}\d{1,2}[.)] (?=[\d$\\]|-\d)", "- ", reply, flags=re.MULTILINE)
    _, tag, tagged = reply.rpartition("<answer>")
    if tag and (tagged := tagged.partition("</answer>")[0].strip()):
        reply = f"Answer: {tagged}"
    return with_ascii_symbols(re.sub(r"(?<![\w)])\*\*|\*\*(?![\d(])|`", "", reply))


def _announcements(text: str, start: int = 0) -> list[re.Match[str]]:
    return [
        found
        for found in _ANNOUNCEMENT.finditer(text, start)
        if not (_APPROVES.match(text, found.end()) or _CHECKS.search(text, found.start() - NEARBY, found.start()))
    ]


def _choose(text: str, values: list[_Value]) -> int | None:
    box = max((index for index, value in enumerate(values) if value.is_boxed), default=None)
    for announcement in reversed(_announcements(text, 0 if box is None else values[box].end)):
        start = announcement.end()
        end = found.start() if (found := _SENTENCE_END.search(text, start)) else len(text)
        inside = [index for index, value in enumerate(values) if start < value.end and value.start <= end]
        # A heading, which the steps of a solution follow.
        is_heading = "\n" in announcement[0] and inside and inside[-1] < len(values) - 1
        if is_heading and (values[inside[0]].start > start or _CALCULATION.match(text, start, end)):
            continue
        if inside and values[inside[0]].start <= start:
            # "The answer is 3 more than before" does not take a box back.
            if box is None or values[inside[0]].end >= end:
                return inside[0]
        elif box is None and inside:
            # A sentence ends with its result, unlike "about 42 in 3 days".
            words = text[start : values[inside[0]].start].split()
            return inside[-1 if len(words) > 1 or "".join(words).istitle() else 0]
    if box is not None or has_box(text):
        return box
    # What comes before an empty box is only the way to an answer that was not given.
    start = max((found.end() for found in _EMPTY_BOX.finditer(text)), default=0)
    stated = (index for index, value in enumerate(values) if value.end > start and not is_denied(text, value.start))
    return max(stated, default=None)


def _boxes_first(value: _Value) -> tuple[bool, int]:
    return not value.is_boxed, value.start


def _other_words(text: str, value: _Value) -> list[str]:
    """The alternatives to a boxed choice or word, which are no mathematics and so not among the values."""
    words = as_words(value.text)
    if re.match(r"\(?[A-H]\b", words):
        return other_choices(text, value.end)
    found = _OTHER_WORD.match(text, value.end) if words.isalpha() else None
    return [found[1]] if found else []


def _other_cases(text: str, values: list[_Value], chosen: _Value) -> Iterator[_Value]:
    """Where the answer holds under a condition, the values that hold under others: "17 if even, 42 if odd"."""
    for value in values if _is_case(text, chosen) else ():
        start, end = min(value.end, chosen.end), max(value.start, chosen.start)
        if end - start <= NEARBY and _is_case(text, value) and not _CORRECTS.search(text, start, end):
            yield value


def _is_case(text: str, value: _Value) -> bool:
    before = text[max(0, value.start - NEARBY) : value.start]
    after = _CONDITION.match(text, value.end)
    # The steps of a solution have "for" and a leading "if" too, so those count only for boxes.
    if value.is_boxed and (after or re.search(r"\bif\b[^.\n]*$", before, re.IGNORECASE)):
        return True
    return bool((after and after[1] != "for") or re.search(r"\b(?:else|otherwise)\W*$", before, re.IGNORECASE))


def _around(text: str, value: _Value) -> tuple[str, str]:
    """The rest of a value's line, with what the value equals."""
    before, after = text[: value.start].rpartition("\n")[2], text[value.end :].partition("\n")[0]
    return before + value.text.rpartition("=")[0], after.strip(" ,;.")


def _are_listed(text: str, first: _Value, second: _Value) -> bool:
    between = text[first.end : second.start]
    if len(between) > NEARBY:
        return False
    if offers_another(between):
        # Not "half as long, or 6/2 = 3".
        return not _CALCULATION.match(text, second.start, second.end)
    # Bullets that differ in nothing but their values are no steps of a solution.
    if "\n" in between and (line := _around(text, first)) == _around(text, second) and _BULLET.match(line[0]):
        return True
    separator = _SEPARATOR.sub("", between)
    if first.is_boxed and second.is_boxed:
        words = re.findall(r"[a-z]{2,}", re.sub(r"\\[a-z]+", "", between.lower()))
        is_joined = "or" in words or ("and" in words and not _CONCLUDES.search(between))
        return not words or (is_joined and not _CORRECTS.search(between))
    if first.is_boxed or second.is_boxed:
        return False
    if separator == "to":
        return not re.search(r"\b(?:from|by|[a-z]+(?:s|ed|ing)|add)(?<!\bis) $", text[: first.start][-NEARBY:], re.I)
    # Not "On day 3, 42 apples are left".
    ends_the_list = not re.match(r" (?!and\b|or\b)[a-zA-Z]", text[second.end : second.end + 6])
    return separator in ("and", ",and") or (separator in ("", ",", ";") and ends_the_list)


def _values(text: str) -> list[_Value]:
    """Every box, formula and number, in order."""
    boxes = list(_boxes(text))
    # A formula around a box is only the way to it. A box may hold delimiters of its own.
    masked = list(text)
    for box in boxes:
        masked[box.start : box.end] = _MASK * (box.end - box.start)
    marked = [*boxes, *(formula for formula in _formulas("".join(masked)) if _MASK not in formula.text)]
    values: list[_Value] = []
    position = 0
    for value in sorted(marked, key=lambda value: value.start):
        values += _bare_values(text, position, value.start)
        if value.is_boxed and values and not values[-1].is_boxed and text[values[-1].end : value.start].strip() == "=":
            value = value._replace(start=values.pop().start)
        values.append(value)
        position = value.end
    return [_with_unit(text, value) for value in (*values, *_bare_values(text, position, len(text)))]


def _boxes(text: str) -> Iterator[_Value]:
    position = 0
    while opening := _BOX.search(text, position):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        else:
            return
        content, position = text[opening.end() : brace.start()].strip(), brace.end()
        if inner := _BOX.match(content):
            content = content[inner.end() :].removesuffix("}")
        if content:
            yield _Value(content, opening.start(), position, is_boxed=True)


def _formulas(text: str) -> Iterator[_Value]:
    for found in _DELIMITED.finditer(text):
        if content := found[found.lastindex or 0].strip():
            # Of a calculation over several lines, the last has the result.
            if lines := _ALIGNED.fullmatch(content):
                content = lines[1].strip().removesuffix("\\\\").rpartition("\\\\")[2].replace("&", "")
            yield _Value(content, found.start(), found.end())


def _bare_values(text: str, start: int, end: int) -> Iterator[_Value]:
    for found in _BARE.finditer(text, start, end):
        run = found[0]
        loose = _LOOSE_START.match(run)
        first = loose.end() if loose else 0
        run = _ASIDE.sub("", run[first:])
        while loose := _LOOSE_END.search(run, max(0, len(run) - len(r"\times"))):
            run = run[: loose.start()]
        # The brackets of a remark whose words are not part of the run.
        unopened = sum(map(run.count, ")]}")) - sum(map(run.count, "([{"))
        run = run.rstrip(")]} ") if unopened > 0 else run.lstrip("([{ ") if unopened else run
        if re.search(r"\d|\\(?:pi|infty|frac|sqrt|emptyset)|\bpi\b|[a-z] ?[+^=] ?[a-z]", run):
            position = text.index(run, found.start())
            # Words cut a calculation short, as in "20% of 50 = 10", so only its result is read.
            left, equals, result = run.rpartition("=")
            is_calculation = equals and not re.search(r"(?<![a-z\\])[a-z]|[<>]$", left, re.IGNORECASE)
            is_cut = re.search(r"[a-zA-Z] ?[-+*/=]? ?$", text[max(0, position - 4) : position])
            is_announced = text.endswith(" is ", 0, position)
            yield _Value(
                result if is_calculation and is_cut and not is_announced else run, position, position + len(run)
            )


def _with_unit(text: str, value: _Value) -> _Value:
    """Takes in a unit, or a word such as "million", that follows the value."""
    found = _NEXT_WORD.match(text, value.end)
    if not found or (found["closing"] and not value.is_boxed):
        return value
    unit, word = found["unit"], found["word"]
    if not word:
        # A box holds the whole answer, and 0.5% would no longer equal it.
        is_taken = not (value.text.startswith(("0.", ".")) or "%" in value.text)
    elif is_taken := bool(known_unit(word)):
        # Outside of a box or delimiters, a letter is prose and no variable.
        if value.is_boxed or text.endswith(("$", r"\)", r"\]"), 0, value.end):
            unit = rf"\text{{ {unit}}}"
    else:
        # "\boxed{5} million" answers a question about millions.
        is_taken = word.lower() == "percent" or (word.lower() in (*SCALES, "squared", "cubed") and not value.is_boxed)
        unit = word
    return value._replace(text=f"{value.text} {unit}", end=found.end()) if is_taken else value
