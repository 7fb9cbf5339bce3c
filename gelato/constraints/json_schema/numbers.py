"""Patterns for JSON numbers within bounds."""

import math
import sys
from decimal import Context, Decimal

from gelato.constraints.json_schema.schemas import LOWER_BOUNDS, UPPER_BOUNDS, Schema
from gelato.limits import check_pattern_length

# A number stays at least one unit of this decimal position inside an exclusive bound.
_MIN_DECIMALS = 4
_PLUS = "(?!-)"
_MINUS = "-"
_EXACT_CONTEXT = Context(prec=2000)
# JavaScript switches to an exponent past 21 digits, and Python earlier. Each digit costs a state.
_MAX_INTEGER_DIGITS = 21
_FRACTION = r"(?:\.[0-9]+)?"
# One digit before the point and an exponent of at most 307 stay below the largest float.
_SCIENTIFIC = rf"-?[0-9]{_FRACTION}[eE](?:-[0-9]{{1,3}}|\+?(?:[0-2]?[0-9]{{1,2}}|30[0-7]))"
_FLOAT_BOUNDS = [
    ("minimum", Decimal(-sys.float_info.max)),
    ("maximum", Decimal(sys.float_info.max)),
]


def build_number_pattern(schema: Schema, is_integer: bool) -> str:
    """Return a pattern for finite numbers within the bounds of `schema`.

    A bounded number has no exponent, and with `is_integer` a number has no fraction either.

    Raises:
        TooLarge: if a bound has so many digits that the pattern is too long.
    """
    keywords = [keyword for keyword in LOWER_BOUNDS + UPPER_BOUNDS if keyword in schema]
    bounds = [(keyword, _convert_to_decimal(schema[keyword])) for keyword in keywords]
    digit_count = max([_MAX_INTEGER_DIGITS, *(bound.adjusted() + 2 for _, bound in bounds)])
    check_pattern_length(digit_count**2 // 2)
    positional = f"-?(?:0|[1-9][0-9]{{0,{digit_count - 1}}})" + ("" if is_integer else _FRACTION)
    if not bounds:
        return positional if is_integer else f"(?:{positional}|{_SCIENTIFIC})"
    decimals = max(_MIN_DECIMALS, *(1 - int(bound.as_tuple().exponent) for _, bound in bounds))
    if not is_integer and digit_count > sys.float_info.max_10_exp:
        bounds += _FLOAT_BOUNDS
    guards = ""
    for keyword, bound in bounds:
        # A lower bound is an upper bound on the negated number.
        is_lower = keyword in LOWER_BOUNDS
        upper_bound = bound.copy_negate() if is_lower else bound
        maximum = _compute_maximum(upper_bound, keyword, is_integer, decimals)
        signs = (_MINUS, _PLUS) if is_lower else (_PLUS, _MINUS)
        guards += f"(?!{_build_greater_pattern(maximum, *signs)})"
    return guards + positional + "(?![0-9.])"


def _convert_to_decimal(number: float) -> Decimal:
    return Decimal(int(number) if number == int(number) else repr(number))


def _compute_maximum(bound: Decimal, keyword: str, is_integer: bool, decimals: int) -> Decimal:
    """Return the largest value allowed: below an exclusive bound even when parsed as a float."""
    if not keyword.startswith("exclusive"):
        return Decimal(math.floor(bound)) if is_integer else bound
    if is_integer:
        return Decimal(math.ceil(bound) - 1)
    maximum = _EXACT_CONTEXT.subtract(bound, Decimal(10) ** -decimals)
    previous_float = math.nextafter(float(bound), -math.inf)
    if math.isinf(previous_float):
        return maximum
    return min(maximum, _convert_to_decimal(previous_float))


def _build_greater_pattern(bound: Decimal, plus: str, minus: str) -> str:
    """Match a prefix of any number above `bound`; `plus` and `minus` are the signs' patterns."""
    integer, _, fraction = format(bound.copy_abs(), "f").partition(".")
    greater = _build_unsigned_greater_pattern(integer, fraction)
    if bound >= 0:
        return f"{plus}(?:{greater})"
    digits = fraction.rstrip("0")
    same_prefix = rf"{integer}\.{digits}" if digits else f"{integer}(?![0-9])"
    return f"{plus}|{minus}(?!{greater}|{same_prefix})"


def _build_unsigned_greater_pattern(integer: str, fraction: str) -> str:
    """Match a prefix of any unsigned number above the one with these digits around its point."""
    alternatives = [f"[0-9]{{{len(integer) + 1}}}", rf"{integer}\.{fraction}0*[1-9]"]
    alternatives += [
        f"{integer[:index]}[{int(digit) + 1}-9][0-9]{{{len(integer) - index - 1}}}"
        for index, digit in enumerate(integer)
        if digit != "9"
    ]
    alternatives += [
        rf"{integer}\.{fraction[:index]}[{int(digit) + 1}-9]"
        for index, digit in enumerate(fraction)
        if digit != "9"
    ]
    return "|".join(alternatives)
