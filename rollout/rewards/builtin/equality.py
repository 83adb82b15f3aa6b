"""Decides whether two parsed answers are equal. It imports SymPy, so only the math reward's workers import it.

math-verify's own comparison rounds to six decimals, and reads only the last side of an equation.
"""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig, parse, verify

# A decimal stands for a value that rounds to it if it has this many decimal places, and this many significant digits.
MIN_PLACES, MIN_DIGITS = 6, 5
# A float that was printed whole has noise in its last digits.
FLOAT_DIGITS = 15
# Irrational numbers that agree to this many digits are equal.
EXACT_DIGITS = 500

# SymPy's ways of saying that an operation makes no sense for what the model wrote.
_SENSELESS = (TypeError, ValueError, AttributeError, ArithmeticError, NotImplementedError, RecursionError)
# Text, the name of a set, a command or a letter.
_TOKEN = re.compile(r"\\(?:text[a-z]*|mathbb|begin|end) ?\{[^{}]*\}|\\?(?:(?<=\\)[a-zA-Z]+|[a-zA-Z])")
# The parser gives these no meaning of their own.
_PLAIN_LETTERS = "abcfghjklmnpqrsuvwyz"
_PERCENT = sympy.UnevaluatedExpr(sympy.Rational(1, 100))
# Its list of units would turn 2ab into 2.
_NORMALIZATION = LatexNormalizationConfig(basic_latex=True, units=False, malformed_operators=True, boxed="none")
_EXTRACTION = [LatexExtractionConfig(boxed_match_priority=-1, normalization_config=_NORMALIZATION)]


def are_equal(expected: str, given: str) -> bool:
    """Whether two pieces of LaTeX have the same value. What cannot be parsed equals nothing."""
    first, second = map(_parsed, _with_capitals_renamed(expected, given))
    if first is None or second is None:
        return False
    # Both (1, 2) and {1, 2} may be written as 1, 2, but neither as the other.
    if {latex[0] for latex in (expected, given)} == {"(", "\\"} and any(
        latex.startswith(r"\{") for latex in (expected, given)
    ):
        return False
    decimals = [Decimal(digits) for digits in re.findall(r"\d+\.\d+", f"{expected} {given}")]
    try:
        return _Comparison(decimals).equal(first, second)
    except _SENSELESS:
        return False


def is_restated(value: str, other: str, scale: float) -> bool:
    """Whether `other` is the number `value` times `scale`: exactly, or rounded to at least two digits."""
    try:
        first, second = (float(_parsed(latex).evalf()) for latex in (value, other))
    except _SENSELESS:
        return False
    written = re.fullmatch(r"-?(?=[0.]*[1-9]\.?\d)\d+\.?(\d*)", other)
    return math.isclose(first * scale, second, abs_tol=0.5 * 0.1 ** len(written[1]) if written else 0)


def _with_capitals_renamed(*answers: str) -> list[str]:
    """The parser folds case, so where both R and r occur, R becomes a letter that is not in use."""
    tokens = set(_TOKEN.findall(" ".join(answers)))
    capitals = sorted(token for token in tokens if token != token.lower() and token.lower() in tokens)
    spare = [letter for letter in _PLAIN_LETTERS if not {letter, letter.upper()} & tokens]
    names = {capital: f" {letter}" for capital, letter in zip(capitals, spare, strict=False)}
    return [_TOKEN.sub(lambda found: names.get(found[0], found[0]), answer) for answer in answers]


