"""The alphabet of byte-level BPE. The only module that uses transformers' `bytes_to_unicode`."""

from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_VALUES = {character: byte for byte, character in bytes_to_unicode().items()}


def decode_byte_level_token(name: str) -> bytes | None:
    """Return the bytes of the vocabulary entry `name`; None if it is outside the alphabet.

    >>> decode_byte_level_token("Ġcat")
    b' cat'
    """
    if not set(name) <= _BYTE_VALUES.keys():
        return None
    return bytes(_BYTE_VALUES[character] for character in name)
