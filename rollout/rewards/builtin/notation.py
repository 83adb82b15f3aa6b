"""Rewrites the many spellings of one answer as LaTeX that math-verify reads, and takes its unit off."""

import math
import re
from decimal import Decimal

_UNIT_SPELLINGS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("inch inches", "ft foot feet", "yd yard", "mi mile", "mph", "kph kmph"),
    *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "ton tonne"),
    *("ml milliliter millilitre", "l L liter litre", "gal gallon"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "am", "pm"),
    *("dollar usd", "cent", "euro", "deg degree", "rad radian", "J joule", "kj", "N newton", "W watt", "V volt"),
    *("C celsius", "F fahrenheit", "K kelvin", "hz hertz", "khz", "mhz", "pa pascal", "kpa", "kw", "mev", "mb", "gb"),
)
# Each spelling, with the one that stands for its unit. Only a single letter has a case.
UNITS = {
    form: spellings.split()[0]
    for spellings in _UNIT_SPELLINGS
    for word in spellings.split()
    for form in ((word, f"{word}s") if len(word) > 1 else (word,))
}
# Only to tell a restated answer from a second guess.
_SIZES = {
    "mm": 1e-3, "cm": 0.01, "km": 1e3, "inch": 0.0254, "ft": 0.3048, "yd": 0.9144, "mi": 1609.344,
    "mg": 1e-6, "g": 1e-3, "lb": 0.45359237, "oz": 0.45359237 / 16, "ml": 1e-6, "l": 1e-3, "gal": 3.785411784e-3,
    "ms": 1e-3, "min": 60, "h": 3600, "day": 86400, "week": 604800, "month": 2628000, "yr": 31536000,
    "cent": 0.01, "deg": math.pi / 180, "kj": 1e3, "kw": 1e3, "kpa": 1e3, "khz": 1e3, "mhz": 1e6,
}  # fmt: skip
# Each known unit after a value, with its power.
Unit = tuple[tuple[str, int], ...]
SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
FUNCTIONS = "sqrt|pi|sin|cos|tan|cot|log|ln|exp"
# Words that offer another answer.
ALTERNATIVE = r"or|maybe|perhaps|possibly|alternatively|otherwise"
# Words that change or doubt the value before them, and so are no unit.
_NO_UNIT = re.compile(
    rf"\b(?:{ALTERNATIVE}|{FUNCTIONS}|not|plus|minus|over|root|factorial|half|halves|thirds?|dozen)\b"
    r"|^(?:squared|cubed)$",
    re.IGNORECASE,
)
# Writing out a larger power would take more digits than Python converts.
MAX_EXPONENT = 1000

