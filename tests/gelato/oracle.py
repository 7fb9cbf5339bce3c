"""Random constraints, each with a check that shares only word lists with gelato."""

import itertools
import re
import unicodedata
from collections.abc import Callable
from string import ascii_letters
from typing import NamedTuple

from gelato import Constraint, Contains, EndsWith, InOrder, Sentences, Words
from gelato.constraints.sentences import (
    ABBREVIATIONS,
    CLOSERS,
    FULL_WIDTH_TERMINATORS,
    STARTERS,
    TERMINATORS,
    TITLES,
)


class Case(NamedTuple):
    constraint: Constraint
    check: Callable[[str, str], bool]


def find_match_end(text, start, phrase):
    position = start
    for character in phrase:
        if character == " ":
            if not text[position : position + 1].isspace():
                return None
            while text[position : position + 1].isspace():
                position += 1
        elif text[position : position + 1].casefold() == character.casefold():
            position += 1
        else:
            return None
    return position


def continues_word(character):
    """Han, kana and Thai have no spaces between words, so their letters need no boundary."""
    if not character:
        return False
    if unicodedata.category(character) in ("Mn", "Mc"):
        return "VARIATION SELECTOR" not in unicodedata.name(character)
    scripts = "CJK", "HIRAGANA", "KATAKANA", "THAI"
    return character.isalnum() and not unicodedata.name(character, "").startswith(scripts)


def find_matches(text, prompt, phrases):
    for start in range(len(text)):
        for phrase in phrases:
            end = find_match_end(text, start, phrase)
            if end is None:
                continue
            neighbours = (prompt + text[:start])[-1:], text[end : end + 1]
            edges = zip((phrase[0], phrase[-1]), neighbours, strict=True)
            if not any(continues_word(edge) and continues_word(other) for edge, other in edges):
                yield start, end


def count_words(text):
    return sum(any(c.isalnum() for c in piece) for piece in text.split())


def get_word_number(text, start):
    while start and not text[start - 1].isspace():
        start -= 1
    return count_words(text[:start]) + 1


def contains(*phrases, at_word=None, forms=None):
    def check(text, prompt=""):
        matches = find_matches(text, prompt, forms or phrases)
        return any(at_word in (None, get_word_number(text, start)) for start, _ in matches)

    return Case(Contains(*phrases, at_word=at_word, inflect=forms is not None), check)


def in_order(*phrases):
    def check(text, prompt=""):
        ends = {0}
        for phrase in phrases:
            ends = {e for s, e in find_matches(text, prompt, [phrase]) if any(s >= x for x in ends)}
        return bool(ends)

    return Case(InOrder(*phrases), check)


def words(low, high):
    return Case(Words(low, high), lambda text, prompt="": low <= count_words(text) <= high)


def is_sentence_end(word, gap, next_word):
    """Judge a run of characters between whitespace, given the whitespace and the run after it."""
    stem = word.rstrip(CLOSERS)
    if not stem.endswith(tuple(TERMINATORS)):
        return False
    last = re.findall(r"(\.?)([^\W_]*)\.$", stem)
    period, letters = last[0] if last else ("", "")
    if letters in TITLES:
        return False
    if not next_word or len(f"a{gap}a".splitlines()) > 1:
        return True
    if stem != word:
        return not next_word[0].islower()
    if letters in ABBREVIATIONS or (period and len(letters) == 1 and letters in ascii_letters):
        first, period = re.match(r"([^\W_]*)(\.?)", next_word).groups()
        return first in STARTERS and not period
    return True


def sentences(low, high):
    def check(text, prompt=""):
        ending = re.escape(FULL_WIDTH_TERMINATORS + TERMINATORS + CLOSERS)
        text = re.sub(f"[{FULL_WIDTH_TERMINATORS}][{ending}]*", "-! ", text)
        runs = re.findall(r"(\S+)(\s*)", text)
        count, has_letter, is_finished = 0, False, True
        for (word, gap), (next_word, _) in itertools.pairwise([*runs, ("", "")]):
            has_letter |= any(c.isalnum() and c not in "0123456789" for c in word)
            is_finished = has_letter and is_sentence_end(word, gap, next_word)
            count += is_finished
            has_letter &= not is_finished and len(f"a{gap}a".splitlines()) == 1
        return low <= count <= high and is_finished

    return Case(Sentences(low, high), check)


def ends_with(suffix):
    return Case(EndsWith(suffix), lambda text, prompt="": text[-len(suffix) :] == suffix)


def both(a, b):
    return Case(a.constraint & b.constraint, lambda *args: a.check(*args) and b.check(*args))


def either(a, b):
    return Case(a.constraint | b.constraint, lambda *args: a.check(*args) or b.check(*args))


def negation(a):
    return Case(~a.constraint, lambda *args: not a.check(*args))


def draw_case(rng, phrases, suffixes, max_words, depth=2):
    if depth and rng.random() < 0.8:
        a, b = (draw_case(rng, phrases, suffixes, max_words, depth - 1) for _ in range(2))
        case = rng.choice([both, both, either])(a, b)
    else:
        low = rng.randint(1, max_words)
        word_phrases = [phrase for phrase in phrases if phrase[0].isalnum()]
        case = rng.choice(
            [
                contains(*rng.sample(phrases, rng.randint(1, 2))),
                contains(rng.choice(phrases)),
                contains(rng.choice(word_phrases), at_word=rng.randint(1, min(4, max_words))),
                in_order(*rng.choices(phrases, k=2)),
                words(low, low + rng.randint(0, 3)),
                sentences(1, rng.randint(1, 2)),
                ends_with(rng.choice(suffixes)),
            ]
        )
    return negation(case) if rng.random() < 0.2 else case
