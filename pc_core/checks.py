"""Checks of users' arguments. Imports nothing heavy: the command lines use it."""

import math
import operator
from typing import Any

from pc_core.errors import InvalidArgument


def validate_integer(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int, or raise an InvalidArgument that names it."""
    try:
        if minimum <= (number := operator.index(value)) <= maximum:
            return number
    except TypeError:
        pass
    limit = "" if maximum == math.inf else f" to {maximum}"
    raise InvalidArgument(f"{name} must be a whole number from {minimum}{limit}, not {value!r}")
