"""What counts as an occurrence of a keyword: its equivalent spellings and its word boundaries."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache

from gelato.tokenization.characters import LETTER, MARK, get_kind

# The kinds of character that continue a word, and so cannot be next to a match.
WORD_KINDS = LETTER, MARK

_TYPOGRAPHIC_VARIANTS = {
    "'": "\u2019\u2018\u201b\u02bc\u2032\uff07",
    '"': "\u201c\u201d\u201e\u201f\u2033\uff02",
    "-": "\u2010\u2011\u2012\u2013\u2212",
    "...": "\u2026",
    "ffi": "\ufb03",
    "ffl": "\ufb04",
    "ff": "\ufb00",
    "fi": "\ufb01",
    "fl": "\ufb02",
}
_TO_ASCII = {
    ord(variant): text for text, variants in _TYPOGRAPHIC_VARIANTS.items() for variant in variants
}
# A sequence that has a one-character variant, a decomposed Hangul syllable, or one character.
_SEGMENT = re.compile(r"(?ai:ff[il]?|f[il])|\.\.\.|[\u1100-\u115f][\u1160-\u11ff]*|(?s:.)")


@lru_cache(maxsize=4096)
def split_segments(keyword: str) -> tuple[tuple[str, ...], ...]:
    """Return the equivalent spellings of each segment of `keyword`, apart from case.

    ASCII punctuation matches its typographic variants. The reverse holds only in a keyword that
    has a letter or a digit, so that a ban on an en dash alone leaves hyphens allowed.

    >>> [len(spellings) for spellings in split_segments("é!")]  # composed or decomposed
    [2, 1]
    """
    if any(map(str.isalnum, keyword)):
        keyword = keyword.translate(_TO_ASCII)
    segments: list[str] = []
    for segment in _SEGMENT.findall(keyword):
        if segments and segments[-1] != " " and get_kind(segment[0]) == MARK:
            # A combining mark belongs to the last letter, which then is no part of a ligature.
            previous = segments.pop()
            *letters, base = list(previous) if previous.isascii() else [previous]
            segments += [*letters, base + segment]
        else:
            segments.append(segment)
    return tuple(map(_list_spellings, segments))


def _list_spellings(segment: str) -> tuple[str, ...]:
    normalized = unicodedata.normalize("NFC", segment), unicodedata.normalize("NFD", segment)
    variants = _TYPOGRAPHIC_VARIANTS.get(segment.lower(), "")
    return tuple(dict.fromkeys([segment, *normalized, *variants]))


def list_characters(keyword: str) -> set[str]:
    """Return the characters of every spelling of `keyword`, apart from case."""
    return set(keyword).union(*(text for segment in split_segments(keyword) for text in segment))


def needs_boundaries(keyword: str) -> tuple[bool, bool]:
    """Return whether a match needs a word boundary on its left, and on its right."""
    return get_kind(keyword[0]) in WORD_KINDS, get_kind(keyword[-1]) in WORD_KINDS


@lru_cache(maxsize=16384)
def _compile_pattern(keyword: str) -> re.Pattern[str]:
    groups = (
        r"\s+" if spellings == (" ",) else f"(?:{'|'.join(map(re.escape, spellings))})"
        for spellings in split_segments(keyword)
    )
    return re.compile("".join(groups), re.IGNORECASE)


def find_matches(keyword: str, text: str, prompt: str, start: int) -> Iterator[re.Match[str]]:
    """Yield the occurrences of `keyword` in `text` from index `start` on, overlapping ones too.

    The last character of `prompt` is the one before `text`, for the left word boundary.
    """
    needs_left, needs_right = needs_boundaries(keyword)
    while match := _compile_pattern(keyword).search(text, start):
        before = text[match.start() - 1] if match.start() else prompt[-1:]
        after = text[match.end() : match.end() + 1]
        if not ((needs_left and continues_word(before)) or (needs_right and continues_word(after))):
            yield match
        start = match.start() + 1


def continues_word(character: str) -> bool:
    """Return whether `character`, which may be empty, rules out a word boundary next to it."""
    return bool(character) and get_kind(character) in WORD_KINDS
