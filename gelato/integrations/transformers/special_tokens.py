"""The special tokens that a tokenizer and its chat template append to a text."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

_ANSWER = "PLACEHOLDER_ANSWER"
_USER_MESSAGE = {"role": "user", "content": "Hello"}
_CHAT = [_USER_MESSAGE, {"role": "assistant", "content": _ANSWER}]


def count_appended_tokens(tokenizer: Any) -> int:
    """Return the number of tokens that `add_special_tokens=True` appends, such as T5's EOS."""
    if not tokenizer.num_special_tokens_to_add():
        return 0
    mask = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return 0 if all(mask) else len(list(takewhile(bool, reversed(mask))))


def find_end_of_turn_token(tokenizer: Any) -> int | None:
    """Return the added token that follows an assistant's message in the chat template, if any."""
    if not tokenizer.chat_template:
        return None
    # Some templates end a turn only with the token that starts the next one.
    for chat in _CHAT, [*_CHAT, _USER_MESSAGE]:
        with suppress(TemplateError, TypeError, ValueError):
            text = tokenizer.apply_chat_template(chat, tokenize=False)
            _, answer, suffix = text.partition(_ANSWER)
            if answer and suffix.strip():
                return _match_added_token(tokenizer, suffix.lstrip())
    return None


def _match_added_token(tokenizer: Any, text: str) -> int | None:
    """Return the longest added token that `text` starts with."""
    added_tokens: dict[str, int] = tokenizer.get_added_vocab()
    matches = [name for name in added_tokens if text.startswith(name)]
    return added_tokens[max(matches, key=len)] if matches else None
