"""Partitions Unicode into symbols: the classes of characters that a pattern distinguishes."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from gelato.arrays import find_distinct_rows
from gelato.constraints.regex_syntax import CharacterSet
from gelato.limits import check_size
from gelato.tokenization.characters import Partition, decode_code_points, list_cased_characters


def compute_symbols(character_sets: Sequence[CharacterSet]) -> tuple[Partition, list[int]]:
    """Return each character's symbol, and each of `character_sets` as a bit mask of symbols.

    Unicode is split wherever a set's membership may change, and `re` tests the first character of
    each interval.

    Raises:
        TooLarge: if the table of sets by intervals is past the limits.
    """
    boundaries = {0}.union(*map(_iterate_boundaries, character_sets))
    if any(characters.categories for characters in character_sets):
        boundaries |= _get_category_boundaries()
    if any(characters.flags & re.IGNORECASE for characters in character_sets):
        boundaries |= _get_case_boundaries()
    starts = np.array(sorted(boundaries - {sys.maxunicode + 1}))
    check_size(len(character_sets), len(starts))
    representatives = decode_code_points(starts)
    membership = np.zeros((len(starts), len(character_sets)), bool)
    for index, characters in enumerate(character_sets):
        matches = characters.compile_regex().finditer(representatives)
        membership[[match.start() for match in matches], index] = True
    distinct_rows, labels = find_distinct_rows(membership)
    packed = np.packbits(membership[distinct_rows].T, axis=1, bitorder="little")
    return Partition(starts, labels), [int.from_bytes(row.tobytes(), "little") for row in packed]


def _iterate_boundaries(characters: CharacterSet) -> Iterator[int]:
    for first, last in [(ord("\n"), ord("\n"))] if characters.is_dot else characters.ranges:
        yield first
        yield last + 1


@cache
def _get_category_boundaries() -> frozenset[int]:
    all_characters = decode_code_points(np.arange(sys.maxunicode + 1))
    runs = re.finditer(r"\d+|[^\W\d]+|\s+", all_characters)
    return frozenset([*range(0x81), *(boundary for run in runs for boundary in run.span())])


@cache
def _get_case_boundaries() -> frozenset[int]:
    return frozenset(
        ord(character) + offset for character in list_cased_characters() for offset in (0, 1)
    )
