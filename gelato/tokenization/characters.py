"""Character properties for constraints: kinds, case variants and UTF-8 prefixes."""

import codecs
import json
import re
import sys
import unicodedata
from functools import cache, lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Each kind is named by a character of that kind. LETTER includes digits, UNSPACED is a letter of a
# script that has no spaces between words, and MARK is a combining mark.
LETTER = "a"
UNSPACED = "\u5b57"
MARK = "\u0301"
SPACE = " "
BREAK = "\n"
OTHER = "-"
KINDS = LETTER, UNSPACED, MARK, SPACE, BREAK, OTHER
LETTER_KINDS = LETTER, UNSPACED
WHITESPACE = SPACE, BREAK
REPLACEMENT = "\ufffd"
JSON_ESCAPES = dict(zip('"\\/bfnrt', '"\\/\b\f\n\r\t', strict=True))
_KIND_LABELS = {OTHER: 1, LETTER: 2, SPACE: 3, BREAK: 4, UNSPACED: 5, MARK: 6}
_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
# Thai and Lao, Myanmar, Khmer, kana and Han.
_UNSPACED_RANGES = (
    range(0x0E00, 0x0F00),
    range(0x1000, 0x10A0),
    range(0x1780, 0x1800),
    range(0x3005, 0x3100),
    range(0x3400, 0xA000),
    range(0xF900, 0xFB00),
    range(0xFF66, 0xFFA0),
    range(0x20000, 0x40000),
)
# Variation selectors are marks too, but they follow emoji. Later planes have no other marks.
_MARK_RANGES = range(0x300, 0xFE00), range(0xFE10, 0x20000)


@lru_cache(maxsize=2**16)
def get_kind(character: str) -> str:
    """Return the member of KINDS that `character` belongs to."""
    if character.isalnum():
        return UNSPACED if _is_in_ranges(character, _UNSPACED_RANGES) else LETTER
    if character.isspace():
        return BREAK if character in _BREAKS else SPACE
    return MARK if _is_mark(character) and _is_in_ranges(character, _MARK_RANGES) else OTHER


def _is_in_ranges(character: str, ranges: tuple[range, ...]) -> bool:
    return any(ord(character) in block for block in ranges)


def _is_mark(character: str) -> bool:
    return unicodedata.category(character) in ("Mn", "Mc")


def decode_json_escapes(text: str) -> str:
    """Replace each run of JSON escape sequences in `text` by the characters that it stands for."""
    escapes = r'(?:\\["\\/bfnrt]|\\u[0-9A-Fa-f]{4})+'
    return re.sub(escapes, lambda match: json.loads(f'"{match[0]}"'), text)


def get_shape(text: str) -> str:
    """Return the kinds of the characters, with runs collapsed: " U.S." gives " a-a-"."""
    return "".join(kind for kind, _ in groupby(map(get_kind, text)))


class Partition(NamedTuple):
    """Code points in intervals: those from `starts[i]` up to the next start have `labels[i]`."""

    starts: NDArray[Any]
    labels: NDArray[Any]

    @classmethod
    def from_labels(cls, labels: NDArray[Any]) -> "Partition":
        """Return the partition that gives code point i the label `labels[i]`."""
        starts = np.flatnonzero(np.diff(labels, prepend=-1))
        return cls(starts, labels[starts])

    def label_points(self, points: NDArray[Any]) -> NDArray[Any]:
        """Return the label of each code point."""
        return self.labels[self.starts.searchsorted(points, "right") - 1]

    def label_text(self, text: str) -> NDArray[Any]:
        """Return the label of each character."""
        return self.label_points(
            np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
        )


def decode_code_points(points: NDArray[Any]) -> str:
    """Return the string with the code points `points`, which may include surrogates."""
    return points.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def get_multibyte_kinds() -> Partition:
    """Label by kind the multibyte characters that may be generated; all others get 0."""
    points = np.arange(sys.maxunicode + 1, dtype=np.uint32)
    labels = np.full(len(points), _KIND_LABELS[OTHER], np.int8)
    labels[np.strings.isalnum(points.view("U1"))] = _KIND_LABELS[LETTER]
    for block in _UNSPACED_RANGES:
        block_labels = labels[block.start : block.stop]
        block_labels[block_labels == _KIND_LABELS[LETTER]] = _KIND_LABELS[UNSPACED]
    labels[[point for point in chain(*_MARK_RANGES) if _is_mark(chr(point))]] = _KIND_LABELS[MARK]
    labels[np.strings.isspace(points.view("U1"))] = _KIND_LABELS[SPACE]
    labels[[ord(character) for character in _BREAKS]] = _KIND_LABELS[BREAK]
    labels[:0x80] = 0
    labels[0xD800:0xE000] = 0
    labels[ord(REPLACEMENT)] = 0
    return Partition.from_labels(labels)


@cache
def list_cased_characters() -> str:
    """Return, in code point order, the characters that have another case."""
    # No plane past the second has letters with case.
    return "".join(
        character
        for character in map(chr, range(0x20000))
        if character.lower() != character or character.upper() != character
    )


@cache
def list_case_variants(character: str) -> tuple[str, ...]:
    """Return, sorted, all that `character` matches when case is ignored: k, K and Kelvin's sign."""
    matches = re.findall(re.escape(character), list_cased_characters(), re.IGNORECASE)
    return tuple(sorted({character, *matches}))


def decode_prefix(data: bytes) -> tuple[str, bytes] | None:
    """Split `data` into whole characters and the start of one more; None if it is not text."""
    try:
        text, consumed = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    return None if REPLACEMENT in text else (text, data[consumed:])
