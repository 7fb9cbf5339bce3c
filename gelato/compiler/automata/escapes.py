"""Lets a scanner read the characters that JSON's escape sequences stand for."""

from collections.abc import Hashable, Iterable

from gelato.compiler.automata.scanners import Scanner, Symbol
from gelato.tokenization.characters import JSON_ESCAPES

_INVALID = "invalid"
_PREFIX = "escape "


class JsonEscapeScanner(Scanner):
    """Wraps a scanner that reads characters. Its state is that one's, and a pending backslash.

    A `\\u` escape is invalid here, since every printable character can be written without one.

    Args:
        invalid_verdict: for a text that has one, or a malformed escape.
    """

    reads_characters = True

    def __init__(self, inner: Scanner, invalid_verdict: int) -> None:
        self._inner = inner
        self._invalid_verdict = invalid_verdict
        self._escape_keys = {_PREFIX + character: character for character in JSON_ESCAPES}
        self.keys = inner.keys | {character: key for key, character in self._escape_keys.items()}
        self.start = inner.start, False

    def get_unnamed_symbol(self, kind: str) -> Symbol:
        return self._inner.get_unnamed_symbol(kind)

    def step(self, state: tuple[Hashable, bool] | str, symbol: Symbol) -> Hashable:
        if isinstance(state, str):
            return state
        inner_state, is_escaped = state
        character = self._escape_keys.get(symbol.key or "")
        if is_escaped:
            if character is None:
                return _INVALID
            symbol = self._inner.get_symbol(JSON_ESCAPES[character])
        elif character == "\\":
            return inner_state, True
        elif character is not None:
            symbol = self._inner.get_symbol(character)
        following = self._inner.step(inner_state, symbol)
        return None if following is None else (following, False)

    def get_verdict(self, state: tuple[Hashable, bool] | str | None) -> int:
        if state is None:
            return self._inner.get_verdict(None)
        if isinstance(state, str):
            return self._invalid_verdict
        inner_state, is_escaped = state
        if is_escaped:  # a backslash that ends the text stands for itself
            inner_state = self._inner.step(inner_state, self._inner.get_symbol("\\"))
        return self._inner.get_verdict(inner_state)

    def get_fallback(self, state: tuple[Hashable, bool] | str) -> tuple[Hashable, Iterable[str]]:
        if isinstance(state, str) or state[1]:
            return None, self._escape_keys
        fallback, keys = self._inner.get_fallback(state[0])
        return None if fallback is None else (fallback, False), {*keys, *self._escape_keys}

    def get_representative(self, state: tuple[Hashable, bool] | str | None) -> Hashable:
        if state is None or isinstance(state, str):
            return state
        representative = self._inner.get_representative(state[0])
        return None if representative is None else (representative, state[1])

    def end_token(self, state: tuple[Hashable, bool] | str | None) -> tuple[Hashable, int, int]:
        if state is None or isinstance(state, str):
            return state, 0, 0
        following, increment, final_increment = self._inner.end_token(state[0])
        return None if following is None else (following, state[1]), increment, final_increment
