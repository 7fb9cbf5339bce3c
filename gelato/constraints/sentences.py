"""Where sentences end. `SentenceScanner` implements the same rules as a state machine."""

import re
import string
from itertools import takewhile

from gelato.tokenization.characters import BREAK, LETTER, LETTER_KINDS, MARK, UNSPACED, get_kind

TERMINATORS = ".!?\u2026\u0964\u061f"
# These end a sentence with no whitespace after them.
FULL_WIDTH_TERMINATORS = "\u3002\uff01\uff1f"
CLOSERS = "\"')]*\u201d\u2019\u00bb\u300d\u300f\uff09"
# A period after one of these never ends a sentence.
TITLES = frozenset("Mr Mrs Ms Dr Prof Rev Sen Rep Gov Gen Col Lt Sgt Capt Mt vs".split())  # noqa: SIM905
# A period after one of these ends a sentence only at the end of a line, or before a STARTER.
ABBREVIATIONS = frozenset(
    "St Jr Sr Inc Ltd Co Corp Ave Fig etc approx al Jan Feb Aug Sept Oct Nov Dec".split()  # noqa: SIM905
) | (set(string.ascii_uppercase) - {"I"})
STARTERS = frozenset(
    "A An The This That These There I It He She We You They His Her Our But And In If".split()  # noqa: SIM905
)

_CANDIDATE = re.compile(
    f"[{FULL_WIDTH_TERMINATORS}][{re.escape(FULL_WIDTH_TERMINATORS + TERMINATORS + CLOSERS)}]*"
    rf"|(?P<terminator>[{TERMINATORS}])(?P<closers>[{re.escape(CLOSERS)}]*+)(?=(?P<gap>\s+)|\Z)"
)
_MAX_WORD_LENGTH = max(map(len, TITLES | ABBREVIATIONS | STARTERS))


def split_sentences(text: str) -> tuple[list[str], str]:
    """Return the finished sentences of `text`, and the text after them.

    >>> split_sentences('Dr. Lee said "Stop." We did. Then')
    (['Dr. Lee said "Stop."', ' We did.'], ' Then')
    """
    sentences = []
    start = 0
    scan_index = 0
    has_letter = False
    for match in _CANDIDATE.finditer(text):
        for character in text[scan_index : match.start()]:
            has_letter = is_letter(character) or (has_letter and get_kind(character) != BREAK)
        scan_index = match.end()
        if has_letter and _ends_sentence(text, match):
            sentences.append(text[start : match.end()])
            start = match.end()
            has_letter = False
    return sentences, text[start:]


def is_letter(character: str) -> bool:
    """Return whether `character` is a letter, of which a sentence needs one on its last line.

    ASCII digits are not, so that the list marker "1." is not a sentence.
    """
    return get_kind(character) in LETTER_KINDS and character not in string.digits


def is_lower_case(character: str) -> bool:
    """Return whether `character` is in lower case and has an upper-case form."""
    return character.islower() and character.upper() != character


def _ends_sentence(text: str, match: re.Match[str]) -> bool:
    if match["terminator"] is None:
        return True
    before = text[max(0, match.start() - _MAX_WORD_LENGTH - 1) : match.start()]
    word = _read_word(before[::-1])[::-1] if match["terminator"] == "." else ""
    if word in TITLES:
        return False
    gap = match["gap"] or ""
    following = text[match.end() + len(gap) : match.end() + len(gap) + _MAX_WORD_LENGTH + 1]
    if not following or any(get_kind(character) == BREAK for character in gap):
        return True
    if match["closers"]:
        return not is_lower_case(following[0])
    if word in ABBREVIATIONS or (word and re.fullmatch(r"\.[a-zI]", before[-2:])):
        next_word = _read_word(following)
        return next_word in STARTERS and not following.startswith(next_word + ".")
    return True


def _read_word(text: str) -> str:
    word_kinds = (LETTER, UNSPACED, MARK)
    return "".join(takewhile(lambda character: get_kind(character) in word_kinds, text))
