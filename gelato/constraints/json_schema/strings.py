"""Patterns for JSON strings with a length, a format or a `pattern`."""

import math

from gelato.constraints.json_schema.dialects import ECMA, PYTHON, RUST
from gelato.constraints.json_schema.escaping import PatternEncoder
from gelato.constraints.json_schema.layout import CHARACTER_PATTERN, UUID_PATTERN
from gelato.constraints.json_schema.schemas import Schema
from gelato.constraints.regex_syntax import NEVER_PATTERN
from gelato.errors import UnsupportedConstraint
from gelato.limits import MAX_COUNTED_LENGTH, MAX_FORMATTED_LENGTH

_YEAR = "(?!0000)[0-9]{4}"
_MONTH_AND_DAY = "(?!02-(?:29|30)|(?:0[2469]|11)-31)(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_LEAP_DAY = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])-02-29"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_DAY})"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{3}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"

# Each matches a common subset of its format. outlines-core's allow 31 February and bare quotes.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": "P(?:[0-9]{1,4}D|T[0-9]{1,4}[HMS])",
    "email": rf"[A-Za-z0-9]+(?:[._+-][A-Za-z0-9]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "uri": rf"https?://{_HOST}(?:/[A-Za-z0-9._~/?=&+-]*)?",
    "uuid": UUID_PATTERN,
    "uuid4": "[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
    "password": None,
    "path": None,
}
# No DNS label (63 characters) or local part (64) can be too long in a string of this length.
_MAX_ADDRESS_LENGTH = 64
# A bound on the total length multiplies an address's states, and bounds on its parts only add to
# them. These narrower patterns are used past _MAX_FULL_ADDRESS_COPIES copies.
_COMPACT_HOST = r"[a-z0-9](?:-?[a-z0-9]){0,19}(?:\.[a-z]{2,12}){1,3}"
_COMPACT_ADDRESS_PATTERNS = {
    "email": rf"[A-Za-z0-9](?:[._+-]?[A-Za-z0-9]){{0,23}}@{_COMPACT_HOST}",
    "hostname": _COMPACT_HOST,
}
_MAX_COMPACT_ADDRESS_LENGTH = 126
_MAX_FULL_ADDRESS_COPIES = 8


def build_string_pattern(schema: Schema, copy_count: int) -> str:
    """Return a pattern for strings that are valid under `schema`, quotes included.

    A string under a `pattern` matches it in ECMA-262 and in the Python validators' dialects.

    Args:
        copy_count: the copies of the pattern's automaton that the arrays around the string need.

    Raises:
        UnsupportedConstraint: if `minLength` is too large for the format.
        TooLarge: if the pattern is too long.
    """
    format_name = schema.get("format", "")
    if copy_count > _MAX_FULL_ADDRESS_COPIES and _allows_compact_address(schema):
        return f'"{_COMPACT_ADDRESS_PATTERNS[format_name]}"'
    min_length = int(schema.get("minLength", 0))
    if schema.get("maxLength", math.inf) < min_length:
        return NEVER_PATTERN
    max_length = _get_max_length(schema, min_length)
    encoder = PatternEncoder([ECMA, RUST, PYTHON])
    guards = ""
    if format_pattern := FORMAT_PATTERNS.get(format_name):
        guards += encoder.encode_search(f"^(?:{format_pattern})$")
    if "pattern" in schema:
        guards += encoder.encode_search(schema["pattern"])
    character = encoder.character_pattern if guards else CHARACTER_PATTERN
    return f'"{guards}{character}{{{min_length},{"" if max_length is None else max_length}}}"'


def _allows_compact_address(schema: Schema) -> bool:
    """Return whether `schema` is for an address, and every compact one is valid under it."""
    return (
        schema.get("format") in _COMPACT_ADDRESS_PATTERNS
        and "pattern" not in schema
        and schema.get("minLength", 0) <= len("a.bc")
        and schema.get("maxLength", math.inf) >= _MAX_COMPACT_ADDRESS_LENGTH
    )


def _get_max_length(schema: Schema, min_length: int) -> int | None:
    """Return the upper bound on the length of the strings that are generated, if there is one."""
    format_name = schema.get("format", "")
    if format_name in _COMPACT_ADDRESS_PATTERNS:
        if min_length > _MAX_ADDRESS_LENGTH:
            raise UnsupportedConstraint(
                f"minLength {min_length} cannot be enforced with format {format_name!r}, which is "
                f"generated with at most {_MAX_ADDRESS_LENGTH} characters"
            )
        return int(min(schema.get("maxLength", math.inf), _MAX_ADDRESS_LENGTH))
    if "maxLength" not in schema:
        return None
    limit = MAX_FORMATTED_LENGTH if FORMAT_PATTERNS.get(format_name) else MAX_COUNTED_LENGTH
    return min(int(schema["maxLength"]), max(min_length, limit))
