"""The size limits past which a request raises `TooLarge`. docs/constraints.md lists them."""

from collections.abc import Iterator
from contextlib import contextmanager

from gelato.errors import TooLarge

MAX_NEW_TOKENS = 8192
MAX_ROWS = 1024
MAX_LITERAL_LENGTH = 1000
MAX_CONJUNCTS = 256
MAX_UNORDERED_KEYWORDS = 64
MAX_KEYWORD_FORMS = 10_000
MAX_STATES = 100_000
MAX_TRANSITIONS = 20_000_000
MAX_TABLE_BYTES = 2**31


def check_size(state_count: int, class_count: int) -> None:
    """Raise `TooLarge` if an automaton with this many states and input classes is too large."""
    if state_count > MAX_STATES or state_count * class_count > MAX_TRANSITIONS:
        raise TooLarge(
            f"the constraint's automaton has at least {state_count:,} states and {class_count:,} "
            f"token classes, past the limit of {MAX_STATES:,} states or {MAX_TRANSITIONS:,} "
            "transitions; shorten a long enum or alternation, lower a bound on a length or a "
            "count, or drop a part"
        )


# A regular expression: its characters, its NFA nodes, and the steps of the subset construction.
MAX_PATTERN_LENGTH = 1_000_000
MAX_PATTERN_NODES = 500_000
MAX_PATTERN_STEPS = 4_000_000
# A JSON schema with its references inlined: its subschemas, and the characters of its values.
MAX_SCHEMA_PARTS = 20_000
MAX_SCHEMA_LENGTH = 1_000_000
# The pairs of `oneOf` branches that no constant distinguishes, each of which is compared.
MAX_ONE_OF_PAIRS = 20_000
# The argument of `parse_constraint`: its characters, its levels of objects and arrays, and its
# schemas, each of which may expand to the limits above.
MAX_SERIALIZED_LENGTH = 200_000
MAX_SERIALIZED_DEPTH = 128
MAX_SERIALIZED_SCHEMAS = 32

# Counting takes states, so generation lowers a schema's larger upper bound to these. None raises.
MAX_COUNTED_ITEMS = 256
MAX_COUNTED_LENGTH = 4096
MAX_FORMATTED_LENGTH = 100


def check_pattern_length(length: int) -> None:
    """Raise `TooLarge` if a regular expression of `length` characters is too long."""
    if length > MAX_PATTERN_LENGTH:
        raise TooLarge(f"the pattern is past the limit of {MAX_PATTERN_LENGTH:,} characters")


@contextmanager
def refuse_deep_nesting(subject: str) -> Iterator[None]:
    """Convert a `RecursionError` into a `TooLarge` whose message names `subject`."""
    try:
        yield
    except RecursionError:
        raise TooLarge(f"{subject} is nested past Python's recursion limit") from None