def _parsed(latex: str) -> Any:
    # The parser would add up "40 2", and multiply the letters of each word in a list.
    if re.search(r"(?<![_^\d])\d+ +\d", re.sub(r"\\(?:frac|binom|log_|sqrt) ?\d", "", latex)):
        return None
    if "," in latex:
        latex = re.sub(r"(^|[,(] ?)([a-zA-Z]{3,})(?= ?(?:[,)]|$))", r"\1\\text{\2}", latex)
    # It would also take 2(3) for the mixed number 2 + 3.
    latex = re.sub(r"(?<![_^\d])(\d+|\)) ?(?=\(-?[\d\\][^,]*$)", r"\1 \\cdot ", latex)
    found = parse(f"$${latex}$$", _EXTRACTION, "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


class _Comparison:
    def __init__(self, decimals: Sequence[Decimal]) -> None:
        # As they were written, since parsing loses their trailing zeros.
        self._decimals = decimals

    def equal(self, expected: Any, given: Any) -> bool:
        expected_sides, given_sides = _sides(expected), _sides(given)
        if len(given_sides) > 1:
            return self._equal_to_equation(expected_sides, given_sides)
        if len(expected_sides) > 1 and _is_name(expected_sides[0]):
            return self.equal(expected_sides[-1], given)
        if _is_relation(expected) or _is_relation(given):
            return self._equal_conditions(expected, given)
        if isinstance(expected, sympy.MatrixBase | sympy.MatrixExpr):
            expected, given = expected.doit(), given.doit()
            return getattr(given, "shape", None) == expected.shape and self._in_order(list(expected), list(given))
        if isinstance(expected, sympy.Set | sympy.Tuple) or isinstance(given, sympy.Set | sympy.Tuple):
            return self._equal_collections(expected, given)
        if self._equal_values(expected, given):
            return True
        # A question about a percentage may be answered with or without the sign. But 0.5% is no probability of 0.5.
        expected_number, given_number = _percentage(expected), _percentage(given)
        if given_number is None:
            return expected_number is not None and self._equal_values(expected_number, given)
        return expected_number is None and bool(abs(given_number) >= 1) and self._equal_values(expected, given_number)

    def _equal_to_equation(self, expected: list[Any], given: list[Any]) -> bool:
        numbers = [side for side in given if getattr(side, "is_number", False)]
        if not all(self._is_about(numbers[0], other) for other in numbers[1:]):
            return False
        # 2x = 10 is still to be solved, whereas a + b = 5 names what a question asked for.
        is_unsolved = numbers and not any(map(_is_name, given)) and any(len(side.free_symbols) == 1 for side in given)
        if is_unsolved and (len(expected) == 1 or _is_name(expected[0])):
            return False
        if len(expected) == 1:
            return any(self.equal(expected[0], side) for side in numbers or given[-1:])
        if expected[0] == given[0] and self.equal(expected[-1], given[-1]):
            return True
        ratio = sympy.simplify(_exact(expected[0] - expected[-1]) / _exact(given[0] - given[-1]))
        return bool(ratio.is_number and ratio.is_finite and ratio != 0)

    def _equal_conditions(self, expected: Any, given: Any) -> bool:
        if _is_relation(expected) and _is_relation(given):
            if expected.free_symbols != given.free_symbols:
                return False
            if not (_is_solved(expected) and _is_solved(given)):
                exact = _exact(expected), _exact(given)
                return bool(verify(*exact, numeric_precision=EXACT_DIGITS, timeout_seconds=None))
        # Only a solved inequality stands for its set: the question's own would too.
        sets = [_exact(side).as_set() if _is_solved(side) else side for side in (expected, given)]
        return all(isinstance(side, sympy.Set) for side in sets) and self._equal_collections(*sets)

    def _equal_collections(self, expected: Any, given: Any) -> bool:
        if isinstance(expected, sympy.Interval) and isinstance(given, sympy.Interval):
            same_ends = (expected.left_open, expected.right_open) == (given.left_open, given.right_open)
            return same_ends and self._in_order([expected.start, expected.end], [given.start, given.end])
        if isinstance(expected, sympy.Union) and isinstance(given, sympy.Union):
            return self._in_any_order(expected.args, given.args) or _exact(expected) == _exact(given)
        if isinstance(given, sympy.FiniteSet) and all(map(_is_solved, given.args)) and _members(expected) is None:
            # x < 1 or x > 2
            return self.equal(expected, sympy.Union(*(_exact(part).as_set() for part in given.args)))
        first, second = _members(expected), _members(given)
        if first is None or second is None:
            if isinstance(expected, sympy.Set) and isinstance(given, sympy.Set):
                return bool(_exact(expected).symmetric_difference(_exact(given)).is_empty)
            # A set of one value stands for that value.
            is_single = any(isinstance(side, sympy.FiniteSet) and len(side) == 1 for side in (expected, given))
            return is_single and self.equal((first or [expected])[0], (second or [given])[0])
        if not (isinstance(expected, sympy.FiniteSet) and isinstance(given, sympy.FiniteSet)):
            return self._in_order(first, second)
        # Only their order tells which of the values is x, and which is y.
        if len(_names(first)) > 1 and not _names(second):
            return self._in_order(first, second)
        return self._in_any_order(first, second)

    def _in_order(self, expected: Sequence[Any], given: Sequence[Any]) -> bool:
        return len(expected) == len(given) and all(map(self.equal, expected, given))

    def _in_any_order(self, expected: Sequence[Any], given: Sequence[Any]) -> bool:
        unmatched = list(given)
        for member in expected:
            index = next((index for index, other in enumerate(unmatched) if self.equal(member, other)), None)
            if index is None:
                return False
            del unmatched[index]
        return not unmatched

    def _equal_values(self, expected: Any, given: Any) -> bool:
        if expected == given:
            return expected not in (sympy.nan, sympy.zoo)
        imaginary = {symbol: sympy.I for symbol in expected.free_symbols | given.free_symbols if symbol.name == "i"}
        expected, given = expected.xreplace(imaginary), given.xreplace(imaginary)
        if _are_far_apart(expected, given):
            return False
        if not (expected.is_number and given.is_number):
            return bool(sympy.simplify(_exact(expected) - _exact(given)) == 0)
        first, second = _exact(expected), _exact(given)
        if first == second or _is_zero(first - second):
            return True
        if any(_is_printed_float(side) for side in (expected, given)):
            return bool(abs(first - second) <= abs(first) / 10 ** (FLOAT_DIGITS - 1)) or self._rounds(expected, given)
        return self._rounds(expected, given)

    def _rounds(self, first: Any, second: Any, min_places: int = MIN_PLACES, min_digits: int = MIN_DIGITS) -> bool:
        """Whether one of two numbers is the other, rounded to a decimal that is long enough."""
        for rounded, value in ((first, second), (second, first)):
            for decimal in self._decimals if rounded.is_Float else ():
                _, digits, exponent = decimal.as_tuple()
                is_long = -int(exponent) >= min_places and len(digits) >= min_digits
                is_this = abs(_exact(rounded)) == sympy.Rational(*decimal.as_integer_ratio())
                if is_long and is_this and 2 * abs(_exact(rounded) - _exact(value)) * 10 ** -int(exponent) <= 1:
                    return True
        return False

    def _is_about(self, first: Any, second: Any) -> bool:
        """Whether an equation between two numbers holds, as 10/3 = 3.33 does."""
        return self.equal(first, second) or self._rounds(first, second, 1, 1)


def _sides(value: Any) -> list[Any]:
    """The sides of an equation or of a chain of them, or else the value alone."""
    links = getattr(value, "_unsorted_args", value.args) if isinstance(value, sympy.And) else [value]
    if all(isinstance(link, sympy.Eq) for link in links):
        return [links[0].lhs, *(link.rhs for link in links)]
    return [value]


def _members(value: Any) -> list[Any] | None:
    """The members of a list, a set or a tuple, as they were written. The parser takes (1, 2) for an interval."""
    if isinstance(value, sympy.Interval) and value.left_open and value.right_open and value.measure.is_finite:
        return [value.start, value.end]
    if isinstance(value, sympy.FiniteSet | sympy.Tuple):
        return list(getattr(value, "_unsorted_args", value.args))
    return None


def _names(members: Sequence[Any]) -> set[Any]:
    return {sides[0] for sides in map(_sides, members) if len(sides) > 1}


def _is_name(value: Any) -> bool:
    return isinstance(value, sympy.Symbol | sympy.Tuple | sympy.core.function.AppliedUndef)


def _is_relation(value: Any) -> bool:
    return isinstance(value, sympy.Rel | sympy.And)


def _is_solved(value: Any) -> bool:
    """Whether it is an inequality, or a chain of them, between one variable and numbers."""
    if not _is_relation(value) or len(value.free_symbols) != 1 or len(_sides(value)) > 1:
        return False
    links = value.args if isinstance(value, sympy.And) else [value]
    return all(side.is_Symbol or side.is_number for link in links for side in link.args)


def _percentage(value: Any) -> Any:
    is_percentage = isinstance(value, sympy.Mul) and _PERCENT in value.args and value.is_number
    return sympy.Mul(*(factor for factor in value.args if factor != _PERCENT)) if is_percentage else None


def _exact(value: Any) -> Any:
    """The value with its decimals as fractions, worked out."""
    return value.xreplace({number: sympy.Rational(str(number)) for number in value.atoms(sympy.Float)}).doit()


def _is_printed_float(value: Any) -> bool:
    return bool(value.is_Float) and len(Decimal(str(value)).normalize().as_tuple().digits) >= FLOAT_DIGITS


def _are_far_apart(first: Any, second: Any) -> bool:
    """A quick look at one point, which spares working out 9^{9^9}, or multiplying out (x + 1)^{5000}."""
    symbols = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {symbol: sympy.Float(index + 2, 30) for index, symbol in enumerate(symbols)}
    if any(
        side.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Derivative, sympy.Limit) for side in (first, second)
    ):
        return False
    first, second = (
        side.xreplace({_PERCENT: sympy.Rational(1, 100)}).evalf(30, subs=point) for side in (first, second)
    )
    if not all(side.is_Float or side == 0 for side in (first, second)):
        return False
    # Near 0, a difference may be rounding's.
    return bool(abs(first - second) > max(abs(first) / 1000, sympy.Float("1e-20")))


def _is_zero(difference: Any) -> bool:
    try:
        return bool(difference.evalf(maxn=EXACT_DIGITS, strict=True) == 0)
    except sympy.PrecisionExhausted:
        return True