_SYMBOLS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013", "-"),
        **dict.fromkeys("\u00d7\u00b7\u22c5", r" \times "),
        **dict.fromkeys("\u00a0\u2009\u202f~", " "),
        **dict.fromkeys("€£¥₹", ""),
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "°": r"^\circ ",
        "\u222a": r" \cup ",
        "≤": r" \le ",
        "≥": r" \ge ",
        "≠": r" \ne ",
        "≈": r" \approx ",
        "∈": r" \in ",
        "√": r"\sqrt ",
        "½": r"\frac{1}{2}",
        "⅓": r"\frac{1}{3}",
        "⅔": r"\frac{2}{3}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
    }
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|textnormal|mathrm|mathbf|mathit|mbox|boldsymbol)\s*\{([^{}]*)\}")
_DECORATION = (
    (r"\\!|\\\$|\$|\\(?:left|right)(?![a-zA-Z])\.?|\\displaystyle|(?<!\\)\\[()\[\]]", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|\s+", " "),
    (r"\{,\}", ","),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(?:text|math)(?:bf|it)\s*\{([^{}]*)\}|\\(?:text|mathrm)\s*\{([^{}a-zA-Z]*)\}", r"\1\2"),
    (r" {2,}", " "),
)
_REWRITES = (
    (r"\\approx", "="),
    (r"\\varnothing", r"\\emptyset"),
    (r"^\\text\{ ?(-?\d[^{}]*)\}$", r"\1"),
    # A label, or the letter of a choice, before the value.
    (r"^(?:=|\\text\{[a-zA-Z ]+: ?\}|(?:\\text\{)?\([A-H]\) ?\}?(?= ?[-\d\\])) ?", ""),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
    (r"(?<=\d)( ?)x\1(?=\.?\d)", r" \\times "),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1 "),
    (r"\\sqrt *\(([^()]*)\)|\\sqrt +(\d+)", r"\\sqrt{\1\2}"),
    (r"\^ ?(-?\d+(?:\.\d+)?)", r"^{\1}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<![\d.,])(\d{1,3})((?: \d{3})+)(?![\d/])", lambda found: found[0].replace(" ", "")),
    (r"(?<![\d.^/])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(\d+)\.(\d*)\\(?:overline|bar)\{(\d+)\}", lambda found: _repeating_decimal(*found.groups())),
    (r"(?<=\d)(?:st|nd|rd|th)$|\^\{?\\text\{(?:st|nd|rd|th)\}\}?$", ""),
    (r" ?(?:\\text\{ ?per ?cent\}|\bper ?cent\b|\\?%)", r"\\%"),
    (r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,4})(?![\d.])", lambda found: _scaled(found[1], int(found[2]))),
)
_SCIENTIFIC = re.compile(r"((?:[a-zA-Z] ?= ?)?-?)(\d+(?:\.\d+)?) *(?:\\times|\\cdot|\*) *10\^\{([-+]?\d{1,4})\}")
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
_SCALE = re.compile(rf"(?<![\d.])(\d+(?:\.\d+)?) ?(?:\\text\{{ ?)?({'|'.join(SCALES)})\b ?([a-z ]*)\}}?$")
_POWER = r"(?:\^\{?-?\d\}?)?"
_TEXT_UNIT = re.compile(
    rf"(?: ?(?:/|\\cdot)? ?\\(?:text|textrm|mathrm|mbox) ?\{{(?:[^{{}}\d^]|\^\{{-?\d\}})*\}}{_POWER})+$"
)
_WORD_UNIT = re.compile(rf"(?:(?<=[\d}}%])|(?<=\\pi))( *)([a-zA-Z]+(?:\.m)?){_POWER}(?:[ /][a-zA-Z]+{_POWER})*$")
_DEGREES = re.compile(
    r" ?(?:\^ ?\{? ?\\circ ?\}?|\\degree) ?(?:(?:\\(?:text|mathrm)\{ ?)?([CF]|Celsius|Fahrenheit)\}?)?$"
)
_NOUN = re.compile(r"[a-zA-Z][a-z]{3,}|[A-Z]{2,}s")
# Symbols of units that are as common as variables: mg is a weight, and ml^2 a moment of inertia.
_LIKE_VARIABLES = re.compile(r"(?:[a-z]|mg|ml(?=\^))\b(?!\.m)", re.IGNORECASE)
# They are a unit after a plain number and a space, in the forms that units take: 5 m/s^2, but not 6 s^2 or 2 m g.
_PLAIN_NUMBER = re.compile(r"(?:^|[=,]) ?-?[\d./]+(?: *(?:\\times|\\cdot|\*) *10\^\{[-+]?\d+\})? +$")
_LETTER = "[ghlmsACFJKLNVW]"
_SYMBOL_UNIT = re.compile(
    rf"(?:mg|m{_POWER}|{_LETTER})(?:/(?:{_LETTER}|[a-zA-Z]{{2,}}){_POWER}|(?: [a-z]+)?\^\{{-\d\}}| of| [a-z]{{3,}})*"
)
_FACTOR = re.compile(r"(?:(square|sq|cubic) )?([a-zA-Z]+)(?: ?\^(-?\d)| (squared|cubed))?")
_POWER_WORDS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cubed": 3}


