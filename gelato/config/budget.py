"""The default `max_new_tokens`: enough for the constraint not to be shaped by it."""

from collections.abc import Callable

from gelato.constraints import (
    All,
    AnyOf,
    Constraint,
    Contains,
    EndsWith,
    Infill,
    InOrder,
    Json,
    Not,
    Regex,
    Sentences,
    Template,
    Words,
)
from gelato.constraints.formats import BLANK

MIN_BUDGET = 32
_TOKENS_PER_WORD = 1.5
_TOKENS_PER_SENTENCE = 32
# The tokens around each keyword, and in each blank of a template.
_TOKENS_PER_KEYWORD = 4
_TOKENS_PER_BLANK = 16
_REGEX_TOKENS = 64
_JSON_TOKENS = 256
_MARGIN = 8
_MAX_STOPPING_WORDS = 1000


def estimate_budget(
    constraint: Constraint, prompt_length: int, encode: Callable[[str], list[int]]
) -> int:
    """Return the tokens in which a model can meet `constraint` at its ordinary pace.

    Args:
        prompt_length: the prompt's tokens. JSON may have to copy all of them.
        encode: the tokenizer.
    """

    def estimate(part: Constraint) -> tuple[int, int]:
        """Return the tokens for the whole text's form, and for the literals in it, which add up."""
        match part:
            case All(parts) | InOrder(items=parts):
                forms, literals = zip(*map(estimate, parts), strict=True)
                return max(forms), sum(literals)
            case AnyOf(parts):
                return max(map(estimate, parts), key=max)
            case Contains(words=words, at_word=at_word):
                length = len(encode(" " + max(words, key=lambda word: len(word.encode()))))
                length += _TOKENS_PER_KEYWORD
                return _estimate_words(at_word, at_word) + length if at_word else 0, length
            case EndsWith(suffixes=suffixes):
                return 0, max(len(encode(suffix)) for suffix in suffixes)
            case Words(low=low, high=high):
                # With spare tokens past `high`, a text stops at the end of a sentence.
                stops = high + _MARGIN if high <= _MAX_STOPPING_WORDS else 0
                return max(stops, _estimate_words(low, high)), 0
            case Sentences(low=low, high=high):
                return _TOKENS_PER_SENTENCE * min(high, low + 2), 0
            case Not(Words(low=low, high=high) | Sentences(low=low, high=high) as count) if (
                low <= 1
            ):
                return estimate(type(count)(high + 1))
            case Json():
                return _JSON_TOKENS + prompt_length, 0
            case Regex():
                return _REGEX_TOKENS, 0
            case Template(text=text, words=words):
                blank = max(_TOKENS_PER_BLANK, _estimate_words(*words) if words else 0)
                return len(encode(text)) + blank * len(BLANK.findall(text)), 0
            case Infill(suffix=suffix, gap=gap):
                gap_tokens = 0 if gap == Infill(suffix).gap else max(estimate(gap))
                return max(MIN_BUDGET, gap_tokens) + len(encode(suffix)), 0
        return 0, 0

    return max(MIN_BUDGET, *estimate(constraint))


def add_margin(min_tokens: int) -> int:
    """Return a budget that leaves a choice of texts, where the shortest takes `min_tokens`."""
    return min_tokens * 3 // 2 + _MARGIN


def _estimate_words(low: int, high: int) -> int:
    """A text stops at the first sentence end past `low`, so a distant `high` is not reached."""
    return int(_TOKENS_PER_WORD * min(high, 2 * low + 32)) + _MARGIN
