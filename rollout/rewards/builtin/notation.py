"""Rewrites the many spellings of one answer as LaTeX that math-verify reads, and takes its unit off."""

import re
from decimal import Decimal

_UNIT_SPELLINGS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("inch inches", "ft foot feet", "yd yard", "mi mile", "mph", "kph kmph"),
    *("mg milligram", "g gram", "kg kilogram", "lb pound", "oz ounce", "ton tonne"),
    *("ml milliliter millilitre", "l liter litre", "gal gallon"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "am", "pm"),
    *("dollar usd", "cent", "euro", "deg degree", "rad radian", "j joule", "kj", "n newton", "w watt", "v volt"),
)
# Each spelling, with the one that stands for its unit.
UNITS = {
    form: spellings.split()[0]
    for spellings in _UNIT_SPELLINGS
    for word in spellings.split()
    for form in ((word, f"{word}s") if len(word) > 1 else (word,))
}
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
    (r"(?<=\d) x (?=\d)", r" \\times "),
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
_DEGREES = re.compile(r" ?(?:\^ ?\{? ?\\circ ?\}?|\\degree) ?(?:[CF]|\\(?:text|mathrm)\{ ?[CF]\})?$")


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


def split_unit(latex: str) -> tuple[str, tuple[str, ...]]:
    """The value, and the known units after it. Other words after a value, such as "apples", are dropped."""
    if (found := _DEGREES.search(latex)) and found.start():
        return latex[: found.start()], ("deg",)
    found = _TEXT_UNIT.search(latex)
    if not (found and re.search(r"\d|\\pi", latex[: found.start()])):
        found = _WORD_UNIT.search(latex)
        if not (found and _is_unit(found[2], is_apart=bool(found[1]))):
            return latex, ()
    words = as_words(found[0]).lower().replace(".", "")
    if _NO_UNIT.search(words) or words in ("i", "e"):
        return latex, ()
    known = [UNITS[word] for word in re.findall("[a-z]+", words) if word in UNITS] or re.findall("^[a-z]$", words)
    spelt = {"mph": ("mi", "h"), "kph": ("km", "h")}
    units = [part for unit in known for part in spelt.get(unit, (unit,))]
    if len(units) == 1 and (power := re.search(r"(\^\{?2|square|\bsq\b)|\^\{?3|cubic", words)):
        units.append("^2" if power[1] else "^3")
    return latex[: found.start()].strip(), tuple(units)


def _is_unit(letters: str, is_apart: bool) -> bool:
    """Whether letters after a number are a unit or a noun, and not variables as in 2ab, 2m and 2 xy."""
    is_known = letters.lower().replace(".", "") in UNITS
    if not is_apart:
        return is_known and len(letters) > 1
    return is_known or len(letters) > 3 or letters[0].isupper()


def _scaled(digits: str, exponent: int) -> str:
    if abs(exponent) > MAX_EXPONENT:
        return rf"({digits} \times 10^{{{exponent}}})"
    return f"{Decimal(f'{digits}e{exponent}'):f}"


def _repeating_decimal(whole: str, fixed: str, repeated: str) -> str:
    numerator = int(whole + fixed + repeated) - int(whole + fixed)
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"
