"""A tokenizer's tokens as bytes, and as the pieces of text that automata read."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gelato.arrays import Array
from gelato.tokenization.byte_level import decode_byte_level_token
from gelato.tokenization.characters import (
    BREAK,
    LETTER,
    OTHER,
    REPLACEMENT,
    SPACE,
    WHITESPACE,
    decode_prefix,
    get_shape,
)
from gelato.tokenization.string_table import StringTable

NO_PIECE = -1
EMPTY_PIECE = 0
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class PartialToken(NamedTuple):
    """A byte-level token that starts or ends inside a character.

    Attributes:
        head: the bytes that continue a character which an earlier token began.
        piece: the id of the whole characters after them.
        tail: the first bytes of one more character.
    """

    token: int
    head: bytes
    piece: int
    tail: bytes


class Vocabulary:
    """The decoded bytes of each token. A token's *piece* is the whole characters in it.

    Args:
        token_bytes: the bytes of each token; empty for those that must never be generated.
        end_tokens: the tokens that end a text.
        encode: tokenizes a text, without special tokens.

    Attributes:
        piece_ids: the id of each distinct piece.
        token_pieces: [V]; NO_PIECE for a token that is partial or never generated.
        shapes, piece_shapes: the distinct `get_shape` of the pieces, and each piece's index there.
        starts_with_space: whether each piece starts with whitespace, [pieces].
        max_words_per_token: an upper bound on the words or sentences that one token begins.
    """

    def __init__(
        self,
        token_bytes: list[bytes],
        end_tokens: Iterable[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        self.end_tokens = sorted(set(end_tokens))
        self.token_bytes = list(token_bytes)
        for token in self.end_tokens:
            self.token_bytes[token] = b""
        self.encode = encode
        self.piece_ids = {"": EMPTY_PIECE}
        self.token_pieces = np.full(len(token_bytes), NO_PIECE, np.int32)
        self.partial_tokens: list[PartialToken] = []
        for token, data in enumerate(self.token_bytes):
            body = data.lstrip(_CONTINUATION_BYTES)
            if not data or (decoded := decode_prefix(body)) is None:
                continue
            text, tail = decoded
            piece = self.piece_ids.setdefault(text, len(self.piece_ids))
            if tail or len(body) < len(data):
                head = data[: len(data) - len(body)]
                self.partial_tokens.append(PartialToken(token, head, piece, tail))
            else:
                self.token_pieces[token] = piece
        shapes = [get_shape(piece) for piece in self.piece_ids]
        shape_ids = {shape: index for index, shape in enumerate(dict.fromkeys(shapes))}
        self.shapes = StringTable(list(shape_ids))
        self.piece_shapes = np.array([shape_ids[shape] for shape in shapes])
        self.starts_with_space = np.array([shape[:1] in WHITESPACE for shape in shapes])
        is_break = np.array([shape[:1] == BREAK for shape in shapes])[self.token_pieces]
        is_break &= self.token_pieces != NO_PIECE
        self.line_break_tokens: list[int] = np.flatnonzero(is_break).tolist()
        # Punctuation counts as a separator: it can end a sentence, or begin an escape sequence.
        completed = (LETTER + shapes[token.piece] for token in self.partial_tokens if token.head)
        word_pattern = re.compile(f"[^{OTHER}{SPACE}{BREAK}]+")
        self.max_words_per_token = max(
            1, *(len(word_pattern.findall(shape)) for shape in (*shape_ids, *completed))
        )

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, end_tokens: Iterable[int], size: int) -> "Vocabulary":
        """Return the vocabulary of a tokenizer.

        Args:
            tokenizer: a tokenizer of `transformers`.
            end_tokens: the ids that end a text; those from `size` on are ignored.
            size: the number of tokens to read. An id that `tokenizer` lacks has no bytes.
        """

        def encode(text: str) -> list[int]:
            # A tokenizer with no unknown token raises a bare Exception on text it cannot encode.
            with suppress(Exception):
                return list(tokenizer.encode(text, add_special_tokens=False))
            return []

        known_end_tokens = (token for token in end_tokens if token < size)
        return cls(_read_token_bytes(tokenizer, size), known_end_tokens, encode)

    def __len__(self) -> int:
        return len(self.token_bytes)

    @cached_property
    def pieces(self) -> StringTable:
        """The text of each piece, in the order of their ids."""
        return StringTable(list(self.piece_ids))

    @cached_property
    def is_word(self) -> Array:
        """Whether each token is a space followed by letters, [V]."""
        return np.array([data[:1] == b" " and data[1:].isalpha() for data in self.token_bytes])

    def join_bytes(self, tokens: Iterable[int]) -> bytes:
        """Return the concatenated bytes of `tokens`; ids past the vocabulary have none."""
        return b"".join(self.token_bytes[token] for token in tokens if token < len(self))

    def split_canonically(self, text: str) -> tuple[str, ...]:
        """Return the pieces that the tokenizer splits `text` into; it may add a leading space.

        A character that spans tokens is a piece of its own. The result is empty if the tokens do
        not decode to `text`.
        """
        pieces: list[str] = []
        pending = b""
        for token in self.encode(text):
            data = self.join_bytes([token])
            if not data or (decoded := decode_prefix(pending + data)) is None:
                return ()
            characters = decoded[0]
            pieces += filter(None, [characters[:1], characters[1:]] if pending else [characters])
            pending = decoded[1]
        return tuple(pieces) if "".join(pieces) in (text, " " + text.lstrip()) else ()

    def split_exactly(self, text: str) -> tuple[str, ...]:
        """Like `split_canonically`, with no space added; empty if `text` cannot be encoded."""
        pieces = self.split_canonically(text)
        if "".join(pieces) == text:
            return pieces
        longest_matches: list[str] = []
        while text:
            prefixes = (text[:length] for length in range(len(text), 0, -1))
            piece = next((prefix for prefix in prefixes if prefix in self.piece_ids), text[0])
            if piece not in self.piece_ids and (piece.isascii() or not self.partial_tokens):
                return ()
            longest_matches.append(piece)
            text = text[len(piece) :]
        return tuple(longest_matches)


def compute_fingerprint(tokenizer: Any, size: int) -> str:
    """Return a hash of the first `size` tokens of `tokenizer`; tokens added later keep it."""
    tokens = sorted((index, name) for name, index in tokenizer.get_vocab().items() if index < size)
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]


def _read_token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    special_ids = set(tokenizer.all_special_ids)
    special_ids.update(
        index for index, added in tokenizer.added_tokens_decoder.items() if added.special
    )
    names = {
        index: name
        for name, index in tokenizer.get_vocab().items()
        if index < size and index not in special_ids
    }

    def decode_batch(batch: list[list[int]]) -> list[str]:
        return list(tokenizer.batch_decode(batch, clean_up_tokenization_spaces=False))

    # Decoders strip spaces at the ends of a text, so each token is decoded between two sentinels.
    alphabetic_ids = (index for index, name in names.items() if name.isascii() and name.isalpha())
    sentinel = min(alphabetic_ids, default=min(names))
    prefix, sentinel_pair = decode_batch([[sentinel], [sentinel, sentinel]])
    suffix_length = len(sentinel_pair) - len(prefix)
    padded_texts = decode_batch([[sentinel, index, sentinel] for index in names])
    token_bytes = [b""] * size
    for (index, name), padded in zip(names.items(), padded_texts, strict=True):
        text = padded[len(prefix) : len(padded) - suffix_length]
        if REPLACEMENT not in text:
            token_bytes[index] = text.encode()
        elif byte_fallback := re.fullmatch("<0x([0-9A-F]{2})>", name):
            token_bytes[index] = bytes.fromhex(byte_fallback[1])
        else:
            token_bytes[index] = decode_byte_level_token(name) or b""
    return token_bytes