def with_ascii_symbols(text: str) -> str:
    """Replaces Unicode's mathematical signs with LaTeX's."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[₀-₉]+", lambda found: f"_{{{found[0].translate(_SUBSCRIPTS)}}}", text)
    return text.translate(_SYMBOLS)


def undecorated(answer: str) -> str:
    """An answer without delimiters, currency signs, spacing commands and its full stop."""
    answer = with_ascii_symbols(answer)
    for pattern, replacement in _DECORATION:
        answer = re.sub(pattern, replacement, answer)
    return answer.strip().removesuffix(".").strip()


def as_words(answer: str) -> str:
    """An answer as it reads, without the commands that set text."""
    return " ".join(_TEXT.sub(r"\1", answer).split()).strip("*\"'. ")


def as_latex(answer: str) -> str:
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    # In brackets, or beside other commas, a comma separates values.
    joined = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), answer)
    if "," not in joined and not re.search(r"^[(\[]|\\\{|(?:=|\\in) ?[(\[]", answer):
        answer = joined
    answer = _SCALE.sub(lambda found: f"{_scaled(found[1], SCALES[found[2]])} {found[3]}", answer)
    return answer.strip()


def with_power_applied(latex: str) -> str:
    """Writes a number in scientific notation as a decimal, which keeps its count of significant digits."""
    found = _SCIENTIFIC.fullmatch(latex)
    return found[1] + _scaled(found[2], int(found[3])) if found else latex


def split_unit(latex: str, beside: Unit = ()) -> tuple[str, Unit]:
    """The value, and the known units after it. Other words after a value, such as "apples", are dropped.

    Letters that could be variables stay in the value, unless they spell `beside`, the unit of the other answer.
    """
    if (found := _DEGREES.search(latex)) and found.start():
        return latex[: found.start()], _unit(f"deg {found[1] or ''}")
    found = _TEXT_UNIT.search(latex)
    if found and re.search(r"\d|\\pi", latex[: found.start()]):
        value = latex[: found.start()]
    elif (found := _WORD_UNIT.search(latex)) and _is_unit(found, beside):
        # The terms of a calculation have it too, as in 40 m + 2 m = 42 m.
        value = re.sub(rf"(?<=\d) {re.escape(found[2])}\b{_POWER}(?=.*=)", "", latex[: found.start()])
    else:
        return latex, ()
    words = as_words(found[0]).lower().replace(".", "")
    if _NO_UNIT.search(words) or words in ("i", "e"):
        return latex, ()
    return value.strip(), _unit(found[0])


def known_unit(word: str) -> str | None:
    return UNITS.get(word if len(word) == 1 else word.lower().replace(".", ""))


def split_size(latex: str) -> tuple[str, float]:
    """The value, and the size of its unit or its percent sign."""
    value, unit = split_unit(latex)
    if value.endswith(r"\%"):
        return value.removesuffix(r"\%"), 0.01
    return value, math.prod(_SIZES.get(name, 1) ** power for name, power in unit)


def _is_unit(found: re.Match[str], beside: Unit) -> bool:
    """Whether letters after a number are a unit or a noun, and not variables as in 2ab, 2m and 4 R^2."""
    space, first, letters = found[1], found[2], found[0].strip()
    if _LIKE_VARIABLES.match(letters):
        is_plain = _PLAIN_NUMBER.search(found.string, 0, found.end(1)) and _SYMBOL_UNIT.fullmatch(letters)
        return bool(is_plain) or (_unit(letters) == beside and len(beside) == len(_FACTOR.findall(letters)))
    return bool(known_unit(first) or (space and (first == "sq" or _NOUN.fullmatch(first))))


def _unit(latex: str) -> Unit:
    words = re.sub(r"[{}.]", "", re.sub(r"\\[a-z]+", " ", latex))
    words = re.sub(r"\b([mk])m?ph\b", lambda found: "mi/h" if found[1] == "m" else "km/h", words, flags=re.I)
    unit = []
    for sign, part in zip((1, -1), re.split(r"/|\b(?:per|an?|each) ", words, maxsplit=1), strict=False):
        for before, word, power, after in _FACTOR.findall(" ".join(part.split())):
            if name := known_unit(word) or (word if len(word) == 1 else None):
                unit.append((name, sign * int(power or _POWER_WORDS.get(before or after, 1))))
    return tuple(unit)


def _scaled(digits: str, exponent: int) -> str:
    if abs(exponent) > MAX_EXPONENT:
        return rf"({digits} \times 10^{{{exponent}}})"
    return f"{Decimal(f'{digits}e{exponent}'):f}"


def _repeating_decimal(whole: str, fixed: str, repeated: str) -> str:
    numerator = int(whole + fixed + repeated) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"
